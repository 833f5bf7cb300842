//! Files, read and written by position.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, Range};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FallocateFlags, OFlags, StatxFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::os::types::{FileFacts, not_regular};

/// Enough for direct transfers with any disk, where the system does not say what this one needs.
const LARGEST_SECTOR: usize = 4096;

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

/// The program's descriptor, for the length of one call. Closing a duplicate would drop the program's locks on the file.
pub fn borrow(descriptor: i64) -> io::Result<impl Deref<Target = File> + Sync> {
    let raw = RawFd::try_from(descriptor).map_err(|_| Errno::BADF)?;
    // SAFETY: the call takes no pointers, and fails if the number is not open.
    if unsafe { libc::fcntl(raw, libc::F_GETFD) } < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: it is open, the program keeps it so during the call, and it is never closed here.
    let file = ManuallyDrop::new(unsafe { File::from_raw_fd(raw) });
    // Pipes and sockets have no offsets, and character devices may ignore them.
    let kind = file.metadata()?.file_type();
    if kind.is_file() || kind.is_block_device() { Ok(file) } else { Err(not_regular()) }
}

/// Whether it is open for reading, and for writing.
pub fn rights(file: &File) -> io::Result<(bool, bool)> {
    let mode = rustix::fs::fcntl_getfl(file)? & OFlags::ACCMODE;
    Ok((mode != OFlags::WRONLY, mode != OFlags::RDONLY))
}

/// Whether every write goes to the end, whatever offset it is given.
pub fn appends(file: &File) -> io::Result<bool> {
    Ok(rustix::fs::fcntl_getfl(file)?.contains(OFlags::APPEND))
}

/// What offsets, lengths and addresses must be multiples of: one, unless it was opened with `O_DIRECT`.
pub fn alignment(file: &File) -> io::Result<usize> {
    if !rustix::fs::fcntl_getfl(file)?.contains(OFlags::DIRECT) {
        return Ok(1);
    }
    let facts = rustix::fs::statx(file, c"", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok();
    let told = facts.filter(|facts| facts.stx_mask & StatxFlags::DIOALIGN.bits() != 0);
    Ok(told.map_or(LARGEST_SECTOR, |facts| facts.stx_dio_offset_align.max(facts.stx_dio_mem_align).max(1) as usize))
}

/// Fails if the range would not fit, and otherwise reserves it where the file system can. No byte or length changes.
pub fn make_room(file: &File, range: Range<u64>) -> io::Result<()> {
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Ok(());
    }
    if getrlimit(Resource::Fsize).current.is_some_and(|most| range.end > most) {
        return Err(Errno::FBIG.into());
    }
    // A reservation that fails keeps what it got, which would leave the disk full.
    let reserved = (metadata.blocks() * 512).saturating_sub(metadata.len());
    let wanted = range.end.saturating_sub(metadata.len().max(range.start)).saturating_sub(reserved);
    let disk = rustix::fs::fstatvfs(file).ok().filter(|disk| disk.f_blocks > 0);
    if disk.is_some_and(|disk| wanted > disk.f_bavail.saturating_mul(disk.f_frsize)) {
        return Err(Errno::NOSPC.into());
    }
    match rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, range.start, range.end - range.start) {
        Err(error @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) => Err(error.into()),
        _ => Ok(()),
    }
}

/// For messages.
pub fn name_of(descriptor: i64) -> PathBuf {
    fs::read_link(format!("/proc/self/fd/{descriptor}")).unwrap_or_else(|_| format!("descriptor {descriptor}").into())
}
