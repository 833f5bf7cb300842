//! The hooks for pools. The default one answers for the memory that vramp serves in its place.

use std::ffi::c_void;

use super::reply::{guarded, reply_with_address};
use crate::cuda::Answer;
use crate::driver::table::{Entry, call, invoke};
use crate::driver::{Code, Grant, Location, Ordinal, Pool, PoolAttribute, PoolProperties, Stream};
use crate::process::Process;

type Alloc = Entry<unsafe extern "C" fn(*mut usize, usize, Pool, Stream) -> Code>;

unsafe fn alloc_on(process: &Process, entry: &Alloc, out: *mut usize, size: usize, pool: Pool, stream: Stream) -> Code {
    let from_driver = || {
        let mut address = 0;
        // SAFETY: the output is a live local, and the handles are the caller's.
        unsafe { call!(entry, &mut address, size, pool, process.driver().native(stream)) }.map(|()| address)
    };
    let answer =
        if out.is_null() { Answer::Forward } else { process.pools.allocate_from(size, pool, stream, &from_driver) };
    // SAFETY: the caller gives a writable output, and a null one is forwarded with its other arguments.
    unsafe { reply_with_address(answer, out, || invoke!(entry, out, size, pool, process.driver().native(stream))) }
}

pub unsafe extern "C" fn alloc(out: *mut usize, size: usize, pool: Pool, stream: Stream) -> Code {
    let stream = stream.or(Stream::LEGACY);
    // SAFETY: the arguments are the caller's.
    guarded(|process| unsafe { alloc_on(process, &process.driver().table.alloc_from_pool, out, size, pool, stream) })
}

pub unsafe extern "C" fn alloc_ptsz(out: *mut usize, size: usize, pool: Pool, stream: Stream) -> Code {
    let stream = stream.or(Stream::PER_THREAD);
    // SAFETY: the arguments are the caller's.
    guarded(|process| unsafe {
        alloc_on(process, &process.driver().table.alloc_from_pool_ptsz, out, size, pool, stream)
    })
}

/// Otherwise only a block of the pool would tell where its memory lies, and driver 580 can crash when a pool is
/// destroyed with a free still queued.
pub unsafe extern "C" fn create(out: *mut Pool, properties: *const PoolProperties) -> Code {
    // SAFETY: the arguments are the caller's, and are read only once the driver has accepted them.
    guarded(|process| unsafe {
        let code = invoke!(process.driver().table.pool_create, out, properties);
        if code.succeeded() {
            process.pools.note_home(out.read(), (*properties).device());
        }
        code
    })
}

pub extern "C" fn destroy(pool: Pool) -> Code {
    // SAFETY: the argument is the caller's.
    guarded(|process| process.pools.destroy(pool, || unsafe { invoke!(process.driver().table.pool_destroy, pool) }))
}

pub extern "C" fn set_current(device: Ordinal, pool: Pool) -> Code {
    guarded(|process| {
        // SAFETY: the arguments are the caller's.
        let code = unsafe { invoke!(process.driver().table.set_current_pool, device, pool) };
        process.pools.note_current();
        code
    })
}

pub unsafe extern "C" fn set_for_location(location: *mut Location, kind: u32, pool: Pool) -> Code {
    guarded(|process| {
        // SAFETY: the arguments are the caller's.
        let code = unsafe { invoke!(process.driver().table.set_location_pool, location, kind, pool) };
        process.pools.note_current();
        code
    })
}

pub unsafe extern "C" fn set_access(pool: Pool, grants: *const Grant, count: usize) -> Code {
    guarded(|process| {
        // SAFETY: the arguments are the caller's.
        let code = unsafe { invoke!(process.driver().table.pool_set_access, pool, grants, count) };
        if code.succeeded() { process.pools.note_access(pool) } else { code }
    })
}

pub unsafe extern "C" fn get_attribute(pool: Pool, attribute: u32, value: *mut c_void) -> Code {
    guarded(|process| {
        // SAFETY: the arguments are the caller's.
        let code = unsafe { invoke!(process.driver().table.pool_get, pool, attribute, value) };
        if let Some(attribute) = PoolAttribute::from_number(attribute).filter(|_| code.succeeded() && !value.is_null())
        {
            let value = value.cast::<usize>();
            // SAFETY: the driver has just written this attribute's 64 bits there.
            unsafe { value.write_unaligned(value.read_unaligned() + process.pools.share(pool, attribute)) };
        }
        code
    })
}

pub unsafe extern "C" fn set_attribute(pool: Pool, attribute: u32, value: *mut c_void) -> Code {
    guarded(|process| {
        // SAFETY: the arguments are the caller's.
        let code = unsafe { invoke!(process.driver().table.pool_set, pool, attribute, value) };
        if code.succeeded() {
            process.pools.note_attribute(pool, PoolAttribute::from_number(attribute));
        }
        code
    })
}

pub extern "C" fn trim(pool: Pool, keep: usize) -> Code {
    guarded(|process| {
        let trimmed = process.driver().trim_pool(pool, keep);
        trimmed.map(|()| process.pools.trim(pool, keep)).map_or_else(|error| error.code, |()| Code::SUCCESS)
    })
}
