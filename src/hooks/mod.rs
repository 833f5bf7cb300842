//! The detours, and the attaching that puts them in place.
#![allow(unsafe_code)]

mod memory;
mod patch;
mod pools;
mod streams;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::driver::{Code, Driver};
use crate::error::{Error, Result};
use crate::os;
use crate::runtime::Runtime;
use crate::runtime::settings::{LOG_VARIABLE, Mode, Settings};
use patch::Hook;

/// Set before the first hook is enabled.
static RUNTIME: OnceLock<Runtime> = OnceLock::new();
/// The outcome of patching, which happens once.
static PATCHED: OnceLock<Result<()>> = OnceLock::new();
/// A forked child inherits the exit handler, but the statistics are not its own.
static ATTACHED_PROCESS: AtomicU32 = AtomicU32::new(0);

fn all_hooks(driver: &Driver) -> Vec<Hook<'_>> {
    let table = &driver.table;
    // Frees come first, so that no allocation is ever served that could not be freed.
    vec![
        Hook::new(&table.free, memory::free),
        Hook::new(&table.free_async, memory::free_async),
        Hook::new(&table.free_async_ptsz, memory::free_async_ptsz),
        Hook::new(&table.stream_destroy, streams::destroy),
        Hook::new(&table.end_capture, streams::end_capture),
        Hook::new(&table.end_capture_ptsz, streams::end_capture_ptsz),
        Hook::new(&table.begin_capture_v1, streams::begin_capture_v1),
        Hook::new(&table.begin_capture_v1_ptsz, streams::begin_capture_v1_ptsz),
        Hook::new(&table.begin_capture, streams::begin_capture),
        Hook::new(&table.begin_capture_ptsz, streams::begin_capture_ptsz),
        Hook::new(&table.begin_capture_to, streams::begin_capture_to),
        Hook::new(&table.begin_capture_to_ptsz, streams::begin_capture_to_ptsz),
        Hook::new(&table.pool_get, pools::get_attribute),
        Hook::new(&table.pool_set, pools::set_attribute),
        Hook::new(&table.pool_trim, pools::trim),
        Hook::new(&table.memory_info, memory::info),
        Hook::new(&table.alloc, memory::alloc),
        Hook::new(&table.alloc_async, memory::alloc_async),
        Hook::new(&table.alloc_async_ptsz, memory::alloc_async_ptsz),
    ]
}

/// Gives the process's instance, detouring the driver on the first call. It neither initialises CUDA nor prints.
#[inline]
pub fn attach() -> Result<&'static Runtime> {
    let patched = PATCHED.get().map_or_else(patch_driver, Ok)?;
    patched.as_ref().map(|()| runtime()).map_err(Error::clone)
}

/// A missing driver is not remembered, since the program may yet load one.
#[cold]
fn patch_driver() -> Result<&'static Result<()>> {
    static ATTACHING: Mutex<()> = Mutex::new(());
    let _alone = ATTACHING.lock();
    if let Some(patched) = PATCHED.get() {
        return Ok(patched);
    }
    let settings = Settings::from_environment();
    let driver: &'static Driver = Box::leak(Box::new(Driver::open()?));
    start_logging();
    let hooks = if settings.mode == Mode::Off { Vec::new() } else { all_hooks(driver) };
    RUNTIME.get_or_init(|| Runtime::new(driver, settings));
    let patched = patch::install(hooks).inspect_err(|error| tracing::error!("{error}"));
    ATTACHED_PROCESS.store(std::process::id(), Ordering::Relaxed);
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

extern "C" fn on_exit() {
    if ATTACHED_PROCESS.load(Ordering::Relaxed) == std::process::id() {
        let _ = catch_unwind(|| runtime().write_stats_file());
    }
}

#[inline]
fn runtime() -> &'static Runtime {
    RUNTIME.get().expect("the runtime is made before any hook is enabled")
}

/// Runs a hook's body. A panic must not unwind into the host.
#[inline]
fn guarded(body: impl FnOnce(&'static Runtime) -> Code) -> Code {
    catch_unwind(AssertUnwindSafe(|| body(runtime()))).unwrap_or(Code::UNKNOWN)
}
