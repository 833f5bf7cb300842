//! Locks, pauses and thread-local state. In unit tests they are shuttle's, which explores the orders of threads.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::lock_api;
#[cfg(not(test))]
pub use {
    parking_lot::{Mutex, RawMutex, RwLock},
    std::thread::{sleep, yield_now},
    std::thread_local as per_thread,
};
#[cfg(test)]
pub use {
    shuttle::thread::yield_now,
    shuttle::thread_local as per_thread,
    shuttle_parking_lot::{Mutex, RawMutex, RwLock},
};

#[cfg(not(test))]
type RawBriefMutex = crate::os::brief_lock::BriefLock;
#[cfg(test)]
type RawBriefMutex = RawMutex;
pub type BriefMutex<T> = lock_api::Mutex<RawBriefMutex, T>;
pub type BriefGuard<'a, T> = lock_api::MutexGuard<'a, RawBriefMutex, T>;
pub type ReentrantMutex<T> = lock_api::ReentrantMutex<RawMutex, parking_lot::RawThreadId, T>;

/// Shuttle's own sleep does not make a favoured thread give way.
#[cfg(test)]
pub fn sleep(_: Duration) {
    yield_now();
}

/// Marks a point, with no lock call beside it, at which other threads must be free to run.
pub fn allow_any_delay() {
    #[cfg(test)]
    yield_now();
}

/// Shuttle may hold a thread back for any length of time, so there a short limit never passes. A long one, which is
/// there to break a deadlock, passes soon.
pub fn has_passed(start: Instant, limit: Duration) -> bool {
    #[cfg(not(test))]
    return start.elapsed() > limit;
    #[cfg(test)]
    return limit > Duration::from_secs(1) && limit < Duration::MAX && start.elapsed() > Duration::from_millis(5);
}

pub fn wait_for_readers(lock: &RwLock<()>, patience: Duration) {
    #[cfg(not(test))]
    drop(lock.try_write_for(patience));
    #[cfg(test)]
    drop((lock.write(), patience));
}

/// Names a thread for the life of the process. Unlike `std::thread::current`, it works during thread teardown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ThreadToken(u64);

impl ThreadToken {
    pub fn number(self) -> u64 {
        self.0
    }

    #[inline]
    pub fn current() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        per_thread!(static TOKEN: Cell<u64> = const { Cell::new(0) });
        TOKEN.with(|token| {
            if token.get() == 0 {
                token.set(NEXT.fetch_add(1, Ordering::Relaxed));
            }
            Self(token.get())
        })
    }
}
