//! The life of the process's one instance: its settings, its thread, fork and exit.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::driver::Driver;
use crate::process::Process;
use crate::settings::Settings;
use crate::{os, poison};

/// Set before the first hook is turned on, and again in a forked child. No instance is ever freed.
static PROCESS: AtomicPtr<Process> = AtomicPtr::new(std::ptr::null_mut());
/// A child made without the fork handlers inherits the exit handler, but the statistics are not its own.
static ATTACHED_ID: AtomicU32 = AtomicU32::new(0);

/// Read as vramp is loaded, since the program may change its environment before it loads a driver.
pub static FIRST_SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let settings = Settings::from_environment();
    settings.log.0.clone().into_iter().for_each(start_logging);
    os::after_fork_in_child(on_fork);
    os::at_exit(on_exit);
    settings
});

/// Makes a new instance. It neither initialises CUDA nor prints.
pub fn start(driver: Driver) {
    install(Process::new(os::keep(driver), FIRST_SETTINGS.clone(), start_watching));
    #[cfg(windows)]
    super::processes::follow_exit();
}

fn start_logging(targets: Targets) {
    let to_stderr = tracing_subscriber::fmt::layer().with_writer(|| os::StandardError).log_internal_errors(false);
    let _ = tracing_subscriber::registry().with(to_stderr.with_filter(targets)).try_init();
}

fn start_watching() {
    extern "C" fn stop() {
        let _ = poison::contain(|| process().watch.stop());
    }
    // Registered after the driver's own handlers, so that it runs before them.
    os::at_exit(stop);
    if let Err(error) = os::spawn_background("vramp-watch", || _ = poison::contain(|| process().watch.keep())) {
        tracing::warn!(%error, "cannot start a thread; memory is given back only during calls");
    }
    if let Err(error) = os::spawn_background("vramp-control", || process().receive_visitors()) {
        tracing::warn!(%error, "cannot start a thread; `vramp ps` will not list this program");
    }
}

fn install(process: Process) {
    PROCESS.store(os::keep(process), Ordering::Release);
    ATTACHED_ID.store(std::process::id(), Ordering::Relaxed);
}

extern "C" fn on_fork() {
    poison::clear();
    let Some(parents) = started() else { return };
    // SAFETY: this is the child, and the parent's instance is never used here again.
    parents.ipc.server().into_iter().for_each(|server| unsafe { server.close_inherited() });
    // SAFETY: likewise.
    parents.door.get().into_iter().for_each(|door| unsafe { door.close_inherited() });
    let _ = poison::contain(|| install(parents.for_child()));
}

extern "C" fn on_exit() {
    if ATTACHED_ID.load(Ordering::Relaxed) == std::process::id() {
        let _ = poison::contain(|| process().finish());
    }
}

#[inline]
pub fn started() -> Option<&'static Process> {
    // SAFETY: the pointer is null or to a leaked box.
    unsafe { PROCESS.load(Ordering::Acquire).as_ref() }
}

#[inline]
pub fn process() -> &'static Process {
    started().expect("the instance is made before any hook is turned on")
}
