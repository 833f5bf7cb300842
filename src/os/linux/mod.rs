//! Linux: shared libraries, background threads, fork and exit.

pub mod channel;
pub mod doors;
pub mod file;
pub mod launch;
pub mod loaded;
pub mod memory;
pub mod output;
pub mod pause;
pub mod watch;

use std::ffi::{CStr, OsStr};
use std::mem::ManuallyDrop;

use libloading::os::unix;

use super::Allowance;

pub const CUDA_LIBRARY: &str = "libcuda.so.1";
pub const NVML_LIBRARY: &str = "libnvidia-ml.so.1";
/// Newest first. PyTorch's own copy has no number.
pub const HIP_LIBRARIES: &[&str] = &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"];
/// How the name of any copy of each begins.
pub const CUDA_STEM: &str = "libcuda.so";
pub const HIP_STEM: &str = "libamdhip64";
pub const NVML_STEM: &str = "libnvidia-ml.so";
/// Those that reach the GPU's memory without the driver's entry points: for RDMA, storage, ray tracing and video.
pub const OUTSIDERS: &[&str] = &[
    "libibverbs.so",
    "libmlx5.so",
    "libgdrapi.so",
    "libcufile.so",
    "libnvoptix.so",
    "libnvcuvid.so",
    "libnvidia-encode.so",
    "libnvidia-opticalflow.so",
];
pub const VRAMP_LIBRARY: &str = "libvramp.so";
pub const SIMULATOR_LIBRARY: &str = "libvramp_sim.so";
pub const HIP_SIMULATOR_LIBRARY: &str = "libvramp_sim_hip.so";

/// The option that lets AddressSanitizer's library be loaded after another.
pub const ASAN_MAY_FOLLOW: &CStr = c"verify_asan_link_order=0";

/// The system's own books on a device. Linux keeps none.
pub enum Adapter {}

impl Adapter {
    pub fn find(_identify: impl FnOnce() -> Option<[u8; 8]>) -> Option<Self> {
        None
    }

    pub fn allowance(&self) -> Option<Allowance> {
        match *self {}
    }
}

/// A shared library that stays loaded for the life of the process.
#[derive(Clone, Copy)]
pub struct Library(usize);

impl Library {
    pub fn open(name: impl AsRef<OsStr>) -> Result<Self, libloading::Error> {
        Self::open_with(name.as_ref(), 0)
    }

    /// The first library loaded under this name, if any.
    pub fn already_loaded(name: impl AsRef<OsStr>) -> Option<Self> {
        Self::open_with(name.as_ref(), libc::RTLD_NOLOAD).ok()
    }

    fn open_with(name: &OsStr, flags: i32) -> Result<Self, libloading::Error> {
        // SAFETY: only the GPU driver's libraries, their simulator and vramp are opened. Their initialisers have no
        // preconditions, and their finalisers never run early because the handle is leaked.
        let library = unsafe { unix::Library::open(Some(name), unix::RTLD_LAZY | unix::RTLD_LOCAL | flags) }?;
        Ok(Self::keeping(library))
    }

    fn keeping(library: unix::Library) -> Self {
        Self(library.into_raw().expose_provenance())
    }

    /// The library that this one only passes calls on to. On Linux that one is noticed when it is loaded.
    pub fn behind(self, _find_function: impl FnOnce() -> Option<usize>) -> Option<Self> {
        None
    }

    pub fn address_of(self, symbol: &str) -> Option<usize> {
        // SAFETY: the handle is open for good. The symbol is read as a bare address and not called here.
        let symbol = unsafe {
            let library = ManuallyDrop::new(unix::Library::from_raw(std::ptr::with_exposed_provenance_mut(self.0)));
            library.get::<*const ()>(symbol.as_bytes()).ok()?
        };
        Some(*symbol as usize).filter(|&address| address != 0)
    }
}

/// Makes vramp's symbols global, and says whether libraries will then call its `__gmon_start__` as they are loaded.
pub fn hear_of_loads() -> bool {
    let _ = Library::open_with(VRAMP_LIBRARY.as_ref(), libc::RTLD_NOLOAD | libc::RTLD_GLOBAL);
    let first = Library::keeping(unix::Library::this()).address_of("__gmon_start__");
    first.is_some_and(|first| same_binary(first, hear_of_loads as *const () as usize))
}

/// Whether both addresses lie in the same loaded binary.
pub fn same_binary(first: usize, second: usize) -> bool {
    let base = |address: usize| {
        // SAFETY: `Dl_info` is plain data, and `dladdr` only compares the address.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(address as *const _, &mut info);
            info.dli_fbase
        }
    };
    base(first) == base(second)
}

/// The arguments of another process, which may be stopped.
pub fn command_of(process: u32) -> Vec<String> {
    let bytes = std::fs::read(format!("/proc/{process}/cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).split_terminator('\0').map(String::from).collect()
}

pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the library is linked with `nodelete`, so the handler's code outlives the registration.
    unsafe { libc::atexit(handler) };
}

pub fn after_fork_in_child(handler: extern "C" fn()) {
    // SAFETY: as for `at_exit`.
    unsafe { libc::pthread_atfork(None, None, Some(handler)) };
}

/// Starts a thread that never takes a signal meant for the host.
pub fn spawn_background(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    // SAFETY: the sets are plain data, and the caller's mask comes back once the thread has inherited the full one.
    unsafe {
        let (mut all, mut callers) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut callers);
        let spawned = std::thread::Builder::new().name(name.into()).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, &callers, std::ptr::null_mut());
        spawned.map(drop)
    }
}
