//! Files, read and written by position.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::os::{FileFacts, not_regular};

/// A path as a C program gives it.
pub fn path_of(bytes: &[u8]) -> Option<&Path> {
    Some(Path::new(OsStr::from_bytes(bytes)))
}

fn facts_in(metadata: &Metadata) -> FileFacts {
    FileFacts {
        identity: (metadata.dev(), metadata.ino()),
        len: metadata.len(),
        modified: (metadata.mtime(), metadata.mtime_nsec()),
        status: (metadata.nlink(), metadata.ctime(), metadata.ctime_nsec()),
    }
}

pub fn facts_of(file: &File) -> io::Result<FileFacts> {
    file.metadata().map(|metadata| facts_in(&metadata))
}

/// It refuses anything but a regular file, since opening that could block.
pub fn facts_at(path: &Path) -> io::Result<FileFacts> {
    let metadata = fs::metadata(path)?;
    if metadata.is_file() { Ok(facts_in(&metadata)) } else { Err(not_regular()) }
}

pub fn open(path: &Path) -> io::Result<File> {
    File::open(path)
}

pub fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    file.read_exact_at(buffer, offset)
}

pub fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    file.write_all_at(bytes, offset)
}

/// Lets the page cache forget a range that will not be read again soon.
pub fn forget_cached(file: &File, range: Range<usize>) {
    if let (Ok(offset), Ok(len @ 1..)) = (range.start.try_into(), range.len().try_into()) {
        // SAFETY: the descriptor is open, and the advice changes no byte.
        unsafe { libc::posix_fadvise(file.as_raw_fd(), offset, len, libc::POSIX_FADV_DONTNEED) };
    }
}

/// A file of vramp's own for the program's descriptor. They share a position, so use only positional calls.
pub fn duplicate(descriptor: i64) -> io::Result<File> {
    let raw = RawFd::try_from(descriptor).ok().filter(|raw| *raw >= 0);
    let raw = raw.ok_or_else(|| io::Error::from_raw_os_error(libc::EBADF))?;
    // SAFETY: the number is not -1, and its only use is to be duplicated, which fails if it is not open.
    unsafe { BorrowedFd::borrow_raw(raw) }.try_clone_to_owned().map(File::from)
}

/// For messages.
pub fn name_of(descriptor: i64) -> PathBuf {
    fs::read_link(format!("/proc/self/fd/{descriptor}")).unwrap_or_else(|_| format!("descriptor {descriptor}").into())
}
