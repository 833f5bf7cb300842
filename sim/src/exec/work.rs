//! Doing a stream's work.

use crate::bytes::Span;
use crate::error::{ILLEGAL_ADDRESS, Result};
use crate::memory::access::Accessor;
use crate::state::{Id, Place, Sim, Work};
use crate::types::{ACCESS_READ, ACCESS_READ_WRITE};

/// Bytes move through a buffer of at most this size.
const CHUNK: usize = 256 << 10;

impl Sim {
    /// A wait on memory that has gone does not block: it runs, and faults.
    pub fn must_wait(&self, work: &Work) -> bool {
        let Work::WaitValue { address, value, comparison } = *work else { return false };
        let mut word = [0; 4];
        let readable = self.span(address, 4, Accessor::Driver).is_some_and(|mut span| span.read(&mut word).is_ok());
        readable && !comparison.holds(u32::from_ne_bytes(word), value)
    }

    pub fn execute(&mut self, work: &Work, context: Id) -> Result {
        let kernel = |needs| Accessor::Kernel { context, needs };
        let copy_engine = |needs| Accessor::Copy { context, needs };
        match *work {
            Work::Nothing | Work::HostFunction { .. } => {}
            Work::Fill { to, size, pattern } => {
                let mut target = self.touch(Place::Device(to), size, kernel(ACCESS_READ_WRITE))?;
                let chunk = pattern.repeat(size.min(CHUNK).div_ceil(4));
                chunk_sizes(size).try_for_each(|size| target.write(&chunk[..size]))?;
            }
            Work::Copy { to, from, size } => {
                let accessor = |place, needs| match place {
                    Place::Through(_, context) => Accessor::Copy { context, needs },
                    _ => copy_engine(needs),
                };
                let mut source = self.touch(from, size, accessor(from, ACCESS_READ))?;
                let mut target = self.touch(to, size, accessor(to, ACCESS_READ_WRITE))?;
                let mut chunk = vec![0; size.min(CHUNK)];
                for size in chunk_sizes(size) {
                    source.read(&mut chunk[..size])?;
                    target.write(&chunk[..size])?;
                }
            }
            Work::Staged { to, ref bytes } => {
                self.touch(Place::Device(to), bytes.len(), copy_engine(ACCESS_READ_WRITE))?.write(bytes)?;
            }
            Work::WaitValue { address, .. } => drop(self.touch(Place::Device(address), 4, Accessor::Driver)?),
            Work::Free { address, buffer_id } => self.complete_free(address, buffer_id),
            Work::GraphAllocate(ref lease) => self.set_graph_memory_backed(lease, true),
            Work::GraphFree(ref lease) => self.set_graph_memory_backed(lease, false),
        }
        Ok(())
    }

    fn touch(&mut self, place: Place, size: usize, accessor: Accessor) -> Result<Span> {
        match place {
            Place::Pageable(address) => Ok(Span::of_process(address, size)),
            Place::Device(address) | Place::Through(address, _) | Place::PageLocked(address) => {
                self.span(address, size, accessor).ok_or_else(|| {
                    let what = format_args!("work touched {size} unmapped or inaccessible bytes at {address:#x}");
                    self.violation(ILLEGAL_ADDRESS, what)
                })
            }
        }
    }
}

fn chunk_sizes(size: usize) -> impl Iterator<Item = usize> {
    (0..size).step_by(CHUNK).map(move |done| CHUNK.min(size - done))
}
