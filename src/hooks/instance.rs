//! The life of the process's one instance: attaching, its thread, fork and exit.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

use parking_lot::Mutex;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::{all_hooks, patch};
use crate::driver::{self, Backend, DRIVER_VARIABLE, Driver, Occasion};
use crate::error::{Error, Result};
use crate::os;
use crate::runtime::Runtime;
use crate::settings::{LOG, Mode, Settings};

const LOG_VARIABLE: &str = LOG.variable;

/// Set before the first hook is enabled, and again in a forked child. No instance is ever freed.
static RUNTIME: AtomicPtr<Runtime> = AtomicPtr::new(std::ptr::null_mut());
/// The outcome of patching, which happens once.
static PATCHED: OnceLock<Result<()>> = OnceLock::new();
/// A child made without the fork handlers inherits the exit handler, but the statistics are not its own.
static ATTACHED_PROCESS: AtomicU32 = AtomicU32::new(0);

/// Gives the process's instance, detouring the driver on the first call. It neither initialises CUDA nor prints.
#[inline]
pub fn attach() -> Result<&'static Runtime> {
    let patched = PATCHED.get().map_or_else(|| patch_driver(Occasion::Call), Ok)?;
    patched.as_ref().map(|()| runtime()).map_err(Error::clone)
}

/// Like `attach`, for a program that may know nothing of vramp, or of any GPU.
pub fn attach_on_load() {
    extern "C" fn tell_of_missed_hip() {
        let has_hip = PATCHED.get().is_some() && runtime().driver().backend == Backend::Hip;
        if !has_hip && driver::loaded_hip().is_some() {
            os::tell_user(format_args!(
                "the program loaded HIP by itself, and ran without vramp; set {DRIVER_VARIABLE} to that library's path"
            ));
        }
    }
    let is_chosen = std::env::var_os(DRIVER_VARIABLE).is_some_and(|chosen| !chosen.is_empty());
    match patch_driver(Occasion::Loading) {
        Err(error) if is_chosen => os::tell_user(error),
        _ if is_chosen => {}
        _ => os::at_exit(tell_of_missed_hip),
    }
}

/// A missing driver is not remembered, since the program may yet load one.
#[cold]
fn patch_driver(occasion: Occasion) -> Result<&'static Result<()>> {
    static ATTACHING: Mutex<()> = Mutex::new(());
    let _alone = ATTACHING.lock();
    if let Some(patched) = PATCHED.get() {
        return Ok(patched);
    }
    let driver: &'static Driver = Box::leak(Box::new(Driver::open(occasion)?));
    let settings = Settings::from_environment();
    start_logging();
    let hooks = if settings.mode == Mode::Off { Vec::new() } else { all_hooks(driver) };
    install_runtime(Runtime::new(driver, settings).watched_by(start_watching));
    let patched = patch::install(hooks).inspect_err(|error| tracing::error!("{error}"));
    #[cfg(windows)]
    super::processes::follow_exit();
    os::after_fork_in_child(on_fork);
    os::at_exit(on_exit);
    Ok(PATCHED.get_or_init(|| patched))
}

fn start_logging() {
    let Ok(filter) = std::env::var(LOG_VARIABLE) else { return };
    match filter.parse::<Targets>() {
        Ok(targets) => {
            let to_stderr = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
            let _ = tracing_subscriber::registry().with(to_stderr.with_filter(targets)).try_init();
        }
        Err(error) => os::tell_user(format_args!("{LOG_VARIABLE} is ignored: {error}")),
    }
}

fn start_watching() {
    extern "C" fn stop() {
        let _ = catch_unwind(|| runtime().stop_watching());
    }
    // Registered after the driver's own handlers, so that it runs before them.
    os::at_exit(stop);
    if let Err(error) = os::spawn_background("vramp-watch", || _ = catch_unwind(|| runtime().keep_watch())) {
        tracing::warn!(%error, "cannot start a thread; memory is given back only during calls");
    }
}

fn install_runtime(runtime: Runtime) {
    RUNTIME.store(Box::into_raw(Box::new(runtime)), Ordering::Release);
    ATTACHED_PROCESS.store(std::process::id(), Ordering::Relaxed);
}

extern "C" fn on_fork() {
    let parents = runtime();
    // SAFETY: this is the child, and the parent's instance is never used here again.
    parents.ipc_server().into_iter().for_each(|server| unsafe { server.close_inherited() });
    let _ = catch_unwind(AssertUnwindSafe(|| install_runtime(parents.for_child())));
}

extern "C" fn on_exit() {
    if ATTACHED_PROCESS.load(Ordering::Relaxed) == std::process::id() {
        let _ = catch_unwind(|| runtime().finish());
    }
}

#[inline]
pub(super) fn runtime() -> &'static Runtime {
    // SAFETY: the pointer is null or to a leaked box.
    unsafe { RUNTIME.load(Ordering::Acquire).as_ref() }.expect("the runtime is made before any hook is enabled")
}
