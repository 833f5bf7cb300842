//! Scratch buffers, as a program uses them.

use super::Runtime;
use super::device::State;
use super::reclaim::{Failure, Requester};
use super::regions::check_reservation;
use crate::driver::Ordinal;
use crate::error::{Error, ErrorKind, Result};
use crate::size::Bytes;
use crate::weights::Scratch;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScratchHandle(pub u64);

fn not_a_buffer() -> Error {
    ErrorKind::InvalidHandle.because("the handle is not a live scratch buffer")
}

impl Runtime {
    /// Reserves addresses only, and gives the base, which never changes.
    pub fn create_scratch(&self, device: Ordinal, capacity: usize) -> Result<(ScratchHandle, usize)> {
        check_reservation(capacity)?;
        let device = self.device_numbered(device)?.require_mapping()?;
        let mut state = device.lock();
        let scratch = state.persist(Requester::Api, |state, _| Scratch::new(&mut state.arena, capacity));
        let scratch = scratch
            .map_err(|failure| state.explain(failure, format_args!("reserve {} of scratch", Bytes(capacity))))?;
        let (handle, base) = (self.new_handle(device), scratch.base());
        state.scratch.insert(handle, scratch);
        Ok((ScratchHandle(handle), base))
    }

    /// Backs at least the first `size` bytes, and says how many are backed.
    pub fn grow_scratch(&self, handle: ScratchHandle, size: usize) -> Result<usize> {
        let mut state = self.device_of_handle(handle.0)?.lock();
        let capacity = state.scratch.get(&handle.0).ok_or_else(not_a_buffer)?.capacity();
        if size > capacity {
            return Err(
                ErrorKind::InvalidArgument.because(format!("{size} bytes is past the buffer's capacity of {capacity}"))
            );
        }
        let grow = |State { arena, scratch, .. }: &mut State, claim| {
            scratch.get_mut(&handle.0).map_or(Ok(()), |scratch| scratch.grow(arena, size, claim))
        };
        let grown =
            if size > state.arena.ledger.budget() { Err(Failure::NoRoom) } else { state.persist(Requester::Api, grow) };
        grown.map_err(|failure| state.explain(failure, format_args!("grow a scratch buffer to {}", Bytes(size))))?;
        state.scratch.get(&handle.0).map(Scratch::backed).ok_or_else(not_a_buffer)
    }

    /// Waits for the work queued on the device so far, since any of it may use the buffer.
    pub fn destroy_scratch(&self, handle: ScratchHandle) -> Result<()> {
        let mut state = self.device_of_handle(handle.0)?.lock();
        let last_use = state.scratch.remove(&handle.0).ok_or_else(not_a_buffer)?.destroy(&mut state.arena);
        state.return_memory(&last_use);
        Ok(())
    }
}
