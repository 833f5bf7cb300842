//! Host buffers, as a program uses them.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::limits::check_reservation;
use crate::device::Devices;
use crate::driver::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::sync::Mutex;
use crate::transfer::HostBuffer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostBufferHandle(pub u64);

fn not_a_buffer() -> Error {
    ErrorKind::InvalidHandle.because("the handle is not a live host buffer")
}

pub struct HostBuffers {
    devices: Arc<Devices>,
    by_handle: Mutex<FxHashMap<u64, Arc<Mutex<HostBuffer>>>>,
}

impl HostBuffers {
    pub fn new(devices: &Arc<Devices>) -> Self {
        Self { devices: devices.clone(), by_handle: Default::default() }
    }

    /// Reserves addresses only, and gives the base, which never changes.
    pub fn create(&self, capacity: usize, prewarm: usize) -> Result<(HostBufferHandle, usize)> {
        check_reservation(capacity)?;
        let buffer = HostBuffer::new(&self.devices.host.budget, capacity, prewarm)?;
        let (handle, base) = (self.devices.new_host_handle(), buffer.base());
        self.by_handle.lock().insert(handle, Arc::new(Mutex::new(buffer)));
        Ok((HostBufferHandle(handle), base))
    }

    /// The table is let go first, since the call may wait for the device.
    fn with<T>(&self, handle: HostBufferHandle, call: impl FnOnce(&mut HostBuffer) -> Result<T>) -> Result<T> {
        let buffer = self.by_handle.lock().get(&handle.0).cloned().ok_or_else(not_a_buffer)?;
        call(&mut buffer.lock())
    }

    /// Any context will do, since pages are locked for all of them.
    fn context_for_locking(&self) -> Result<Context> {
        let any = || self.devices.in_use().find_map(|device| device.lock().residency.timeline.any_context());
        let context = self.devices.driver.current_context().or_else(any);
        context.ok_or_else(|| ErrorKind::NoContext.because("page-locking needs a CUDA context"))
    }

    pub fn resize(&self, handle: HostBufferHandle, size: usize) -> Result<()> {
        self.with(handle, |buffer| match self.devices.host.transfers.resize(buffer, size) {
            Err(error) if error.kind == ErrorKind::OutOfHostMemory => {
                self.devices.free_host_memory(size.saturating_sub(buffer.size));
                self.devices.host.transfers.resize(buffer, size)
            }
            outcome => outcome,
        })
    }

    pub fn lock(&self, handle: HostBufferHandle, offset: usize, size: usize) -> Result<()> {
        self.with(handle, |buffer| {
            self.devices.host.transfers.lock_part(buffer, self.context_for_locking()?, offset, size)
        })
    }

    pub fn unlock(&self, handle: HostBufferHandle, offset: usize) -> Result<()> {
        self.with(handle, |buffer| self.devices.host.transfers.unlock_part(buffer, self.context_for_locking()?, offset))
    }

    pub fn is_locked(&self, handle: HostBufferHandle, offset: usize, size: usize) -> Result<bool> {
        self.with(handle, |buffer| self.devices.host.transfers.is_part_locked(buffer, offset, size))
    }

    pub fn destroy(&self, handle: HostBufferHandle) -> Result<()> {
        let buffer = self.by_handle.lock().remove(&handle.0).ok_or_else(not_a_buffer)?;
        self.devices.host.transfers.resize(&mut buffer.lock(), 0)
    }
}
