//! Scratch buffers.

use std::ffi::c_int;

use super::convert::{from_handle, required, to_handle, vramp_address_t, write_if_wanted};
use super::errors::{guarded, vramp_error_t};
use crate::api::ScratchHandle;
use crate::driver::Ordinal;

/// A buffer that grows in place and is never evicted.
pub struct vramp_scratch_t;

/// Reserves `capacity` bytes of addresses and no memory. `base` receives their start, which never changes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_scratch_create(
    device: c_int,
    capacity: usize,
    scratch: *mut *mut vramp_scratch_t,
    base: *mut vramp_address_t,
) -> vramp_error_t {
    guarded(|process| {
        // SAFETY: the pointers are valid or null.
        let (scratch, base) = unsafe { (required(scratch, "scratch")?, required(base, "base")?) };
        let (handle, address) = process.scratch.create(Ordinal(device), capacity)?;
        scratch.write(to_handle(handle.0));
        base.write(address as u64);
        Ok(())
    })
}

/// Backs at least the first `size` bytes, evicting weights if it must. `backed`, which may be null, receives how many.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_scratch_grow(
    scratch: *mut vramp_scratch_t,
    size: usize,
    backed: *mut usize,
) -> vramp_error_t {
    guarded(|process| {
        let bytes = process.scratch.grow(ScratchHandle(from_handle(scratch)), size)?;
        // SAFETY: the pointer is valid or null.
        unsafe { write_if_wanted(backed, bytes) };
        Ok(())
    })
}

/// Waits for the work queued on the device so far, then gives the memory back.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_scratch_destroy(scratch: *mut vramp_scratch_t) -> vramp_error_t {
    guarded(|process| process.scratch.destroy(ScratchHandle(from_handle(scratch))))
}
