//! The system calls that the standard library lacks.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{Error, Result};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};

pub fn page_size() -> usize {
    // SAFETY: no preconditions.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap_or(4096)
}

pub fn after_fork_in_child(handler: extern "C" fn()) {
    // SAFETY: the library is never unloaded, so the handler stays valid.
    unsafe { libc::pthread_atfork(None, None, Some(handler)) };
}

fn own(descriptor: RawFd) -> Result<File> {
    if descriptor < 0 {
        return Err(Error::last_os_error());
    }
    // SAFETY: both callers pass a descriptor that they have just opened.
    Ok(unsafe { File::from_raw_fd(descriptor) })
}

pub fn memory_file() -> Result<File> {
    // SAFETY: the name is a C string.
    own(unsafe { libc::memfd_create(c"vramp-sim".as_ptr(), libc::MFD_CLOEXEC) })
}

pub fn duplicate(descriptor: RawFd) -> Result<File> {
    // SAFETY: the kernel checks the descriptor.
    own(unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0) })
}

pub fn punch_hole(file: &File, range: Range<usize>) {
    let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
    // SAFETY: only the file's contents change.
    unsafe { libc::fallocate(file.as_raw_fd(), mode, range.start as i64, range.len() as i64) };
}

/// The first offset from `offset` on that is not in a hole.
pub fn next_data(file: &File, offset: usize) -> Option<usize> {
    // SAFETY: only the file position changes, and nothing uses it.
    usize::try_from(unsafe { libc::lseek(file.as_raw_fd(), offset as i64, libc::SEEK_DATA) }).ok()
}
