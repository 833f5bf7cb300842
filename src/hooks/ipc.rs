//! The hooks for sharing plain memory with another process.

use super::reply::{guarded, reply};
use crate::cuda::Answer;
use crate::driver::table::{Entry, invoke};
use crate::driver::{Code, IpcHandle};
use crate::process::Process;

type Open = Entry<unsafe extern "C" fn(*mut usize, IpcHandle, u32) -> Code>;

pub unsafe extern "C" fn get(out: *mut IpcHandle, address: usize) -> Code {
    guarded(|process| {
        let answer = if out.is_null() { Answer::Forward } else { process.ipc.export(address) };
        // SAFETY: the caller gives a writable output, and a null one is forwarded with its other argument.
        unsafe { reply(answer, |handle| out.write(handle), || invoke!(process.driver().table.ipc_get, out, address)) }
    })
}

unsafe fn open_with(process: &Process, entry: &Open, out: *mut usize, handle: IpcHandle, flags: u32) -> Code {
    let answer = if out.is_null() { Answer::Forward } else { process.ipc.import(&handle, flags) };
    // SAFETY: the caller gives a writable output, and a null one is forwarded with its other arguments.
    unsafe { reply(answer, |address| out.write(address), || invoke!(entry, out, handle, flags)) }
}

pub unsafe extern "C" fn open(out: *mut usize, handle: IpcHandle, flags: u32) -> Code {
    // SAFETY: the arguments are the caller's.
    guarded(|process| unsafe { open_with(process, &process.driver().table.ipc_open, out, handle, flags) })
}

pub unsafe extern "C" fn open_v1(out: *mut usize, handle: IpcHandle, flags: u32) -> Code {
    // SAFETY: the arguments are the caller's.
    guarded(|process| unsafe { open_with(process, &process.driver().table.ipc_open_v1, out, handle, flags) })
}

pub extern "C" fn close(address: usize) -> Code {
    guarded(|process| {
        // SAFETY: the argument is the caller's.
        let forward = || unsafe { invoke!(process.driver().table.ipc_close, address) };
        reply(process.ipc.close(address), drop, forward)
    })
}
