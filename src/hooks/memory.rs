//! The hooks for allocating, freeing and asking how much is free. Each has its entry point's safety contract.

use super::reply::{guarded, reply, reply_with_address};
use crate::cuda::allocate::Warmly;
use crate::cuda::{self, Answer};
use crate::device::OnStream;
use crate::driver::table::{call, invoke};
use crate::driver::{Code, Ordinal, Stream};
use crate::process::Process;

pub unsafe extern "C" fn alloc(out: *mut usize, size: usize) -> Code {
    guarded(|process| {
        let entry = &process.driver().table.alloc;
        let from_driver = || {
            let mut address = 0;
            // SAFETY: the output is a live local.
            unsafe { call!(entry, &mut address, size) }.map(|()| address)
        };
        let answer =
            if out.is_null() { Answer::Forward } else { cuda::allocate::plain(&process.devices, size, &from_driver) };
        // SAFETY: the caller gives a writable output, and a null one is forwarded with its other arguments.
        unsafe { reply_with_address(answer, out, || invoke!(entry, out, size)) }
    })
}

pub unsafe extern "C" fn alloc_pitch(out: *mut usize, pitch: *mut usize, width: usize, rows: usize, item: u32) -> Code {
    guarded(|process| {
        let entry = &process.driver().table.alloc_pitch;
        let from_driver = || {
            let mut address = 0;
            // SAFETY: the first output is a live local, and the other arguments are the caller's.
            unsafe { call!(entry, &mut address, pitch, width, rows, item) }.map(|()| address)
        };
        let is_valid = !out.is_null() && !pitch.is_null() && [4, 8, 16].contains(&item);
        let answer = if is_valid {
            cuda::allocate::pitched(&process.devices, width, rows, &from_driver)
        } else {
            Answer::Forward
        };
        // SAFETY: the caller gives a writable output, and a null one is forwarded with its other arguments.
        unsafe { reply_with_address(answer, out, || invoke!(entry, out, pitch, width, rows, item)) }
    })
}

/// It is `extern "C"` so that its two callers are mere jumps.
#[inline(never)]
unsafe extern "C" fn alloc_on(out: *mut usize, size: usize, stream: Stream, is_ptsz: bool) -> Code {
    guarded(|process| {
        let warmly = if out.is_null() { Warmly::Not } else { cuda::allocate::warmly(&process.devices, size, stream) };
        // SAFETY: the arguments are the caller's, who gives a writable output unless it is null.
        unsafe {
            match warmly {
                Warmly::Served(address) => {
                    out.write(address);
                    Code::SUCCESS
                }
                Warmly::BesideGraphs(on) => alloc_onward(process, Some(on), out, size, stream, is_ptsz),
                Warmly::Not => alloc_onward(process, None, out, size, stream, is_ptsz),
            }
        }
    })
}

#[inline(never)]
unsafe fn alloc_onward(
    process: &Process,
    beside_graphs: Option<OnStream>,
    out: *mut usize,
    size: usize,
    stream: Stream,
    is_ptsz: bool,
) -> Code {
    let entry = || {
        let table = &process.driver().table;
        if is_ptsz { &table.alloc_async_ptsz } else { &table.alloc_async }
    };
    let from_driver = || {
        let mut address = 0;
        // SAFETY: the output is a live local, and the stream is the caller's.
        unsafe { call!(entry(), &mut address, size, process.driver().native(stream)) }.map(|()| address)
    };
    let answer = match beside_graphs {
        Some(on) => cuda::allocate::in_graph(&process.devices, on, size, &from_driver),
        None if out.is_null() => Answer::Forward,
        None => process.pools.allocate(size, stream, &from_driver),
    };
    // SAFETY: the caller gives a writable output, and a null one is forwarded with its other arguments.
    unsafe { reply_with_address(answer, out, || invoke!(entry(), out, size, process.driver().native(stream))) }
}

pub unsafe extern "C" fn alloc_async(out: *mut usize, size: usize, stream: Stream) -> Code {
    // SAFETY: the arguments are the caller's.
    unsafe { alloc_on(out, size, stream.or(Stream::LEGACY), false) }
}

pub unsafe extern "C" fn alloc_async_ptsz(out: *mut usize, size: usize, stream: Stream) -> Code {
    // SAFETY: the arguments are the caller's.
    unsafe { alloc_on(out, size, stream.or(Stream::PER_THREAD), true) }
}

pub extern "C" fn free(address: usize) -> Code {
    guarded(|process| {
        // SAFETY: the argument is the caller's.
        let to_driver = || unsafe { invoke!(process.driver().table.free, address) };
        reply(cuda::free::plain(&process.devices, address, &to_driver), drop, to_driver)
    })
}

#[inline(never)]
extern "C" fn free_on(address: usize, stream: Stream, is_ptsz: bool) -> Code {
    guarded(|process| match cuda::free::warmly(&process.devices, address, stream) {
        true => Code::SUCCESS,
        false => free_with_care(process, address, stream, is_ptsz),
    })
}

#[cold]
fn free_with_care(process: &Process, address: usize, stream: Stream, is_ptsz: bool) -> Code {
    let (driver, table) = (process.driver(), &process.driver().table);
    let entry = if is_ptsz { &table.free_async_ptsz } else { &table.free_async };
    // SAFETY: the arguments are the caller's.
    let to_driver = || unsafe { invoke!(entry, address, driver.native(stream)) };
    reply(cuda::free::ordered(&process.devices, address, stream, &to_driver), drop, to_driver)
}

pub extern "C" fn free_async(address: usize, stream: Stream) -> Code {
    free_on(address, stream.or(Stream::LEGACY), false)
}

pub extern "C" fn free_async_ptsz(address: usize, stream: Stream) -> Code {
    free_on(address, stream.or(Stream::PER_THREAD), true)
}

pub unsafe extern "C" fn info(free: *mut usize, total: *mut usize) -> Code {
    guarded(|process| match process.driver().memory_info() {
        Ok(actual) => {
            let info = cuda::memory_info::of_current(&process.devices, actual);
            for (out, bytes) in [(free, info.free), (total, info.total)] {
                // SAFETY: the caller gives outputs that are writable or null.
                unsafe { out.as_mut() }.into_iter().for_each(|out| *out = bytes);
            }
            Code::SUCCESS
        }
        Err(error) => error.code,
    })
}

pub unsafe extern "C" fn total(out: *mut usize, device: Ordinal) -> Code {
    // SAFETY: the arguments are the caller's, and the output is read only once the driver has written it.
    guarded(|process| unsafe {
        let code = invoke!(process.driver().table.device_total, out, device);
        if let Some(out) = out.as_mut().filter(|_| code.succeeded()) {
            *out = cuda::memory_info::total(&process.devices, device, *out);
        }
        code
    })
}
