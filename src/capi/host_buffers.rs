//! Host buffers.

use std::ffi::c_void;

use super::convert::{from_handle, required, to_handle};
use super::errors::{guarded, vramp_error_t};
use crate::api::HostBufferHandle;

/// Host memory that grows and shrinks at a fixed address, and whose parts can be page-locked.
pub struct vramp_host_buffer_t;

fn handle(host_buffer: *mut vramp_host_buffer_t) -> HostBufferHandle {
    HostBufferHandle(from_handle(host_buffer))
}

/// Reserves `capacity` bytes of addresses and no memory. After each growth, `prewarm` bytes more are touched in the
/// background.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_host_buffer_create(
    capacity: usize,
    prewarm: usize,
    host_buffer: *mut *mut vramp_host_buffer_t,
    base: *mut *mut c_void,
) -> vramp_error_t {
    guarded(|process| {
        // SAFETY: the pointers are valid or null.
        let (buffer, base) = unsafe { (required(host_buffer, "host_buffer")?, required(base, "base")?) };
        let (handle, address) = process.host_buffers.create(capacity, prewarm)?;
        buffer.write(to_handle(handle.0));
        base.write(std::ptr::with_exposed_provenance_mut(address));
        Ok(())
    })
}

/// Growth keeps the bytes there. Shrinking gives memory back, after unlocking the parts that `vramp_host_buffer_lock`
/// locked and that begin at or past `size`. Unlock any others first.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_host_buffer_resize(host_buffer: *mut vramp_host_buffer_t, size: usize) -> vramp_error_t {
    guarded(|process| process.host_buffers.resize(handle(host_buffer), size))
}

/// Page-locks a part for every device.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_host_buffer_lock(
    host_buffer: *mut vramp_host_buffer_t,
    offset: usize,
    size: usize,
) -> vramp_error_t {
    guarded(|process| process.host_buffers.lock(handle(host_buffer), offset, size))
}

/// Unlocks the part that begins at `offset`, even if the program locked it itself. That waits for the whole device.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_host_buffer_unlock(host_buffer: *mut vramp_host_buffer_t, offset: usize) -> vramp_error_t {
    guarded(|process| process.host_buffers.unlock(handle(host_buffer), offset))
}

/// Sets `*locked` to whether the range lies within one locked part, whoever locked it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_host_buffer_is_locked(
    host_buffer: *mut vramp_host_buffer_t,
    offset: usize,
    size: usize,
    locked: *mut bool,
) -> vramp_error_t {
    guarded(|process| {
        // SAFETY: the pointer is valid or null.
        let out = unsafe { required(locked, "locked") }?;
        out.write(process.host_buffers.is_locked(handle(host_buffer), offset, size)?);
        Ok(())
    })
}

/// Like shrinking to nothing, and the addresses go too.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_host_buffer_destroy(host_buffer: *mut vramp_host_buffer_t) -> vramp_error_t {
    guarded(|process| process.host_buffers.destroy(handle(host_buffer)))
}
