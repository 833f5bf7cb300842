//! What follows a panic. It may have left any table half changed, so no call may use one again.
//!
//! Memory stays mapped, and calls that need no table go on, so the program can still copy its results out.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{Error, ErrorKind, Result};
use crate::os;

static IS_POISONED: AtomicBool = AtomicBool::new(false);

pub fn spread() {
    IS_POISONED.store(true, Ordering::Relaxed);
}

/// For a forked child, whose tables are new.
pub fn clear() {
    IS_POISONED.store(false, Ordering::Relaxed);
}

/// Unwinds to `contain` if there has been a panic. Call it on taking a table's lock.
#[inline(always)]
pub fn check() {
    #[cold]
    fn refuse() -> ! {
        resume_unwind(Box::new("an earlier call failed inside vramp, which now refuses to manage memory"))
    }
    if IS_POISONED.load(Ordering::Relaxed) {
        refuse();
    }
}

/// Runs the body of a call from outside, which no panic may leave.
#[inline(always)]
pub fn contain<T>(body: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).map_err(note_panic)
}

#[cold]
fn note_panic(panic: Box<dyn Any + Send>) -> Error {
    spread();
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    let error = ErrorKind::Internal.because(format!("internal error: {}", text.unwrap_or("a panic")));
    os::tell_user_once!("{error}\n  from now on, calls that allocate, free or ask about memory fail");
    error
}
