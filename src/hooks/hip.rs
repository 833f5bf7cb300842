//! The hooks for the calls that only HIP has.

use super::reply::{guarded, reply, reply_with_address};
use crate::cuda::pointers::Pointer;
use crate::cuda::{self, Answer};
use crate::driver::hip::{DeviceProperties, Extent, PitchedPointer, PointerDescription};
use crate::driver::table::{call, invoke};
use crate::driver::{Code, Context, Ordinal, PointerAttribute};

pub unsafe extern "C" fn alloc_flagged(out: *mut usize, size: usize, flags: u32) -> Code {
    guarded(|process| {
        let entry = &process.driver().table.alloc_flagged;
        let from_driver = || {
            let mut address = 0;
            // SAFETY: the output is a live local.
            unsafe { call!(entry, &mut address, size, flags) }.map(|()| address)
        };
        // Mapped pages cannot have the flags' properties, so it is only counted.
        let answer = if out.is_null() {
            Answer::Forward
        } else {
            cuda::allocate::pitched(&process.devices, size, 1, &from_driver)
        };
        // SAFETY: the caller gives a writable output, and a null one is forwarded with its other arguments.
        unsafe { reply_with_address(answer, out, || invoke!(entry, out, size, flags)) }
    })
}

pub unsafe extern "C" fn alloc_rows(out: *mut usize, pitch: *mut usize, width: usize, rows: usize) -> Code {
    guarded(|process| {
        let entry = &process.driver().table.alloc_rows;
        let from_driver = || {
            let mut address = 0;
            // SAFETY: the first output is a live local, and the other arguments are the caller's.
            unsafe { call!(entry, &mut address, pitch, width, rows) }.map(|()| address)
        };
        let is_valid = !out.is_null() && !pitch.is_null();
        let answer = if is_valid {
            cuda::allocate::pitched(&process.devices, width, rows, &from_driver)
        } else {
            Answer::Forward
        };
        // SAFETY: the caller gives a writable output, and a null one is forwarded with its other arguments.
        unsafe { reply_with_address(answer, out, || invoke!(entry, out, pitch, width, rows)) }
    })
}

pub unsafe extern "C" fn alloc_volume(out: *mut PitchedPointer, extent: Extent) -> Code {
    guarded(|process| {
        let entry = &process.driver().table.alloc_volume;
        // SAFETY: the caller gives a writable output, which is read only once the driver has written it.
        let from_driver = || unsafe { call!(entry, out, extent).map(|()| (*out).address) };
        let rows = extent.height.checked_mul(extent.depth).filter(|_| !out.is_null());
        let answer = rows.map_or(Answer::Forward, |rows| {
            cuda::allocate::pitched(&process.devices, extent.width, rows, &from_driver)
        });
        // SAFETY: the arguments are the caller's.
        reply(answer, drop, || unsafe { invoke!(entry, out, extent) })
    })
}

pub unsafe extern "C" fn describe(out: *mut PointerDescription, address: usize) -> Code {
    guarded(|process| match cuda::pointers::describe(&process.devices, address) {
        Pointer::Live(facts) if !out.is_null() => {
            let (memory_type, device) = (PointerAttribute::DEVICE_MEMORY, facts.device);
            // SAFETY: the caller gives a writable output.
            unsafe {
                out.write(PointerDescription { memory_type, device, device_pointer: address, ..Default::default() })
            };
            Code::SUCCESS
        }
        // SAFETY: the arguments are the caller's.
        pointer => unsafe { invoke!(process.driver().table.pointer_describe, out, pointer.for_driver(address)) },
    })
}

pub unsafe extern "C" fn properties(out: *mut DeviceProperties, device: Ordinal) -> Code {
    // SAFETY: the arguments are the caller's, and the output is read only once the driver has written it.
    guarded(|process| unsafe {
        let code = invoke!(process.driver().table.device_properties, out, device);
        if let Some(out) = out.as_mut().filter(|_| code.succeeded()) {
            out.total = cuda::memory_info::total(&process.devices, device, out.total);
        }
        code
    })
}

pub extern "C" fn reset() -> Code {
    guarded(|process| {
        // SAFETY: the call takes no arguments.
        process.contexts.reset_device(&process.pools, || unsafe { invoke!(process.driver().table.reset_device) })
    })
}

pub extern "C" fn enable_peer(owner: Ordinal, flags: u32) -> Code {
    // SAFETY: the arguments are the caller's.
    let code = guarded(|process| unsafe { invoke!(process.driver().table.enable_peer_device, owner, flags) });
    super::contexts::follow_enabling(code, Context::of_hip_device(owner), || disable_peer(owner))
}

pub extern "C" fn disable_peer(owner: Ordinal) -> Code {
    // SAFETY: the argument is the caller's.
    let code = guarded(|process| unsafe { invoke!(process.driver().table.disable_peer_device, owner) });
    super::contexts::follow_disabling(code, Context::of_hip_device(owner))
}
