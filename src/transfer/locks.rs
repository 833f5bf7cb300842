//! Registrations: how much may be page-locked, what dies with a context, and when unlocking is safe.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Once, Weak};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::driver::{Context, Driver, HostRange, twice};
use crate::host_budget::{HostBudget, HostCharge, HostUse};
use crate::os::Backing;
use crate::size::Bytes;
use crate::sync::{self, Mutex, RwLock};

const LONGEST_WAIT_TO_CLOSE: Duration = Duration::from_secs(5);

/// One life of a context. A primary context comes back under the same handle.
struct Life {
    context: Context,
    is_over: AtomicBool,
}

impl Life {
    fn goes_on(&self) -> bool {
        !self.is_over.load(Ordering::Acquire)
    }
}

/// Why memory is to be locked.
#[derive(Clone, Copy)]
pub struct Demand {
    pub context: Context,
    pub repeated: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    File,
    /// The program's memory, which several sources may cover.
    Program(Backing),
    /// vramp's own buffer.
    Own,
    /// vramp's own buffer, which is on the host's books already.
    Booked,
}

/// What must be undone to unlock a range.
struct Lease {
    range: HostRange,
    owner: Arc<Life>,
    /// The other contexts that have copied from it.
    guests: Vec<Arc<Life>>,
    charge: Option<HostCharge>,
}

/// A page-locked range. Dropping it waits for the device, or is put off until no capture is open.
pub struct Registration {
    locks: Arc<Locks>,
    range: HostRange,
    owner: Arc<Life>,
    guests: Mutex<Vec<Arc<Life>>>,
    charge: Option<HostCharge>,
}

impl Registration {
    pub fn is_live(&self) -> bool {
        self.owner.goes_on()
    }

    pub fn note_use(&self, context: Context) {
        if context != self.owner.context {
            let mut guests = self.guests.lock();
            if !guests.iter().any(|guest| guest.context == context && guest.goes_on()) {
                guests.push(self.locks.life_of(context));
            }
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let guests = std::mem::take(self.guests.get_mut());
        self.locks.retire(Lease {
            range: self.range.clone(),
            owner: self.owner.clone(),
            guests,
            charge: self.charge.take(),
        });
    }
}

/// A registration of the program's memory. It stays listed until the driver has really let go.
struct Listing {
    end: usize,
    owner: Arc<Life>,
    registration: Weak<Registration>,
}

/// Counts as a borrower for as long as it lives.
struct Borrowing<'a>(&'a AtomicUsize);

impl<'a> Borrowing<'a> {
    fn begin(borrowers: &'a AtomicUsize) -> Self {
        borrowers.fetch_add(1, Ordering::SeqCst);
        Self(borrowers)
    }
}

impl Drop for Borrowing<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}

pub struct Locks {
    pub driver: &'static Driver,
    pub host: HostBudget,
    pub limit: LazyLock<usize>,
    locked_bytes: AtomicUsize,
    /// Counts the times that memory was unlocked, after which a refused range is worth another try.
    releases: AtomicUsize,
    lives: Mutex<FxHashMap<Context, Arc<Life>>>,
    listings: Mutex<BTreeMap<usize, Listing>>,
    deferred: Mutex<Vec<Lease>>,
    is_capturing: AtomicBool,
    /// Held for reading across each unlock, so that a capture can wait for those under way.
    capture_gate: RwLock<()>,
    /// The calls under way that may destroy a context, and the work that uses one meanwhile with no caller to vouch.
    closings: AtomicUsize,
    borrowers: AtomicUsize,
    told_of_limit: Once,
    told_of_refusal: Once,
}

impl Locks {
    pub fn new(driver: &'static Driver, host: HostBudget, limit: fn() -> usize) -> Self {
        Self {
            driver,
            host,
            limit: LazyLock::new(limit),
            locked_bytes: AtomicUsize::new(0),
            releases: AtomicUsize::new(0),
            lives: Mutex::default(),
            listings: Mutex::default(),
            deferred: Mutex::default(),
            is_capturing: AtomicBool::new(false),
            capture_gate: RwLock::default(),
            closings: AtomicUsize::new(0),
            borrowers: AtomicUsize::new(0),
            told_of_limit: Once::new(),
            told_of_refusal: Once::new(),
        }
    }

    pub fn releases(&self) -> usize {
        self.releases.load(Ordering::Acquire)
    }

    fn life_of(&self, context: Context) -> Arc<Life> {
        let begin = || Arc::new(Life { context, is_over: AtomicBool::new(false) });
        self.lives.lock().entry(context).or_insert_with(begin).clone()
    }

    /// `None` if the limit, the system or the driver refuses.
    pub fn register(self: &Arc<Self>, range: &HostRange, kind: Kind, demand: Demand) -> Option<Arc<Registration>> {
        let Range { start, end } = range.addresses();
        let charge = Some(self.charge(end - start, kind, demand.repeated)?);
        let owner = self.life_of(demand.context);
        if let Err(error) = self.ask_driver(range, kind, demand.context) {
            self.locked_bytes.fetch_sub(end - start, Ordering::Relaxed);
            self.told_of_refusal.call_once(|| {
                tracing::warn!(size = %Bytes(end - start), %error, "page-locking was refused; transfers will be slower");
            });
            return None;
        }
        let registration =
            Registration { locks: self.clone(), range: range.clone(), owner, guests: Mutex::default(), charge };
        let registration = Arc::new(registration);
        if matches!(kind, Kind::Program(_)) {
            let listing =
                Listing { end, owner: registration.owner.clone(), registration: Arc::downgrade(&registration) };
            self.listings.lock().insert(start, listing);
        }
        Some(registration)
    }

    /// Whether the limits would let this much more be locked now.
    pub fn has_room(&self, size: usize, demand: Demand) -> bool {
        let charge = self.charge(size, Kind::Own, demand.repeated);
        charge.inspect(|_| _ = self.locked_bytes.fetch_sub(size, Ordering::Relaxed)).is_some()
    }

    fn charge(&self, size: usize, kind: Kind, repeated: bool) -> Option<HostCharge> {
        if kind == Kind::File && self.host.is_unified() {
            return None;
        }
        // What is sent once must not crowd out what is sent in every pass.
        let limit = self.host.limit().min(*self.limit) / if repeated { 1 } else { 2 };
        let add = |locked: usize| locked.checked_add(size).filter(|total| *total <= limit);
        let charge = self.locked_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).ok().and_then(|_| {
            let charge = match kind {
                Kind::File | Kind::Program(Backing::SharedFile) => self.host.charge(size, HostUse::PageCache),
                Kind::Program(_) | Kind::Own => self.host.charge(size, HostUse::Private),
                Kind::Booked => self.host.charge(0, HostUse::Private),
            };
            charge.inspect_err(|_| _ = self.locked_bytes.fetch_sub(size, Ordering::Relaxed)).ok()
        });
        if charge.is_none() && limit > 0 {
            self.told_of_limit.call_once(|| {
                tracing::warn!(limit = %Bytes(limit), "page-locking has reached its limit; transfers will be slower");
            });
        }
        charge
    }

    fn ask_driver(&self, range: &HostRange, kind: Kind, context: Context) -> Result<(), Box<dyn std::error::Error>> {
        let driver = self.driver;
        let register = || match kind {
            Kind::File => driver.register(range, true),
            // The memory may be read-only, and not every device can lock it as such.
            Kind::Program(Backing::Anonymous | Backing::SharedFile) => {
                driver.register(range, true).or_else(|_| driver.register(range, false))
            }
            // Locking a private mapping of a file read-only never returns. This copies each page for the process.
            Kind::Program(_) | Kind::Own | Kind::Booked => driver.register(range, false),
        };
        if kind == Kind::File {
            range.populate()?;
        }
        let mut is_registered = false;
        let outcome = driver.within(context, || driver.relaxed(|| register().map(|()| is_registered = true)));
        // A failure to restore the thread's state must not leave a registration with no owner.
        if is_registered { Ok(()) } else { Ok(outcome?) }
    }

    /// The first registration that vramp made of any of these addresses of the program's.
    /// One that is waiting to be undone has no `Registration`, and its pages may no longer be the program's.
    pub fn first_listed(&self, addresses: &Range<usize>) -> Option<(Range<usize>, Weak<Registration>)> {
        let listings = self.listings.lock();
        let before = listings.range(..addresses.start).next_back().filter(|(_, listing)| listing.end > addresses.start);
        let (start, listing) = before.or_else(|| listings.range(addresses.clone()).next())?;
        Some((*start..listing.end, listing.registration.clone()))
    }

    /// The program may unlock its memory at any time, so the answer is never kept.
    pub fn is_locked_by_program(&self, addresses: &Range<usize>) -> bool {
        self.driver.is_page_locked(addresses) && self.first_listed(addresses).is_none()
    }

    pub fn is_capturing(&self) -> bool {
        self.is_capturing.load(Ordering::SeqCst)
    }

    pub fn set_capturing(&self, is_capturing: bool) {
        self.is_capturing.store(is_capturing, Ordering::SeqCst);
    }

    pub fn wait_for_unlocks(&self, patience: Duration) {
        sync::wait_for_readers(&self.capture_gate, patience);
    }

    pub fn unlock_deferred(&self) {
        let leases = std::mem::take(&mut *self.deferred.lock());
        leases.into_iter().for_each(|lease| self.retire(lease));
    }

    /// For work that waits for the whole device, which would destroy a capture.
    pub fn unless_capturing(&self, work: impl FnOnce()) {
        let _gate = self.capture_gate.read();
        if !self.is_capturing.load(Ordering::SeqCst) {
            work();
        }
    }

    fn retire(&self, lease: Lease) {
        let (_gate, _borrowing) = (self.capture_gate.read(), Borrowing::begin(&self.borrowers));
        // Held across the test, so that the end of the capture or the closing cannot miss this lease.
        let mut deferred = self.deferred.lock();
        if self.is_capturing() || self.closings.load(Ordering::SeqCst) > 0 {
            deferred.push(lease);
        } else {
            drop(deferred);
            self.unlock(lease);
        }
    }

    /// Makes a job for another thread, which does nothing if the context is gone or may be going by then.
    pub fn while_alive<F: FnOnce()>(self: &Arc<Self>, context: Context, work: F) -> impl FnOnce() + use<F> {
        let (locks, life) = (self.clone(), self.life_of(context));
        move || {
            let _borrowing = Borrowing::begin(&locks.borrowers);
            if locks.closings.load(Ordering::SeqCst) == 0 && life.goes_on() {
                work();
            }
        }
    }

    /// The wait is bounded, since an unlock waits for the device, which may be waiting for the caller.
    pub fn begin_closing(&self) {
        self.closings.fetch_add(1, Ordering::SeqCst);
        let start = Instant::now();
        while self.borrowers.load(Ordering::SeqCst) > 0 && start.elapsed() < LONGEST_WAIT_TO_CLOSE {
            sync::sleep(Duration::from_micros(200));
        }
    }

    pub fn end_closing(&self) {
        self.closings.fetch_sub(1, Ordering::SeqCst);
        self.unlock_deferred();
    }

    fn unlock(&self, Lease { range, owner, guests, charge }: Lease) {
        let driver = self.driver;
        for guest in guests.iter().filter(|guest| guest.goes_on()) {
            let _ = driver.within(guest.context, || driver.relaxed(|| driver.synchronize()));
        }
        let Range { start, end } = range.addresses();
        if owner.goes_on() {
            let unregister = || driver.within(owner.context, || driver.relaxed(|| driver.unregister(&range)));
            if let Err(error) = twice(unregister) {
                tracing::warn!(size = %Bytes(end - start), %error, "host memory stays page-locked");
                // New memory at these addresses would be mistaken for the old pages.
                return std::mem::forget((range, charge));
            }
            self.listings.lock().remove(&start);
        }
        drop(charge);
        self.locked_bytes.fetch_sub(end - start, Ordering::Relaxed);
        self.releases.fetch_add(1, Ordering::Release);
    }

    pub fn forget_context(&self, context: Context) {
        let Some(life) = self.lives.lock().remove(&context) else { return };
        life.is_over.store(true, Ordering::Release);
        self.listings.lock().retain(|_, listing| listing.owner.goes_on());
        self.releases.fetch_add(1, Ordering::Release);
    }
}
