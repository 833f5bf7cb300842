//! Patches each of the GPU's libraries as it is loaded, and chooses the driver that vramp manages.
//!
//! A process can hold several copies of the driver: its own beside the system's, or a loader in front of the real one,
//! as on WSL. The first to be loaded is managed until one is initialised, and then that one is. Behind a loader, the
//! real one's `cuInit` is the first to return.
//!
//! Much of this runs under the dynamic loader's lock, so nothing that asks the loader may hold `MANAGED`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{LazyLock, OnceLock};

use parking_lot::Mutex;

use super::instance::{self, FIRST_SETTINGS};
use super::patch::{self, Callers, Hook, Switch};
use super::{all_hooks, nvml};
use crate::driver::table::invoke;
use crate::driver::{self, Backend, Code, Driver};
use crate::error::{Error, ErrorKind, Result};
use crate::os::{self, CUDA_STEM, HIP_STEM, Library, NVML_STEM};
use crate::runtime::Runtime;
use crate::settings::{DRIVER, DriverChoice, Mode};

const STEMS: [&str; 3] = [CUDA_STEM, HIP_STEM, NVML_STEM];
const INIT_HOOKS: [unsafe extern "C" fn(u32) -> Code; 8] =
    [init::<0>, init::<1>, init::<2>, init::<3>, init::<4>, init::<5>, init::<6>, init::<7>];

struct DriverCopy {
    path: PathBuf,
    identity: Option<usize>,
    /// Its table holds the trampolines.
    driver: Driver,
    /// Of every hook but `cuInit`'s, which is always on.
    switches: OnceLock<Result<Vec<Switch>>>,
    /// Nothing is left to say of it.
    is_accounted_for: AtomicBool,
}

static COPIES: [OnceLock<DriverCopy>; INIT_HOOKS.len()] = [const { OnceLock::new() }; INIT_HOOKS.len()];
/// How often the managed copy has been initialised. Once it has, the choice is final.
static INITS: AtomicUsize = AtomicUsize::new(0);
static MANAGED: Mutex<Option<&'static DriverCopy>> = Mutex::new(None);
/// A `cuInit` has been seen, of a copy whose functions are all within reach.
static HAS_SEEN_INIT: AtomicBool = AtomicBool::new(false);
/// The copy whose path the user gave.
static NAMED: OnceLock<&'static DriverCopy> = OnceLock::new();
/// The program has called vramp, so the instance must stay.
static IS_CALLED: AtomicBool = AtomicBool::new(false);

/// Gives the process's instance, loading a driver if the program has not. It neither initialises CUDA nor prints.
#[inline]
pub fn attach() -> Result<&'static Runtime> {
    if !IS_CALLED.load(Ordering::Acquire) {
        attach_now()?;
    }
    Ok(instance::runtime())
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
    if let Some(path) = os::loaded::named_at(address, &STEMS).filter(|_| is_shared())
        && let Err(error) = enlist(vec![path.clone()], None, Callers::Nobody)
    {
        copies().filter(|copy| copy.path == path).for_each(|copy| _ = copy.account_for());
        tell_of_escape(&path, error);
    }
}

fn copies() -> impl DoubleEndedIterator<Item = &'static DriverCopy> {
    COPIES.iter().filter_map(OnceLock::get)
}

/// Tells one copy of a driver from another, whatever name it was opened by.
fn identity(library: Library) -> Option<usize> {
    library.address_of("hipMalloc").or_else(|| library.address_of("cuInit"))
}

fn copy_of(library: Library) -> Option<&'static DriverCopy> {
    let identity = identity(library);
    copies().find(|copy| copy.identity == identity)
}

/// Failures show in `attach`, or at exit. `opened` may have any name.
fn enlist_loaded(opened: Option<Library>) {
    let _ = enlist(os::loaded::named(&STEMS), opened, Callers::AnyThread);
}

/// Patches those of the libraries that are new, all in one go, since threads can be paused only once.
fn enlist(paths: Vec<PathBuf>, opened: Option<Library>, callers: Callers) -> Result<()> {
    let (is_off, choice) = (LazyLock::force(&FIRST_SETTINGS).mode == Mode::Off, driver::chosen());
    // Opening one that is not initialised yet has it noticed first.
    let libraries = paths.into_iter().filter_map(|path| Some((Library::already_loaded(&path)?, path)));
    let libraries: Vec<_> = libraries.chain(opened.map(|library| (library, "the driver".into()))).collect();
    let added: Vec<_> = libraries.iter().filter_map(|(library, path)| add(*library, path, &choice)).collect();

    // A preloaded driver, such as the simulator, is in every child too. So all but its `cuInit` waits until it is used.
    let can_wait = |copy: &DriverCopy| {
        let is_everywhere = !is_off && callers == Callers::Nobody && os::loaded::is_preloaded(&copy.path);
        !copy.driver.is_hip() && (is_everywhere || choice == DriverChoice::Hip)
    };
    let mut groups: Vec<Vec<Hook>> =
        added.iter().map(|(_, copy)| if can_wait(copy) { Vec::new() } else { all_hooks(&copy.driver) }).collect();
    let inits = added.iter().map(|(index, copy)| Hook::new(&copy.driver.table.init, INIT_HOOKS[*index]));
    let inits = inits.zip(&added).filter(|(_, (_, copy))| !copy.driver.is_hip()).map(|(hook, _)| hook);
    groups.push(inits.chain(libraries.iter().flat_map(|(library, _)| nvml::hooks(*library))).collect());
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

    let is_running =
        |copy: &&DriverCopy| callers == Callers::AnyThread && copy.driver.was_started() && !copy.is_loader();
    // Of two that answer alike, the later is the one that does the work.
    let running = added.iter().map(|(_, copy)| *copy).rfind(is_running);
    let first = added.first().map(|(_, copy)| *copy).filter(|copy| instance::started().is_none() && !can_wait(copy));
    HAS_SEEN_INIT.fetch_or(running.is_some_and(|copy| !copy.hides_functions()), Ordering::Relaxed);
    running.or(first).into_iter().for_each(|copy| _ = manage(copy, running.is_some()));
    Ok(())
}

fn add(library: Library, path: &Path, choice: &DriverChoice) -> Option<(usize, &'static DriverCopy)> {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let driver = copy_of(library).is_none().then(|| Driver::of(library))?.ok()?;
    // CUDA's `cuInit` is watched even if HIP was chosen, so that the user can be told.
    let is_wanted = !(driver.is_hip() && *choice == DriverChoice::Cuda) && copy_of(driver.library).is_none();
    let index = is_wanted.then(|| COUNT.fetch_add(1, Ordering::Relaxed))?;
    let (path, identity) = (path.into(), identity(driver.library));
    let copy = DriverCopy { path, identity, driver, switches: OnceLock::new(), is_accounted_for: false.into() };
    Some((index, COPIES.get(index)?.get_or_init(|| copy)))
}

impl DriverCopy {
    /// It patches a copy that has waited.
    fn patched(&self) -> Result<&[Switch]> {
        let switches = self.switches.get_or_init(|| patch::install(&all_hooks(&self.driver), Callers::AnyThread));
        switches.as_deref().map_err(Error::clone)
    }

    /// Whether the user's choice of driver is this one, or a loader in front of it.
    fn is_allowed(&self) -> bool {
        let leads_here = |named: &DriverCopy| named.driver.allocator_handed_out().is_some_and(|at| self.holds(at));
        self.driver.backend.is_allowed_by(&driver::chosen())
            && NAMED.get().is_none_or(|named| std::ptr::eq(*named, self) || leads_here(named))
    }

    /// Why it is not managed.
    fn obstacle(&self) -> String {
        match self.switches.get() {
            _ if !self.is_allowed() => format!("{} names another driver", DRIVER.label()),
            Some(Err(error)) => error.to_string(),
            _ => format!("another driver came first, and a process has one; name this one with {}", DRIVER.label()),
        }
    }

    fn holds(&self, address: usize) -> bool {
        self.identity.is_some_and(|own| os::same_binary(address, own))
    }

    /// Whether it hands out the functions of another copy.
    fn is_loader(&self) -> bool {
        let handed_out = self.driver.allocator_handed_out();
        handed_out.is_some_and(|address| !self.holds(address) && copies().any(|other| other.holds(address)))
    }

    /// Whether it hands out those of a library that is not known for a driver.
    fn hides_functions(&self) -> bool {
        self.driver.allocator_handed_out().is_some_and(|address| !copies().any(|copy| copy.holds(address)))
    }

    /// Says whether that is news.
    fn account_for(&self) -> bool {
        !self.is_accounted_for.swap(true, Ordering::Relaxed)
    }
}

/// Turns the hooks over to a copy, unless another is in use. It says whether that copy is managed now.
fn manage(copy: &'static DriverCopy, is_started: bool) -> bool {
    let Some(Ok(switches)) = copy.is_allowed().then(|| copy.patched()) else { return false };
    let mut managed = MANAGED.lock();
    match managed.zip(instance::started()) {
        Some((current, _)) if std::ptr::eq(current, copy) => {}
        Some((current, runtime)) => {
            let is_alike = [current, copy].iter().all(|copy| copy.driver.backend == Backend::Cuda);
            if INITS.load(Ordering::Relaxed) > 0
                || runtime.is_in_use()
                || (!is_alike && IS_CALLED.load(Ordering::Acquire))
            {
                return false;
            }
            current.patched().into_iter().flatten().rev().for_each(Switch::turn_off);
            if is_alike {
                runtime.driver().table.follow(&copy.driver.table)
            } else {
                instance::start(copy.driver.duplicate())
            }
        }
        None => instance::start(copy.driver.duplicate()),
    }
    switches.iter().for_each(Switch::turn_on);
    *managed = Some(copy);
    if is_started {
        INITS.fetch_add(1, Ordering::Relaxed);
    }
    true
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

fn tell_of_escape(path: &Path, why: impl std::fmt::Display) {
    os::tell_user(format_args!("not in effect for {}, whose memory has no cap: {why}", path.display()));
}

/// Finds the drivers that the program has used without any hook seeing it.
fn tell_of_escapes() {
    let (managed, choice) = (MANAGED.try_lock().and_then(|managed| *managed), driver::chosen());
    let is_blind = !HAS_SEEN_INIT.load(Ordering::Relaxed) && !instance::started().is_some_and(Runtime::is_in_use);
    let may_be_used = |driver: &Driver| driver.backend == Backend::Hip || (is_blind && driver.was_started());
    for copy in copies().filter(|copy| copy.account_for() && may_be_used(&copy.driver)) {
        if !managed.is_some_and(|managed| std::ptr::eq(copy, managed)) {
            tell_of_escape(&copy.path, copy.obstacle());
        } else if !copy.driver.is_hip() {
            tell_of_escape(&copy.path, "it hands out functions that vramp cannot find");
        }
    }
    for path in os::loaded::out_of_reach(&[CUDA_STEM, HIP_STEM]) {
        tell_of_escape(&path, "it was loaded by dlmopen");
    }
    for path in os::loaded::named(&[CUDA_STEM, HIP_STEM]) {
        let unseen = copies().all(|copy| copy.path != path).then(|| Library::already_loaded(&path)).flatten();
        match unseen.filter(|library| copy_of(*library).is_none()).map(Driver::of) {
            Some(Err(why)) if choice == DriverChoice::Any => tell_of_escape(&path, why),
            Some(Ok(driver)) if driver.backend.is_allowed_by(&choice) && may_be_used(&driver) => {
                tell_of_escape(&path, format_args!("it was loaded unseen; name it with {}", DRIVER.label()));
            }
            _ => {}
        }
    }
}
