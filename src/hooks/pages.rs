//! The hooks on the pages which a program makes and maps itself.

use cudarc::driver::sys::CUmemAllocationProp;

use super::reply::{gated, guarded, reply};
use crate::cuda::{Answer, stand_ins};
use crate::driver::table::{call, invoke};
use crate::driver::{Code, Grant, Location, MemoryHandle, PageFeatures};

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
        // SAFETY: as above.
        let movable = device.and_then(|_| unsafe { PageFeatures::asked_for(kind) });
        let answer = match (movable.map(|asked| stand_ins::create(&process.devices, asked, size)), device) {
            (None | Some(Answer::Forward), Some(device)) => process.program_pages.create(device, size, &from_driver),
            (answer, _) => answer.unwrap_or(Answer::Forward),
        };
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
        let retain = || {
            let stand_in = stand_ins::retain(&process.devices, address);
            stand_in.map_or_else(|| process.program_pages.retain(address, from_driver), Answer::Served)
        };
        let answer = if out.is_null() { Answer::Forward } else { retain() };
        // SAFETY: the caller gives a writable output, and a null one is forwarded with its other argument.
        unsafe { reply(answer, |handle| out.write(handle), || invoke!(entry, out, address)) }
    })
}

pub extern "C" fn release(handle: MemoryHandle) -> Code {
    guarded(|process| {
        // SAFETY: the argument is the caller's.
        let release = || unsafe { invoke!(process.driver().table.release, handle) };
        reply(stand_ins::release(&process.devices, handle), drop, || process.program_pages.release(handle, release))
    })
}

pub extern "C" fn map(address: usize, size: usize, offset: usize, handle: MemoryHandle, flags: u64) -> Code {
    gated(|process| {
        // SAFETY: the arguments are the caller's.
        let map = |address, size, handle| unsafe {
            invoke!(process.driver().table.map, address, size, offset, handle, flags)
        };
        process.program_pages.map(address, size, handle, map)
    })
}

pub extern "C" fn unmap(address: usize, size: usize) -> Code {
    gated(|process| {
        if stand_ins::is_cut_by(&process.devices, address, size) {
            return Code::INVALID_VALUE;
        }
        // SAFETY: the arguments are the caller's.
        process.program_pages.unmap(address, size, || unsafe { invoke!(process.driver().table.unmap, address, size) })
    })
}

pub unsafe extern "C" fn set_access(address: usize, size: usize, grants: *const Grant, count: usize) -> Code {
    // SAFETY: the arguments are the caller's, and the list is read only once the driver has accepted it.
    gated(|process| unsafe {
        if stand_ins::is_cut_by(&process.devices, address, size) {
            return Code::INVALID_VALUE;
        }
        let code = invoke!(process.driver().table.set_access, address, size, grants, count);
        if code.succeeded() && count > 0 {
            stand_ins::note_access(&process.devices, address, size, std::slice::from_raw_parts(grants, count));
        }
        code
    })
}

pub unsafe extern "C" fn properties(out: *mut CUmemAllocationProp, handle: MemoryHandle) -> Code {
    guarded(|process| {
        let answer = match stand_ins::describe(&process.devices, handle) {
            Answer::Served(_) if out.is_null() => Answer::Refused(Code::INVALID_VALUE),
            answer => answer,
        };
        // SAFETY: the caller gives a writable output, and a null one is refused or forwarded.
        unsafe {
            let forward = || invoke!(process.driver().table.handle_properties, out, handle);
            reply(answer, |(device, features)| out.write(features.properties_on(device)), forward)
        }
    })
}
