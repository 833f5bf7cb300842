//! The hooks that count the pages which a program makes and maps itself.

use cudarc::driver::sys::CUmemAllocationProp;

use super::reply::{guarded, reply};
use crate::cuda::Answer;
use crate::driver::table::{call, invoke};
use crate::driver::{Code, Location, MemoryHandle};

pub unsafe extern "C" fn create(
    out: *mut MemoryHandle,
    size: usize,
    kind: *const CUmemAllocationProp,
    flags: u64,
) -> Code {
    guarded(|process| {
        let entry = &process.driver().table.create;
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
            if process.driver().is_hip() { device.and(process.driver().current_device().ok()) } else { device };
        let answer = device.map_or(Answer::Forward, |device| process.program_pages.create(device, size, &from_driver));
        // SAFETY: the caller gives a writable output, and a null one is forwarded with its other arguments.
        unsafe { reply(answer, |handle| out.write(handle), || invoke!(entry, out, size, kind, flags)) }
    })
}

pub unsafe extern "C" fn retain(out: *mut MemoryHandle, address: usize) -> Code {
    guarded(|process| {
        let entry = &process.driver().table.retain_handle;
        let from_driver = || {
            let mut handle = MemoryHandle::default();
            // SAFETY: the output is a live local.
            unsafe { call!(entry, &mut handle, address) }.map(|()| handle)
        };
        let answer = if out.is_null() { Answer::Forward } else { process.program_pages.retain(address, from_driver) };
        // SAFETY: the caller gives a writable output, and a null one is forwarded with its other argument.
        unsafe { reply(answer, |handle| out.write(handle), || invoke!(entry, out, address)) }
    })
}

pub extern "C" fn release(handle: MemoryHandle) -> Code {
    guarded(|process| {
        // SAFETY: the argument is the caller's.
        process.program_pages.release(handle, || unsafe { invoke!(process.driver().table.release, handle) })
    })
}

pub extern "C" fn map(address: usize, size: usize, offset: usize, handle: MemoryHandle, flags: u64) -> Code {
    guarded(|process| {
        // SAFETY: the arguments are the caller's.
        let map = || unsafe { invoke!(process.driver().table.map, address, size, offset, handle, flags) };
        process.program_pages.map(address, handle, map)
    })
}

pub extern "C" fn unmap(address: usize, size: usize) -> Code {
    guarded(|process| {
        // SAFETY: the arguments are the caller's.
        process.program_pages.unmap(address, size, || unsafe { invoke!(process.driver().table.unmap, address, size) })
    })
}
