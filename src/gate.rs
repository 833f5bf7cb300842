//! The gate, through which all GPU work is queued while spill is on. Pages move only while it is closed.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

use parking_lot::lock_api::MutexGuard;

use crate::driver::Context;
use crate::os;
use crate::sync::{Mutex, RawMutex, ThreadToken};

/// The lowest bit of the gate's state. The rest of its lower half counts the passes in use, and its upper half all that
/// there have been.
const CLOSED: usize = 1;
const ONE_PASS: usize = 2;
const ONE_EVER: usize = 1 << 32;

/// These two outlive any instance, since a library may be loaded or used before the driver is.
static BYPASS: OnceLock<String> = OnceLock::new();
static WATCHED_OUTSIDERS: parking_lot::Mutex<Vec<PathBuf>> = parking_lot::Mutex::new(Vec::new());

/// Something can now reach the program's memory without passing the gate, so no page moves again.
/// A move that has begun goes on, so take a pass before that use.
pub fn note_bypass(how: impl FnOnce() -> String) {
    BYPASS.get_or_init(how);
}

/// One of `os::OUTSIDERS` has been patched, so its use will be noticed.
pub fn note_watched(outsider: PathBuf) {
    WATCHED_OUTSIDERS.lock().push(outsider);
}

/// Why pages may never move again, as far as is known.
pub fn bypass() -> Option<&'static str> {
    BYPASS.get().map(String::as_str)
}

/// The user is told only once.
pub fn tell_of_bypass(message: impl std::fmt::Display) {
    os::tell_user_once!("{message}");
}

/// Takes an outsider that is loaded but not watched for one that is in use.
pub fn look_for_bypass() -> Option<&'static str> {
    let loaded = os::loaded::named(os::OUTSIDERS);
    if let Some(unwatched) = loaded.iter().find(|path| !WATCHED_OUTSIDERS.lock().contains(path)) {
        note_bypass(|| format!("vramp cannot see what {} does with them", unwatched.display()));
    }
    bypass()
}

#[derive(Default)]
pub struct Gate {
    is_installed: bool,
    state: AtomicUsize,
    /// Held for as long as the gate is closed. Those who want to pass sleep on it.
    closure: Mutex<()>,
    closer: AtomicU64,
    /// Of every device, since a peer copy needs no access to the memory that it copies.
    contexts: Mutex<Vec<Context>>,
    reasons_to_read_launches: AtomicUsize,
    naps: AtomicUsize,
    is_torn: AtomicBool,
}

/// Leave to queue work. No page moves while there is one.
#[must_use]
pub struct Pass<'a>(Option<&'a Gate>);

/// Keeps the gate closed. Those who passed before may still be inside.
pub struct Closure<'a> {
    gate: &'a Gate,
    _turn: MutexGuard<'a, RawMutex, ()>,
}

impl Gate {
    pub fn new(is_installed: bool) -> Self {
        Self { is_installed, ..Self::default() }
    }

    #[inline(always)]
    pub fn is_installed(&self) -> bool {
        self.is_installed
    }

    /// Waits while the gate is closed. No device may be locked.
    #[inline(always)]
    pub fn pass(&self) -> Pass<'_> {
        if self.is_installed && self.state.fetch_add(ONE_PASS + ONE_EVER, Ordering::Acquire) & CLOSED != 0 {
            self.wait_to_pass();
        }
        Pass(self.is_installed.then_some(self))
    }

    #[cold]
    fn wait_to_pass(&self) {
        // The driver may call its own entry points for the thread that has closed the gate.
        while self.closer.load(Ordering::Relaxed) != ThreadToken::current().number() {
            self.state.fetch_sub(ONE_PASS, Ordering::Release);
            drop(self.closure.lock());
            if self.state.fetch_add(ONE_PASS, Ordering::Acquire) & CLOSED == 0 {
                return;
            }
        }
    }

    /// Waits until no other thread has it closed. No device may be locked.
    pub fn close(&self) -> Closure<'_> {
        let _turn = self.closure.lock();
        self.closer.store(ThreadToken::current().number(), Ordering::Relaxed);
        self.state.fetch_or(CLOSED, Ordering::AcqRel);
        Closure { gate: self, _turn }
    }

    /// It changes whenever work is queued.
    pub fn passes(&self) -> usize {
        self.state.load(Ordering::Relaxed) / ONE_EVER
    }

    pub fn is_in_use(&self) -> bool {
        self.state.load(Ordering::Acquire) % ONE_EVER >= ONE_PASS
    }

    pub fn note_context(&self, context: Context, is_live: bool) {
        let mut contexts = self.contexts.lock();
        contexts.retain(|known| *known != context);
        contexts.extend(is_live.then_some(context));
    }

    pub fn contexts(&self) -> Vec<Context> {
        self.contexts.lock().clone()
    }

    /// Whether any of the program's memory has spilled, or been given to another program. Until then, launches are not read.
    #[inline(always)]
    pub fn has_memory_away(&self) -> bool {
        self.reasons_to_read_launches.load(Ordering::Relaxed) > 0
    }

    /// Call when one of those begins on a device, and when it ends.
    pub fn note_memory_away(&self, has_begun: bool) {
        self.reasons_to_read_launches.fetch_add(if has_begun { 1 } else { usize::MAX }, Ordering::Relaxed);
    }

    /// Whether some device's pages are asleep. Work must not be queued until they have woken.
    #[inline(always)]
    pub fn has_nap(&self) -> bool {
        self.naps.load(Ordering::Acquire) > 0
    }

    /// A nap begins only while the gate is closed and clear.
    pub fn note_nap(&self, has_begun: bool) {
        self.naps.fetch_add(if has_begun { 1 } else { usize::MAX }, Ordering::Release);
    }

    /// Whether a move may have left some address without a page. Work must not be queued until that is mended.
    #[inline(always)]
    pub fn is_torn(&self) -> bool {
        self.is_torn.load(Ordering::Acquire)
    }

    pub fn set_torn(&self, is_torn: bool) {
        self.is_torn.store(is_torn, Ordering::Release);
    }
}

impl Drop for Pass<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.inspect(|gate| _ = gate.state.fetch_sub(ONE_PASS, Ordering::Release));
    }
}

impl Closure<'_> {
    /// Whether everyone who passed has queued their work and left.
    pub fn is_clear(&self) -> bool {
        !self.gate.is_in_use()
    }
}

impl Drop for Closure<'_> {
    fn drop(&mut self) {
        self.gate.closer.store(0, Ordering::Relaxed);
        self.gate.state.fetch_and(!CLOSED, Ordering::Release);
    }
}
