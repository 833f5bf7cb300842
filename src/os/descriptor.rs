//! Files that the program has open.

use std::fs::{self, File};
use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::path::PathBuf;

/// A file of vramp's own for the program's descriptor. They share a position, so use only positional calls.
pub fn duplicate(descriptor: i64) -> io::Result<File> {
    let raw = RawFd::try_from(descriptor).ok().filter(|raw| *raw >= 0);
    let raw = raw.ok_or_else(|| io::Error::from_raw_os_error(libc::EBADF))?;
    // SAFETY: the number is not -1, and its only use is to be duplicated, which fails if it is not open.
    unsafe { BorrowedFd::borrow_raw(raw) }.try_clone_to_owned().map(File::from)
}

/// For messages.
pub fn name(descriptor: i64) -> PathBuf {
    fs::read_link(format!("/proc/self/fd/{descriptor}")).unwrap_or_else(|_| format!("descriptor {descriptor}").into())
}
