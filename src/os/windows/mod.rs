//! Windows: shared libraries, background threads and exit.

mod adapter;
pub mod channel;
pub mod doors;
pub mod file;
pub mod inject;
pub mod launch;
pub mod loaded;
pub mod memory;
pub mod output;
pub mod watch;

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::windows::ffi::OsStringExt;
use std::os::windows::io::{FromRawHandle, OwnedHandle};
use std::path::{Path, PathBuf};
use std::ptr::{null_mut, without_provenance};

use libloading::os::windows;
use parking_lot::Mutex;
use windows_sys::Win32::Foundation::{HANDLE, HMODULE, INVALID_HANDLE_VALUE};
use windows_sys::Win32::System::LibraryLoader::*;

pub use adapter::Adapter;

pub const CUDA_LIBRARY: &str = "nvcuda.dll";
pub const NVML_LIBRARY: &str = "nvml.dll";
/// Newest first.
pub const HIP_LIBRARIES: &[&str] = &["amdhip64_7.dll", "amdhip64_6.dll"];
/// How the name of any copy of each begins.
pub const CUDA_STEM: &str = CUDA_LIBRARY;
pub const HIP_STEM: &str = "amdhip64";
pub const NVML_STEM: &str = NVML_LIBRARY;
/// Those that reach the GPU's memory without the driver's entry points: for ray tracing and video.
pub const OUTSIDERS: &[&str] = &["nvoptix.dll", "nvcuvid.dll", "nvEncodeAPI64.dll", "nvofapi64.dll"];
pub const VRAMP_LIBRARY: &str = "vramp.dll";
pub const SIMULATOR_LIBRARY: &str = "vramp_sim.dll";
pub const HIP_SIMULATOR_LIBRARY: &str = "vramp_sim_hip.dll";

const LONGEST_PATH: u32 = 32768;

static EXIT_HANDLERS: Mutex<Vec<extern "C" fn()>> = Mutex::new(Vec::new());

fn checked(succeeded: i32) -> io::Result<()> {
    if succeeded == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// # Safety
/// The handle must be what the latest call gave: a failure, or one that nothing else owns.
unsafe fn owned(handle: HANDLE) -> io::Result<OwnedHandle> {
    checked((!handle.is_null() && handle != INVALID_HANDLE_VALUE).into())?;
    // SAFETY: it is open, and the caller gives it up.
    Ok(unsafe { OwnedHandle::from_raw_handle(handle) })
}

fn size32<T: ?Sized>(value: &T) -> u32 {
    size_of_val(value).try_into().unwrap_or(u32::MAX)
}

/// `fill` is given a buffer and its length, and says how much it wrote.
fn path_from(fill: impl FnOnce(*mut u16, u32) -> u32) -> Option<PathBuf> {
    let mut buffer = vec![0; LONGEST_PATH as usize];
    let len = Some(fill(buffer.as_mut_ptr(), LONGEST_PATH)).filter(|len| (1..LONGEST_PATH).contains(len))?;
    Some(OsString::from_wide(&buffer[..len as usize]).into())
}

/// A shared library that stays loaded for the life of the process.
#[derive(Clone, Copy)]
pub struct Library(&'static windows::Library);

impl Library {
    pub fn open(name: impl AsRef<OsStr>) -> Result<Self, libloading::Error> {
        // A library named by its path finds its own dependencies beside it. The current folder is never searched.
        let beside = if Path::new(&name).is_absolute() { LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR } else { 0 };
        // SAFETY: only the GPU driver, its simulator, vramp and the system's libraries are opened. Their initialisers
        // have no preconditions, and their finalisers never run early because the handle is leaked.
        let library = unsafe { windows::Library::load_with_flags(name, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | beside) }?;
        Ok(Self(Box::leak(Box::new(library))))
    }

    /// The first library loaded under this name, if any.
    pub fn already_loaded(name: impl AsRef<OsStr>) -> Option<Self> {
        windows::Library::open_already_loaded(name).ok().map(|library| Self(Box::leak(Box::new(library))))
    }

    /// The library that this one only passes calls on to, given the address of one of the real functions.
    pub fn behind(self, find_function: impl FnOnce() -> Option<usize>) -> Option<Self> {
        let module = Some(binary_at(find_function()?)).filter(|module| !module.is_null())?;
        // SAFETY: the module is pinned, and the value is never dropped.
        Some(Self(Box::leak(Box::new(unsafe { windows::Library::from_raw(module.expose_provenance().cast_signed()) }))))
    }

    pub fn address_of(self, symbol: &str) -> Option<usize> {
        // SAFETY: the symbol is read as a bare address and not called here.
        let symbol = unsafe { self.0.get::<*const ()>(symbol.as_bytes()) }.ok()?;
        Some(*symbol as usize).filter(|&address| address != 0)
    }
}

/// It also pins the binary, since the driver's code jumps into vramp's for good.
fn binary_at(address: usize) -> HMODULE {
    let (mut module, flags) = (null_mut(), GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN);
    // SAFETY: the address is only compared, and the output is a live local.
    unsafe { GetModuleHandleExW(flags, without_provenance(address), &mut module) };
    module
}

/// Whether vramp is told of each library that is loaded.
pub fn hear_of_loads() -> bool {
    false
}

/// Whether both addresses lie in the same loaded binary.
pub fn same_binary(first: usize, second: usize) -> bool {
    binary_at(first) == binary_at(second)
}

/// The path of the binary that holds this code, which is then never unloaded.
pub fn pin_own_binary() -> Option<PathBuf> {
    let module = binary_at(pin_own_binary as *const () as usize);
    // SAFETY: the module is loaded, and the call writes no more than the length given.
    path_from(|buffer, len| unsafe { GetModuleFileNameW(module, buffer, len) })
}

/// Windows has no documented call that gives another process's arguments.
pub fn command_of(_process: u32) -> Vec<String> {
    Vec::new()
}

/// A library's `atexit` would come after the other threads had been killed, perhaps holding locks. So a detour of the
/// exit calls `run_exit_handlers` instead.
pub fn at_exit(handler: extern "C" fn()) {
    EXIT_HANDLERS.lock().push(handler);
}

pub fn run_exit_handlers() {
    let handlers = std::mem::take(&mut *EXIT_HANDLERS.lock());
    handlers.into_iter().rev().for_each(|handler| handler());
}

pub fn after_fork_in_child(_: extern "C" fn()) {}

pub fn spawn_background(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(work).map(drop)
}
