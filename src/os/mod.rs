//! What vramp needs from the operating system. `linux` and `windows` offer the same names.
#![allow(unsafe_code)]

pub mod brief_lock;
pub mod host_memory;
#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
mod system;

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering};

pub use system::*;

/// What tells files apart, and the contents and names that one file has had.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileFacts {
    pub identity: (u64, u64),
    pub len: u64,
    pub modified: (i64, i64),
    /// Changes with the file's bytes, names and permissions. Unlike `modified`, no program can set it back.
    pub status: (u64, i64, i64),
}

/// What lies behind some of the program's addresses. Where they differ, the later kind here stands for them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backing {
    Anonymous,
    /// The system counts these pages as available even when they are locked.
    SharedFile,
    /// A private mapping of a file.
    CopyOnWrite,
    /// A private mapping of a file that may not be written.
    SealedCopyOnWrite,
}

/// Why a program did not start.
#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error(transparent)]
    Preloading(io::Error),
    #[error(transparent)]
    Starting(io::Error),
}

/// What the system lets this process use of a device, and what it uses. The second can be the larger.
#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    pub budget: usize,
    pub usage: usize,
}

fn not_regular() -> io::Error {
    io::Error::other("it is not a regular file")
}

/// The host's. Unlike `eprintln!`, a closed stream is neither a panic nor a signal.
pub struct StandardError;

impl Write for StandardError {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        output::without_signals(|| io::stderr().write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn tell_user(message: impl std::fmt::Display) {
    let _ = StandardError.write_all(format!("vramp: {message}\n").as_bytes());
}

/// Like `tell_user`, but only the first time that this line is reached. It takes what `format!` does.
macro_rules! tell_user_once {
    ($($message:tt)*) => {{
        static TOLD: std::sync::Once = std::sync::Once::new();
        TOLD.call_once(|| $crate::os::tell_user(format_args!($($message)*)));
    }};
}

pub(crate) use tell_user_once;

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
