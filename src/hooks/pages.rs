//! The hooks that count the pages which a program makes and maps itself.

use cudarc::driver::sys::CUmemAllocationProp;

use super::{guarded, reply};
use crate::driver::table::{call, invoke};
use crate::driver::{Code, Location, MemoryHandle};
use crate::runtime::Answer;

pub unsafe extern "C" fn create(
    out: *mut MemoryHandle,
    size: usize,
    kind: *const CUmemAllocationProp,
    flags: u64,
) -> Code {
    guarded(|runtime| {
        let entry = &runtime.driver().table.create;
        let from_driver = || {
            let mut handle = MemoryHandle::default();
            // SAFETY: the output is a live local, and the other arguments are the caller's.
            unsafe { call!(entry, &mut handle, size, kind, flags) }.map(|()| handle.0)
        };
        // SAFETY: the caller's properties are readable or null.
        let device = unsafe { Location::in_properties(kind) }.and_then(Location::device);
        let device = device.filter(|_| !out.is_null() && flags == 0);
        // HIP makes the page on the current device, whatever the properties say.
        let device =
            if runtime.driver().is_hip() { device.and(runtime.driver().current_device().ok()) } else { device };
        let answer = device.map_or(Answer::Forward, |device| runtime.create_page(device, size, &from_driver));
        // SAFETY: the caller gives a writable output, and a null one is forwarded with its other arguments.
        unsafe { reply(answer, |handle| out.write(handle), || invoke!(entry, out, size, kind, flags)) }
    })
}

pub unsafe extern "C" fn retain(out: *mut MemoryHandle, address: usize) -> Code {
    guarded(|runtime| {
        let entry = &runtime.driver().table.retain_handle;
        let from_driver = || {
            let mut handle = MemoryHandle::default();
            // SAFETY: the output is a live local.
            unsafe { call!(entry, &mut handle, address) }.map(|()| handle)
        };
        let answer = if out.is_null() { Answer::Forward } else { runtime.retain_page(address, from_driver) };
        // SAFETY: the caller gives a writable output, and a null one is forwarded with its other argument.
        unsafe { reply(answer, |handle| out.write(handle), || invoke!(entry, out, address)) }
    })
}

pub extern "C" fn release(handle: MemoryHandle) -> Code {
    // SAFETY: the argument is the caller's.
    guarded(|runtime| runtime.release_page(handle, || unsafe { invoke!(runtime.driver().table.release, handle) }))
}

pub extern "C" fn map(address: usize, size: usize, offset: usize, handle: MemoryHandle, flags: u64) -> Code {
    guarded(|runtime| {
        // SAFETY: the arguments are the caller's.
        let map = || unsafe { invoke!(runtime.driver().table.map, address, size, offset, handle, flags) };
        runtime.map_page(address, handle, map)
    })
}

pub extern "C" fn unmap(address: usize, size: usize) -> Code {
    guarded(|runtime| {
        // SAFETY: the arguments are the caller's.
        runtime.unmap_pages(address, size, || unsafe { invoke!(runtime.driver().table.unmap, address, size) })
    })
}
