//! Error numbers and messages, and the guard that every export runs in.

use std::cell::RefCell;
use std::ffi::{CString, c_char};

use crate::error::{Error, ErrorKind, Result};
use crate::poison;
use crate::process::Process;

/// The outcome of a call. The numbers never change, and later versions may add more.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum vramp_error_t {
    VRAMP_OK = 0,
    /// A null pointer, an unreadable size, or a range or device that does not exist.
    VRAMP_ERROR_INVALID_ARGUMENT = 1,
    /// The handle is null, destroyed, or of another type.
    VRAMP_ERROR_INVALID_HANDLE = 2,
    /// Neither the CUDA driver nor the HIP runtime can be loaded.
    VRAMP_ERROR_NO_DRIVER = 3,
    /// The program has no context on the device. vramp never makes one.
    VRAMP_ERROR_NO_CONTEXT = 4,
    /// This driver or system cannot do what was asked, or another copy of vramp is loaded.
    VRAMP_ERROR_UNSUPPORTED = 5,
    VRAMP_ERROR_OUT_OF_MEMORY = 6,
    VRAMP_ERROR_OUT_OF_ADDRESSES = 7,
    /// A driver call failed. The message has its name and code.
    VRAMP_ERROR_DRIVER = 8,
    /// No fault of exactly this range is pinned, or the weight is not acquired.
    VRAMP_ERROR_NOT_PINNED = 9,
    /// The graph is not open where it must be, or is open where it must not be.
    VRAMP_ERROR_GRAPH_STATE = 10,
    /// A strict graph had a break. The scope is closed, and the graph can still be used.
    VRAMP_ERROR_GRAPH_BREAK = 11,
    /// A page-out callback failed. Its page is still resident and intact.
    VRAMP_ERROR_CALLBACK_FAILED = 12,
    /// The call is not allowed inside a page-out callback.
    VRAMP_ERROR_IN_CALLBACK = 13,
    /// A documented limit on size or nesting was passed.
    VRAMP_ERROR_LIMIT_EXCEEDED = 14,
    /// A callback on another thread does not return, or queued work cannot be waited for, as during a capture.
    VRAMP_ERROR_TIMEOUT = 15,
    /// A bug in vramp. Every later call that needs a device fails with it too.
    VRAMP_ERROR_INTERNAL = 16,
    /// A file is missing, short, changed, replaced, unreadable or unwritable. The message has its name and the offset.
    VRAMP_ERROR_FILE = 17,
    /// The host budget has no room.
    VRAMP_ERROR_OUT_OF_HOST_MEMORY = 18,
    /// The call needs device memory, and `vramp_sleep` has given it all back.
    VRAMP_ERROR_ASLEEP = 19,
}

impl From<ErrorKind> for vramp_error_t {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::InvalidArgument => Self::VRAMP_ERROR_INVALID_ARGUMENT,
            ErrorKind::InvalidHandle => Self::VRAMP_ERROR_INVALID_HANDLE,
            ErrorKind::NoDriver => Self::VRAMP_ERROR_NO_DRIVER,
            ErrorKind::NoContext => Self::VRAMP_ERROR_NO_CONTEXT,
            ErrorKind::Unsupported => Self::VRAMP_ERROR_UNSUPPORTED,
            ErrorKind::OutOfMemory => Self::VRAMP_ERROR_OUT_OF_MEMORY,
            ErrorKind::OutOfAddresses => Self::VRAMP_ERROR_OUT_OF_ADDRESSES,
            ErrorKind::Driver => Self::VRAMP_ERROR_DRIVER,
            ErrorKind::NotPinned => Self::VRAMP_ERROR_NOT_PINNED,
            ErrorKind::GraphState => Self::VRAMP_ERROR_GRAPH_STATE,
            ErrorKind::GraphBreak => Self::VRAMP_ERROR_GRAPH_BREAK,
            ErrorKind::CallbackFailed => Self::VRAMP_ERROR_CALLBACK_FAILED,
            ErrorKind::InCallback => Self::VRAMP_ERROR_IN_CALLBACK,
            ErrorKind::LimitExceeded => Self::VRAMP_ERROR_LIMIT_EXCEEDED,
            ErrorKind::Timeout => Self::VRAMP_ERROR_TIMEOUT,
            ErrorKind::Internal => Self::VRAMP_ERROR_INTERNAL,
            ErrorKind::File => Self::VRAMP_ERROR_FILE,
            ErrorKind::OutOfHostMemory => Self::VRAMP_ERROR_OUT_OF_HOST_MEMORY,
            ErrorKind::Asleep => Self::VRAMP_ERROR_ASLEEP,
        }
    }
}

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

/// The message of this thread's latest failure, or an empty string. It lasts until this thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Runs the body of an export, so that no panic leaves it and every failure leaves its message.
#[inline]
pub(super) fn guarded(body: impl FnOnce(&'static Process) -> Result<()>) -> vramp_error_t {
    without_driver(|| {
        let process = super::loading::instance()?;
        let outcome = body(process);
        process.listeners.report();
        outcome
    })
}

/// Like `guarded`, for an export that needs no GPU.
#[inline]
pub(super) fn without_driver(body: impl FnOnce() -> Result<()>) -> vramp_error_t {
    poison::contain(body).flatten().map_or_else(remember, |()| vramp_error_t::VRAMP_OK)
}

#[cold]
fn remember(error: Error) -> vramp_error_t {
    let _ = LAST_ERROR.try_with(|last| last.replace(CString::new(error.message).unwrap_or_default()));
    error.kind.into()
}
