//! Starts a program with vramp injected, and stands in for it until it ends.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::windows::io::{AsHandle, AsRawHandle, OwnedHandle};
use std::os::windows::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::ptr::null;

use windows_sys::Win32::System::Console::{CTRL_BREAK_EVENT, CTRL_C_EVENT, SetConsoleCtrlHandler};
use windows_sys::Win32::System::Diagnostics::ToolHelp::*;
use windows_sys::Win32::System::JobObjects::*;
use windows_sys::Win32::System::Threading::*;

use super::{checked, file, inject::inject, owned, size32};
use crate::os::LaunchError;

/// The names under which the folder of scripts, or the one above it, holds its Python.
pub const PYTHON_NAMES: &[&str] = &["python.exe", r"..\python.exe"];
pub const USUAL_PYTHON: &str = "python";

/// A process that has died by itself, as for a missing import, takes a moment to show it.
const MILLISECONDS_TO_DIE: u32 = 500;

/// Ends with the command's exit code, and returns only on failure. The command and its descendants load the first
/// library, which loads the others itself.
pub fn become_program(command: &mut Command, libraries: &[PathBuf]) -> LaunchError {
    let Err(error) = stand_in_for(command, libraries.first());
    error
}

fn stand_in_for(command: &mut Command, library: Option<&PathBuf>) -> Result<Infallible, LaunchError> {
    // The console sends these to the program too, and it decides whether they end it.
    extern "system" fn leave_to_program(event: u32) -> i32 {
        matches!(event, CTRL_C_EVENT | CTRL_BREAK_EVENT).into()
    }
    // SAFETY: the handler's code lasts as long as the process.
    unsafe { SetConsoleCtrlHandler(Some(leave_to_program), 1) };
    let mut child = command.creation_flags(CREATE_SUSPENDED).spawn().map_err(LaunchError::Starting)?;
    let _job = tie_to_this_process(&child);
    let prepared = first_thread(&child).and_then(|thread| {
        library.map_or(Ok(()), |library| inject(child.as_handle(), library))?;
        // SAFETY: the handle is open.
        checked((unsafe { ResumeThread(thread.as_raw_handle()) } != u32::MAX).into())
    });
    if let Err(error) = prepared {
        // SAFETY: the handle is open.
        unsafe { WaitForSingleObject(child.as_raw_handle(), MILLISECONDS_TO_DIE) };
        if !matches!(child.try_wait(), Ok(Some(_))) {
            let _ = child.kill();
            return Err(LaunchError::Preloading(error));
        }
    }
    std::process::exit(child.wait().map_err(LaunchError::Starting)?.code().unwrap_or(1))
}

/// Killing this process then kills the program, though not what the program has started.
fn tie_to_this_process(child: &Child) -> io::Result<OwnedHandle> {
    let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
    // The program can see only its innermost job, so that gets the memory limits of this process's.
    let outer = super::memory::job_limits().unwrap_or_default();
    (limits.ProcessMemoryLimit, limits.JobMemoryLimit) = (outer.ProcessMemoryLimit, outer.JobMemoryLimit);
    limits.BasicLimitInformation.LimitFlags =
        outer.BasicLimitInformation.LimitFlags & (JOB_OBJECT_LIMIT_PROCESS_MEMORY | JOB_OBJECT_LIMIT_JOB_MEMORY);
    limits.BasicLimitInformation.LimitFlags |=
        JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | JOB_OBJECT_LIMIT_SILENT_BREAKAWAY_OK | JOB_OBJECT_LIMIT_BREAKAWAY_OK;
    // SAFETY: the job is new, both handles are open, and the limits are a live local of the size given.
    unsafe {
        let (job, class) = (owned(CreateJobObjectW(null(), null()))?, JobObjectExtendedLimitInformation);
        checked(SetInformationJobObject(job.as_raw_handle(), class, (&raw const limits).cast(), size32(&limits)))?;
        checked(AssignProcessToJobObject(job.as_raw_handle(), child.as_raw_handle())).map(|()| job)
    }
}

/// The standard library does not keep its handle.
fn first_thread(child: &Child) -> io::Result<OwnedHandle> {
    let mut entry = THREADENTRY32::default();
    entry.dwSize = size32(&entry);
    // SAFETY: the handles are new, and the output is a live local that declares its size.
    unsafe {
        let threads = owned(CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0))?;
        checked(Thread32First(threads.as_raw_handle(), &mut entry))?;
        while entry.th32OwnerProcessID != child.id() {
            checked(Thread32Next(threads.as_raw_handle(), &mut entry))?;
        }
        owned(OpenThread(THREAD_SUSPEND_RESUME, 0, entry.th32ThreadID))
    }
}

fn put_first(command: &mut Command, variable: &str, folder: &Path) -> io::Result<()> {
    if folder.as_os_str().as_encoded_bytes().contains(&b';') {
        return Err(io::Error::other(format!("{variable} cannot hold {}, which has a semicolon", folder.display())));
    }
    let mut list = OsString::from(folder);
    if let Some(inherited) = std::env::var_os(variable).filter(|inherited| !inherited.is_empty()) {
        list.extend([";".into(), inherited]);
    }
    command.env(variable, list);
    Ok(())
}

/// Puts an absolute folder first on the import path of `command` and its descendants, should they be Python.
pub fn import_first(command: &mut Command, folder: &Path) -> io::Result<()> {
    put_first(command, "PYTHONPATH", folder)
}

/// Lets `command` and its descendants import a library that `under_name` gave. Gives the path that vramp must load.
pub fn make_importable<'a>(command: &mut Command, library: &'a Path) -> io::Result<Option<&'a Path>> {
    put_first(command, "PATH", library.parent().unwrap_or(library)).map(|()| Some(library))
}

/// A path from which the library answers to `name`. Windows goes by the file's name, so that takes a copy. It stays,
/// since descendants load it too.
pub fn under_name(library: &Path, name: &str) -> io::Result<PathBuf> {
    let (facts, mut hasher) = (file::facts_at(library)?, DefaultHasher::new());
    (library, facts.len, facts.modified).hash(&mut hasher);
    let folder = std::env::temp_dir().join(format!("vramp-{:016x}", hasher.finish()));
    let (copy, draft) = (folder.join(name), folder.join(std::process::id().to_string()));
    if !copy.is_file() {
        // Another process may be making the same copy, and must not load half of it.
        fs::create_dir_all(&folder).and_then(|()| fs::copy(library, &draft))?;
        fs::rename(&draft, &copy).or_else(|error| if copy.is_file() { fs::remove_file(&draft) } else { Err(error) })?;
    }
    Ok(copy)
}

/// Whether every child loads it too. A driver is never passed on here.
pub fn is_preloaded(_library: &Path) -> bool {
    false
}

/// No program gains privileges by being started this way.
pub fn privileged(_: &Command) -> Option<PathBuf> {
    None
}

/// The temporary folder is the user's own here.
pub fn private_folder() -> io::Result<PathBuf> {
    Ok(std::env::temp_dir().join("vramp"))
}
