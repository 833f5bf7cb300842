//! How to reach a running program of the same user: a named pipe, which goes with its process.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::{AsRawHandle, HandleOrInvalid, HandleOrNull, OwnedHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use windows_sys::Win32::Foundation::{ERROR_NO_DATA, ERROR_PIPE_BUSY, ERROR_PIPE_CONNECTED, LocalFree};
use windows_sys::Win32::Security::Authorization::{
    ConvertStringSecurityDescriptorToSecurityDescriptorW, SDDL_REVISION_1,
};
use windows_sys::Win32::Security::SECURITY_ATTRIBUTES;
use windows_sys::Win32::Storage::FileSystem::{
    FILE_FLAG_FIRST_PIPE_INSTANCE, PIPE_ACCESS_DUPLEX, SECURITY_IDENTIFICATION,
};
use windows_sys::Win32::System::Pipes::{
    ConnectNamedPipe, CreateNamedPipeW, GetNamedPipeServerProcessId, PIPE_REJECT_REMOTE_CLIENTS,
    PIPE_UNLIMITED_INSTANCES,
};
use windows_sys::Win32::System::ProcessStatus::EnumProcesses;
use windows_sys::Win32::System::Threading::{OpenProcess, PROCESS_QUERY_INFORMATION};
use windows_sys::w;

const BUFFER: u32 = 1 << 16;
const MOST_PROCESSES: u32 = 1 << 16;
/// The program makes the next instance of its pipe just after a visitor has taken one.
const PATIENCE_WITH_BUSY: Duration = Duration::from_millis(500);

pub type Connection = File;

fn name_of(process: u32) -> String {
    format!(r"\\.\pipe\vramp-control-{process}")
}

/// Only the owner may open it.
fn new_instance(flags: u32) -> io::Result<OwnedHandle> {
    let name: Vec<u16> = name_of(std::process::id()).encode_utf16().chain([0]).collect();
    let length = size_of::<SECURITY_ATTRIBUTES>().try_into().unwrap_or(0);
    let mut security = SECURITY_ATTRIBUTES { nLength: length, ..SECURITY_ATTRIBUTES::default() };
    // SAFETY: the strings are terminated, the descriptor is freed after its one use, and the new handle is ours alone.
    unsafe {
        let (rules, out) = (w!("D:P(A;;GA;;;OW)"), &mut security.lpSecurityDescriptor);
        if ConvertStringSecurityDescriptorToSecurityDescriptorW(rules, SDDL_REVISION_1, out, std::ptr::null_mut()) == 0
        {
            return Err(io::Error::last_os_error());
        }
        let (access, mode, most) = (PIPE_ACCESS_DUPLEX | flags, PIPE_REJECT_REMOTE_CLIENTS, PIPE_UNLIMITED_INSTANCES);
        let made = CreateNamedPipeW(name.as_ptr(), access, mode, most, BUFFER, BUFFER, 0, &security);
        let pipe = HandleOrInvalid::from_raw_handle(made).try_into().map_err(|_| io::Error::last_os_error());
        LocalFree(security.lpSecurityDescriptor);
        pipe
    }
}

/// It holds the instance that the next visitor gets.
pub struct Door(Mutex<OwnedHandle>);

impl Door {
    pub fn open() -> io::Result<Self> {
        new_instance(FILE_FLAG_FIRST_PIPE_INSTANCE).map(|pipe| Self(Mutex::new(pipe)))
    }

    /// Waits for a visitor of this user. `None` once no more can be had.
    pub fn admit(&self) -> Option<Connection> {
        let mut waiting = self.0.lock();
        // SAFETY: the handle is a live pipe, and the call is synchronous.
        let is_connected = unsafe { ConnectNamedPipe(waiting.as_raw_handle(), std::ptr::null_mut()) } != 0;
        // It may have come before the call, and may have left again.
        let error = io::Error::last_os_error().raw_os_error().map(i32::cast_unsigned);
        let has_come = is_connected || matches!(error, Some(ERROR_PIPE_CONNECTED | ERROR_NO_DATA));
        let next = new_instance(0).ok().filter(|_| has_come)?;
        Some(std::mem::replace(&mut *waiting, next).into())
    }

    /// # Safety
    /// As on Linux. Nothing forks here, so nothing calls it.
    pub unsafe fn close_inherited(&self) {}
}

/// Where a program may have a door.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address(u32);

/// A connection to the program, with its process id, if it is this user's.
pub fn knock(&Address(process): &Address) -> Option<(u32, Connection)> {
    let (mut options, start) = (File::options(), Instant::now());
    // The program may learn who its visitor is, but not act as that user.
    options.read(true).write(true).security_qos_flags(SECURITY_IDENTIFICATION);
    let is_busy = |error: &io::Error| error.raw_os_error() == Some(ERROR_PIPE_BUSY.cast_signed());
    let pipe = loop {
        match options.open(name_of(process)) {
            Err(error) if is_busy(&error) && start.elapsed() < PATIENCE_WITH_BUSY => std::thread::yield_now(),
            opened => break opened.ok()?,
        }
    };
    let mut server = 0;
    // SAFETY: the handle is a live pipe, the output is a live local, and the process's handle is ours alone.
    let is_own = unsafe {
        GetNamedPipeServerProcessId(pipe.as_raw_handle(), &mut server) != 0
            && OwnedHandle::try_from(HandleOrNull::from_raw_handle(OpenProcess(PROCESS_QUERY_INFORMATION, 0, process)))
                .is_ok()
    };
    (is_own && server == process).then_some((process, pipe))
}

pub fn list() -> io::Result<BTreeSet<Address>> {
    let (mut processes, mut bytes) = (vec![0; MOST_PROCESSES as usize], 0);
    // SAFETY: the outputs are live, and the size is the list's.
    if unsafe { EnumProcesses(processes.as_mut_ptr(), 4 * MOST_PROCESSES, &mut bytes) } == 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(processes.into_iter().take(bytes as usize / 4).map(Address).collect())
}
