//! The hooks for sharing plain memory with another process.

use super::{guarded, reply};
use crate::driver::table::{Entry, invoke};
use crate::driver::{Code, IpcHandle};
use crate::runtime::{Answer, Runtime};

type Open = Entry<unsafe extern "C" fn(*mut usize, IpcHandle, u32) -> Code>;

pub unsafe extern "C" fn get(out: *mut IpcHandle, address: usize) -> Code {
    guarded(|runtime| {
        let answer = if out.is_null() { Answer::Forward } else { runtime.export(address) };
        // SAFETY: the caller gives a writable output, and a null one is forwarded with its other argument.
        unsafe { reply(answer, |handle| out.write(handle), || invoke!(runtime.driver().table.ipc_get, out, address)) }
    })
}

unsafe fn open_with(runtime: &Runtime, entry: &Open, out: *mut usize, handle: IpcHandle, flags: u32) -> Code {
    let answer = if out.is_null() { Answer::Forward } else { runtime.import(&handle, flags) };
    // SAFETY: the caller gives a writable output, and a null one is forwarded with its other arguments.
    unsafe { reply(answer, |address| out.write(address), || invoke!(entry, out, handle, flags)) }
}

pub unsafe extern "C" fn open(out: *mut usize, handle: IpcHandle, flags: u32) -> Code {
    // SAFETY: the arguments are the caller's.
    guarded(|runtime| unsafe { open_with(runtime, &runtime.driver().table.ipc_open, out, handle, flags) })
}

pub unsafe extern "C" fn open_v1(out: *mut usize, handle: IpcHandle, flags: u32) -> Code {
    // SAFETY: the arguments are the caller's.
    guarded(|runtime| unsafe { open_with(runtime, &runtime.driver().table.ipc_open_v1, out, handle, flags) })
}

pub extern "C" fn close(address: usize) -> Code {
    guarded(|runtime| {
        // SAFETY: the argument is the caller's.
        let forward = || unsafe { invoke!(runtime.driver().table.ipc_close, address) };
        reply(runtime.close_import(address), drop, forward)
    })
}
