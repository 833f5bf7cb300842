//! The copies of the driver that a process holds, and which of them vramp manages.
//!
//! There can be several: a program's own beside the system's, or a loader in front of the real one, as on WSL. The
//! first to be loaded is managed until one is initialised, and then that one is. Behind a loader, the real one's `cuInit`
//! is the first to return.
//!
//! Much of this runs under the dynamic loader's lock, so nothing that asks the loader may hold `MANAGED`.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::driver::{self, Backend, Driver};
use crate::error::{Error, Result};
use crate::hooks::instance;
use crate::hooks::patch::{self, Callers, Switch};
use crate::hooks::table::all_hooks;
use crate::os::{self, Library};
use crate::settings::{DRIVER, DriverChoice};

pub const MOST_COPIES: usize = 8;

pub struct DriverCopy {
    pub path: PathBuf,
    identity: Option<usize>,
    /// Its table holds the trampolines.
    pub driver: Driver,
    /// Of every hook but `cuInit`'s, which is always on.
    pub switches: OnceLock<Result<Vec<Switch>>>,
    /// Nothing is left to say of it.
    is_accounted_for: AtomicBool,
}

pub static COPIES: [OnceLock<DriverCopy>; MOST_COPIES] = [const { OnceLock::new() }; MOST_COPIES];
/// How often the managed copy has been initialised. Once it has, the choice is final.
pub static INITS: AtomicUsize = AtomicUsize::new(0);
pub static MANAGED: Mutex<Option<&'static DriverCopy>> = Mutex::new(None);
/// The copy whose path the user gave.
pub static NAMED: OnceLock<&'static DriverCopy> = OnceLock::new();
/// The program has called vramp, so the instance must stay.
pub static IS_CALLED: AtomicBool = AtomicBool::new(false);

pub fn copies() -> impl DoubleEndedIterator<Item = &'static DriverCopy> {
    COPIES.iter().filter_map(OnceLock::get)
}

/// Tells one copy of a driver from another, whatever name it was opened by.
fn identity(library: Library) -> Option<usize> {
    library.address_of("hipMalloc").or_else(|| library.address_of("cuInit"))
}

pub fn copy_of(library: Library) -> Option<&'static DriverCopy> {
    let identity = identity(library);
    copies().find(|copy| copy.identity == identity)
}

pub fn add(library: Library, path: &Path, choice: &DriverChoice) -> Option<(usize, &'static DriverCopy)> {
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
    pub fn patched(&self) -> Result<&[Switch]> {
        let switches = self.switches.get_or_init(|| patch::install(&all_hooks(&self.driver), Callers::AnyThread));
        switches.as_deref().map_err(Error::clone)
    }

    /// Whether the user's choice of driver is this one, or a loader in front of it.
    pub fn is_allowed(&self) -> bool {
        let leads_here = |named: &DriverCopy| named.driver.allocator_handed_out().is_some_and(|at| self.holds(at));
        self.driver.backend.is_allowed_by(&driver::chosen())
            && NAMED.get().is_none_or(|named| std::ptr::eq(*named, self) || leads_here(named))
    }

    /// Why it is not managed.
    pub fn obstacle(&self) -> String {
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
    pub fn is_loader(&self) -> bool {
        let handed_out = self.driver.allocator_handed_out();
        handed_out.is_some_and(|address| !self.holds(address) && copies().any(|other| other.holds(address)))
    }

    /// Whether it hands out those of a library that is not known for a driver.
    pub fn hides_functions(&self) -> bool {
        self.driver.allocator_handed_out().is_some_and(|address| !copies().any(|copy| copy.holds(address)))
    }

    /// Says whether that is news.
    pub fn account_for(&self) -> bool {
        !self.is_accounted_for.swap(true, Ordering::Relaxed)
    }
}

/// Turns the hooks over to a copy, unless another is in use. It says whether that copy is managed now.
pub fn manage(copy: &'static DriverCopy, is_started: bool) -> bool {
    let Some(Ok(switches)) = copy.is_allowed().then(|| copy.patched()) else { return false };
    let mut managed = MANAGED.lock();
    match managed.zip(instance::started()) {
        Some((current, _)) if std::ptr::eq(current, copy) => {}
        Some((current, process)) => {
            let is_alike = [current, copy].iter().all(|copy| copy.driver.backend == Backend::Cuda);
            if INITS.load(Ordering::Relaxed) > 0
                || process.devices.is_in_use()
                || (!is_alike && IS_CALLED.load(Ordering::Acquire))
            {
                return false;
            }
            current.patched().into_iter().flatten().rev().for_each(Switch::turn_off);
            if is_alike {
                process.driver().table.follow(&copy.driver.table)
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
