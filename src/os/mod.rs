//! What vramp needs from the operating system. `linux` and `windows` offer the same names.
#![allow(unsafe_code)]

pub mod brief_lock;
pub mod host_memory;
mod messages;
mod reading;
#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
mod system;
mod types;

use std::sync::atomic::{AtomicUsize, Ordering};

pub(crate) use messages::tell_user_once;
pub use messages::{StandardError, tell_user};
pub use system::*;
pub use types::{Allowance, Backing, FileFacts, LaunchError};

/// Never frees the value, and keeps it in sight of the host's LeakSanitizer, which would fail a program for a leak.
pub fn keep<T>(value: T) -> &'static mut T {
    static KEPT: [AtomicUsize; 4096] = [const { AtomicUsize::new(0) }; _];
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let kept = Box::leak(Box::new(value));
    let slot = KEPT.get(COUNT.fetch_add(1, Ordering::Relaxed));
    // The compiler would drop a plain store that nothing reads.
    std::hint::black_box(slot).inspect(|slot| slot.store(std::ptr::from_mut(kept).addr(), Ordering::Relaxed));
    kept
}
