//! Where bytes come from.

use std::ops::Range;
use std::sync::Arc;

use super::file::{OpenFile, file_error};
use super::locker::Locker;
use super::piece::{Content, Piece};
use crate::driver::HostBytes;
use crate::error::Result;
use crate::size::MIB;

/// A file is locked this much at a time, so that copying one piece overlaps with locking the next.
const FILE_PIECE: usize = 64 * MIB;

/// A whole file, or one range of memory, which its sources share.
pub(super) struct Origin {
    store: Content,
    pieces: Vec<Arc<Piece>>,
}

impl Origin {
    pub fn of_file(locker: &Arc<Locker>, file: OpenFile) -> Arc<Self> {
        let file = Arc::new(file);
        let piece =
            |start: usize| Piece::new(locker, start..file.len().min(start + FILE_PIECE), Content::File(file.clone()));
        let pieces = (0..file.len()).step_by(FILE_PIECE).map(piece).collect();
        Arc::new(Self { store: Content::File(file), pieces })
    }
}

impl Drop for Origin {
    fn drop(&mut self) {
        // From the back, where background threads have not arrived yet.
        self.pieces.iter().rev().for_each(|piece| piece.close());
    }
}

/// A range of host memory or of a file. Dropping the last one of a file or of a range of memory unlocks its pages,
/// which waits for the whole device.
#[derive(Clone)]
pub struct Source {
    origin: Arc<Origin>,
    pub(super) offsets: Range<usize>,
    pub(super) may_lock: bool,
    needs_name: bool,
}

/// No bytes.
impl Default for Source {
    fn default() -> Self {
        Self::whole(Arc::new(Origin { store: Content::Memory(HostBytes::default()), pieces: Vec::new() }))
    }
}

impl Source {
    pub(super) fn of_memory(locker: &Arc<Locker>, store: Content) -> Self {
        let pieces = vec![Piece::new(locker, 0..store.len(), store.clone())];
        Self::whole(Arc::new(Origin { store, pieces }))
    }

    pub(super) fn whole(origin: Arc<Origin>) -> Self {
        Self { offsets: 0..origin.store.len(), origin, may_lock: true, needs_name: true }
    }

    /// vramp will lock none of it. What is not locked already goes through the ring.
    pub fn never_locked(self) -> Self {
        Self { may_lock: false, ..self }
    }

    /// Its file may be moved, replaced or deleted, since the open one keeps its bytes.
    pub fn under_any_name(self) -> Self {
        Self { needs_name: false, ..self }
    }

    pub fn len(&self) -> usize {
        self.offsets.len()
    }

    pub fn is_empty(&self) -> bool {
        self.offsets.is_empty()
    }

    /// The range must lie within this source.
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len(), "{range:?} is outside {} bytes", self.len());
        Self { offsets: self.offsets.start + range.start..self.offsets.start + range.end, ..self.clone() }
    }

    /// Like `slice`, for a range of a whole file that a caller gave.
    pub fn checked_slice(&self, offset: u64, len: usize) -> Result<Self> {
        let range = usize::try_from(offset).ok().and_then(|start| Some(start..start.checked_add(len)?));
        range.filter(|range| range.end <= self.len()).map(|range| self.slice(range)).ok_or_else(|| {
            let name = self.file().map_or("host memory".as_ref(), |file| file.path.as_path());
            file_error(name, offset, format_args!("{len} bytes are wanted, but it ends at {}", self.len()))
        })
    }

    /// One source for both, if `next` follows at once in the same file or is the next slice of the same memory.
    pub fn join(&self, next: &Self) -> Option<Self> {
        let follows = Arc::ptr_eq(&self.origin, &next.origin) && self.offsets.end == next.offsets.start;
        let joined = || Self { offsets: self.offsets.start..next.offsets.end, ..self.clone() };
        (follows && self.may_lock == next.may_lock).then(joined)
    }

    /// Fails if its file has been cut short or changed since it was opened, or has lost a name that it needs.
    pub fn verify(&self) -> Result<()> {
        self.check()?;
        self.file().filter(|_| self.needs_name).map_or(Ok(()), |file| file.check_path(self.offsets.start))
    }

    /// Like `verify`, but cheaper, and blind to a folder that has moved.
    pub(super) fn check(&self) -> Result<()> {
        self.file().map_or(Ok(()), |file| file.check(self.offsets.start, self.needs_name))
    }

    pub fn is_file(&self) -> bool {
        self.file().is_some()
    }

    pub fn is_own_copy(&self) -> bool {
        matches!(self.origin.store, Content::Own(..))
    }

    /// Whether copies from it are truly asynchronous now.
    pub fn is_locked(&self) -> bool {
        self.pieces().iter().all(|piece| piece.is_locked(&self.offsets))
    }

    pub(super) fn file(&self) -> Option<&OpenFile> {
        match &self.origin.store {
            Content::File(file) => Some(file),
            Content::Memory(_) | Content::Own(..) => None,
        }
    }

    pub(super) fn pieces(&self) -> &[Arc<Piece>] {
        match self.origin.store {
            _ if self.is_empty() => &[],
            Content::Memory(_) | Content::Own(..) => &self.origin.pieces,
            Content::File(_) => {
                &self.origin.pieces[self.offsets.start / FILE_PIECE..self.offsets.end.div_ceil(FILE_PIECE)]
            }
        }
    }

    /// Fills the buffer from `offset` in the origin.
    pub(super) fn read(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        match &self.origin.store {
            Content::Memory(bytes) | Content::Own(bytes, _) => {
                buffer.copy_from_slice(&bytes.as_slice()[offset..][..buffer.len()])
            }
            Content::File(file) => file.read(offset, buffer)?,
        }
        Ok(())
    }
}
