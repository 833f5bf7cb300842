//! Scratch buffers, as a program uses them.

use std::sync::Arc;

use super::limits::check_reservation;
use crate::clients::scratch;
use crate::device::Devices;
use crate::driver::Ordinal;
use crate::error::{Error, ErrorKind, Result};
use crate::report::explain;
use crate::residency::{Failure, Owner, Requester};
use crate::size::Bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScratchHandle(pub u64);

fn not_a_buffer() -> Error {
    ErrorKind::InvalidHandle.because("the handle is not a live scratch buffer")
}

pub struct ScratchBuffers {
    devices: Arc<Devices>,
}

impl ScratchBuffers {
    pub fn new(devices: &Arc<Devices>) -> Self {
        Self { devices: devices.clone() }
    }

    /// Reserves addresses only, and gives the base, which never changes.
    pub fn create(&self, device: Ordinal, capacity: usize) -> Result<(ScratchHandle, usize)> {
        check_reservation(capacity)?;
        let device = self.devices.numbered(device)?.require_mapping()?;
        let (mut state, id) = (device.lock(), self.devices.new_handle(device));
        let base = state.persist(Requester::Api, |state, _| scratch::create(&mut state.residency, id, capacity));
        let what = format_args!("reserve {} of scratch", Bytes(capacity));
        Ok((ScratchHandle(id), base.map_err(|failure| explain(&state, failure, what))?))
    }

    /// Backs at least the first `size` bytes, and says how many are backed.
    pub fn grow(&self, ScratchHandle(id): ScratchHandle, size: usize) -> Result<usize> {
        let mut state = self.devices.of_handle(id)?.lock();
        let capacity = scratch::find(&state.residency, id).ok_or_else(not_a_buffer)?.full_size;
        if size > capacity {
            return Err(
                ErrorKind::InvalidArgument.because(format!("{size} bytes is past the buffer's capacity of {capacity}"))
            );
        }
        let grown = if size > state.residency.budget() {
            Err(Failure::NoRoom)
        } else {
            state.persist(Requester::Api, |state, claim| scratch::grow(&mut state.residency, id, size, claim))
        };
        grown.map_err(|failure| explain(&state, failure, format_args!("grow a scratch buffer to {}", Bytes(size))))?;
        scratch::find(&state.residency, id).map(Owner::bytes).ok_or_else(not_a_buffer)
    }

    /// Waits for the work queued on the device so far, since any of it may use the buffer.
    pub fn destroy(&self, ScratchHandle(id): ScratchHandle) -> Result<()> {
        let mut state = self.devices.of_handle(id)?.lock();
        let last_use = scratch::destroy(&mut state.residency, id).ok_or_else(not_a_buffer)?;
        state.return_memory(&last_use);
        Ok(())
    }
}
