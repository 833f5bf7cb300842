//! Patches each of the GPU's libraries as it is loaded, or as vramp is.

mod copies;
mod escapes;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;

use super::instance::{self, FIRST_SETTINGS};
use super::patch::{self, Callers, Hook};
use super::table::all_hooks;
use super::{gate, nvml};
use crate::driver::table::invoke;
use crate::driver::{self, Code, Driver};
use crate::error::{ErrorKind, Result};
use crate::os::{self, CUDA_STEM, HIP_STEM, Library, NVML_STEM};
use crate::process::Process;
use crate::settings::{DriverChoice, Mode};
use copies::{COPIES, DriverCopy, INITS, IS_CALLED, MOST_COPIES, NAMED, add, copies, copy_of, manage};
use escapes::{HAS_SEEN_INIT, tell_of_escape, tell_of_escapes};

const INIT_HOOKS: [unsafe extern "C" fn(u32) -> Code; MOST_COPIES] =
    [init::<0>, init::<1>, init::<2>, init::<3>, init::<4>, init::<5>, init::<6>, init::<7>];

/// How the names of the libraries to patch begin.
fn stems() -> Vec<&'static str> {
    [&[CUDA_STEM, HIP_STEM, NVML_STEM], outsider_stems()].concat()
}

/// They matter only where pages move.
fn outsider_stems() -> &'static [&'static str] {
    if FIRST_SETTINGS.spills() && FIRST_SETTINGS.mode != Mode::Off { os::OUTSIDERS } else { &[] }
}

/// Gives the process's instance, loading a driver if the program has not. It neither initialises CUDA nor prints.
#[inline]
pub fn attach() -> Result<&'static Process> {
    if !IS_CALLED.load(Ordering::Acquire) {
        attach_now()?;
    }
    Ok(instance::process())
}

/// A missing driver is not remembered, since the program may yet load one.
#[cold]
fn attach_now() -> Result<()> {
    static ATTACHING: Mutex<()> = Mutex::new(());
    let _alone = ATTACHING.lock();
    let choice = driver::chosen();
    let is_wanted = instance::started().is_none() || matches!(choice, DriverChoice::Library(_));
    let opened = is_wanted.then(|| Driver::open(&choice)).transpose()?.map(|driver| driver.library);
    enlist_loaded(opened);
    if let Some(chosen) = opened.and_then(copy_of).filter(|_| matches!(choice, DriverChoice::Library(_))) {
        chosen.patched()?;
        NAMED.get_or_init(|| chosen);
        manage(chosen, false);
    }
    if instance::started().is_none() && !copies().any(|copy| manage(copy, false)) {
        let mut allowed = copies().filter(|copy| copy.is_allowed());
        allowed.try_for_each(|copy| copy.patched().map(drop).inspect_err(|_| _ = copy.account_for()))?;
        return Err(ErrorKind::LimitExceeded.because("too many copies of the driver are loaded"));
    }
    IS_CALLED.store(true, Ordering::Release);
    Ok(())
}

/// For a program that may know nothing of vramp, or of any GPU. It loads no driver if it can wait for the program to.
pub fn attach_on_load() {
    extern "C" fn on_exit() {
        let _ = catch_unwind(tell_of_escapes);
    }
    if FIRST_SETTINGS.mode != Mode::Off {
        os::at_exit(on_exit);
    }
    let hears = os::hear_of_loads();
    let _ = (!hears && FIRST_SETTINGS.max_vram != Default::default()).then(|| Library::open(os::NVML_LIBRARY));
    match (driver::chosen(), hears) {
        (DriverChoice::Library(_), _) | (DriverChoice::Cuda | DriverChoice::Hip, false) => {
            attach().map_or_else(os::tell_user, drop)
        }
        (_, true) => enlist_loaded(None),
        (DriverChoice::Any, false) => {
            // Programs often bring their own HIP, and the system's must not get in ahead of it.
            let _ = os::loaded::named(&[HIP_STEM]).is_empty().then(|| Library::open(os::CUDA_LIBRARY));
            enlist_loaded(None);
        }
    }
}

/// `address` lies in a library whose constructors are about to run. It may come before `attach_on_load`.
#[cfg(target_os = "linux")]
pub fn notice_library(address: usize) {
    // The programs that link this crate statically attach for themselves.
    let is_shared = || os::loaded::named_at(notice_library as *const () as usize, &[os::VRAMP_LIBRARY]).is_some();
    if let Some(path) = os::loaded::named_at(address, &stems()).filter(|_| is_shared())
        && let Err(error) = enlist(vec![path.clone()], None, Callers::Nobody)
    {
        copies().filter(|copy| copy.path == path).for_each(|copy| _ = copy.account_for());
        if os::loaded::named_at(address, os::OUTSIDERS).is_none() {
            tell_of_escape(&path, error);
        }
    }
}

/// Failures show in `attach`, or at exit. `opened` may have any name.
fn enlist_loaded(opened: Option<Library>) {
    let _ = enlist(os::loaded::named(&stems()), opened, Callers::AnyThread);
}

/// Patches those of the libraries that are new, all in one go, since threads can be paused only once.
fn enlist(paths: Vec<PathBuf>, opened: Option<Library>, callers: Callers) -> Result<()> {
    let (is_off, choice) = (LazyLock::force(&FIRST_SETTINGS).mode == Mode::Off, driver::chosen());
    let all_outsiders = os::loaded::named(outsider_stems());
    let (outsiders, paths): (Vec<_>, Vec<_>) = paths.into_iter().partition(|path| all_outsiders.contains(path));
    // Opening one that is not initialised yet has it noticed first.
    let libraries = paths.into_iter().filter_map(|path| Some((Library::already_loaded(&path)?, path)));
    let libraries: Vec<_> = libraries.chain(opened.map(|library| (library, "the driver".into()))).collect();
    let added: Vec<_> = libraries.iter().filter_map(|(library, path)| add(*library, path, &choice)).collect();

    // A preloaded driver, such as the simulator, is in every child too. So all but its `cuInit` waits until it is used.
    let can_wait = |copy: &DriverCopy| {
        let is_everywhere = !is_off && callers == Callers::Nobody && os::launch::is_preloaded(&copy.path);
        !copy.driver.is_hip() && (is_everywhere || choice == DriverChoice::Hip)
    };
    let mut groups: Vec<Vec<Hook>> =
        added.iter().map(|(_, copy)| if can_wait(copy) { Vec::new() } else { all_hooks(&copy.driver) }).collect();
    let inits = added.iter().map(|(index, copy)| Hook::new(&copy.driver.table.init, INIT_HOOKS[*index]));
    let inits = inits.zip(&added).filter(|(_, (_, copy))| !copy.driver.is_hip()).map(|(hook, _)| hook);
    let others = libraries.iter().flat_map(|(library, _)| nvml::hooks(*library));
    let others = others.chain(outsiders.iter().filter_map(Library::already_loaded).flat_map(gate::outsider_hooks));
    groups.push(inits.chain(others).collect());
    groups.iter_mut().filter(|_| is_off).for_each(Vec::clear);
    let sizes: Vec<_> = groups.iter().map(Vec::len).collect();
    let mut installed = patch::install(&Vec::from_iter(groups.into_iter().flatten()), callers).map(Vec::into_iter);
    for ((_, copy), size) in added.iter().zip(sizes) {
        let own = installed.as_mut().map(|all| all.take(size).collect()).map_err(|error| error.clone());
        if own.is_err() || !can_wait(copy) {
            copy.switches.get_or_init(|| own);
        }
    }
    // The last group is always on.
    installed?.for_each(|switch| switch.turn_on());
    outsiders.into_iter().for_each(crate::gate::note_watched);

    let is_running =
        |copy: &&DriverCopy| callers == Callers::AnyThread && copy.driver.was_started() && !copy.is_loader();
    // Of two that answer alike, the later is the one that does the work.
    let running = added.iter().map(|(_, copy)| *copy).rfind(is_running);
    let first = added.first().map(|(_, copy)| *copy).filter(|copy| instance::started().is_none() && !can_wait(copy));
    if running.is_some() {
        crate::gate::note_bypass(|| "vramp was loaded after the program had started CUDA".into());
    }
    HAS_SEEN_INIT.fetch_or(running.is_some_and(|copy| !copy.hides_functions()), Ordering::Relaxed);
    running.or(first).into_iter().for_each(|copy| _ = manage(copy, running.is_some()));
    Ok(())
}

unsafe extern "C" fn init<const INDEX: usize>(flags: u32) -> Code {
    let Some(copy) = COPIES[INDEX].get() else { return Code::UNKNOWN };
    let inits_before = INITS.load(Ordering::Relaxed);
    // SAFETY: the argument is the caller's.
    let code = unsafe { invoke!(copy.driver.table.init, flags) };
    let settle = || {
        if !HAS_SEEN_INIT.load(Ordering::Relaxed) && (!code.succeeded() || !copy.hides_functions()) {
            HAS_SEEN_INIT.store(true, Ordering::Relaxed);
        }
        if code.succeeded() && !manage(copy, true) {
            let has_passed_it_on = INITS.load(Ordering::Relaxed) > inits_before;
            if copy.account_for() && !has_passed_it_on && !copy.is_loader() {
                tell_of_escape(&copy.path, copy.obstacle());
            }
        }
    };
    let _ = catch_unwind(AssertUnwindSafe(settle));
    code
}
