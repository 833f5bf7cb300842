//! Files, read and written by position.

use std::fs::File;
use std::io;
use std::ops::{Deref, Range};
use std::os::windows::ffi::OsStrExt;
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::AsRawHandle;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use windows_sys::Wdk::Foundation::{NtQueryObject, ObjectBasicInformation};
use windows_sys::Win32::Foundation::{
    ERROR_DISK_FULL, ERROR_HANDLE_EOF, ERROR_INVALID_HANDLE, ERROR_IO_PENDING, HANDLE,
};
use windows_sys::Win32::Storage::FileSystem::*;
use windows_sys::Win32::System::IO::{GetOverlappedResult, OVERLAPPED};
use windows_sys::Win32::System::Threading::CreateEventW;
use windows_sys::Win32::System::WindowsProgramming::PUBLIC_OBJECT_BASIC_INFORMATION;

use super::{checked, owned, path_from, size32};
use crate::os::types::{FileFacts, not_regular};

const LARGEST_TRANSFER: usize = 1 << 30;

/// A path as a C program gives it, which must be UTF-8.
pub fn path_of(bytes: &[u8]) -> Option<&Path> {
    str::from_utf8(bytes).ok().map(Path::new)
}

pub fn facts_of(file: &File) -> io::Result<FileFacts> {
    let (handle, mut found, mut times) =
        (file.as_raw_handle(), BY_HANDLE_FILE_INFORMATION::default(), FILE_BASIC_INFO::default());
    // SAFETY: the handle is open, and the outputs are live locals of the sizes given.
    unsafe {
        checked(GetFileInformationByHandle(handle, &mut found))?;
        checked(GetFileInformationByHandleEx(handle, FileBasicInfo, (&raw mut times).cast(), size32(&times)))?;
    }
    let joined = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
    Ok(FileFacts {
        identity: (found.dwVolumeSerialNumber.into(), joined(found.nFileIndexHigh, found.nFileIndexLow)),
        len: joined(found.nFileSizeHigh, found.nFileSizeLow),
        modified: (times.LastWriteTime, 0),
        status: (found.nNumberOfLinks.into(), times.ChangeTime, 0),
    })
}

fn is_on_disk(handle: HANDLE) -> bool {
    // SAFETY: the system checks the handle.
    unsafe { GetFileType(handle) == FILE_TYPE_DISK }
}

/// It refuses anything but a regular file.
pub fn facts_at(path: &Path) -> io::Result<FileFacts> {
    let file = File::options().access_mode(FILE_READ_ATTRIBUTES).custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(path)?;
    if is_on_disk(file.as_raw_handle()) && file.metadata()?.is_file() { facts_of(&file) } else { Err(not_regular()) }
}

/// Overlapped, or threads would take turns at it. It has no sequential hint, which makes Windows drop what is read.
pub fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(FILE_FLAG_OVERLAPPED).open(path)
}

/// Runs `start`, which is given how far the transfer has got and how much to move, until `len` bytes have moved.
fn transfer(
    file: &File,
    (offset, len): (u64, usize),
    mut start: impl FnMut(usize, u32, *mut OVERLAPPED) -> i32,
) -> io::Result<()> {
    // SAFETY: the call takes no pointers, and the handle is new.
    let event = unsafe { owned(CreateEventW(null(), 1, 0, null())) }?;
    let mut done = 0;
    while done < len {
        let at = offset.checked_add(done as u64).filter(|at| i64::try_from(*at).is_ok());
        let [low, high] = at.map(|at| [at & 0xFFFF_FFFF, at >> 32]).ok_or(io::ErrorKind::InvalidInput)?;
        let mut request = OVERLAPPED { hEvent: event.as_raw_handle(), ..OVERLAPPED::default() };
        request.Anonymous.Anonymous.Offset = low.try_into().unwrap_or(0);
        request.Anonymous.Anonymous.OffsetHigh = high.try_into().unwrap_or(0);
        let (wanted, mut moved) = ((len - done).min(LARGEST_TRANSFER).try_into().unwrap_or(0), 0);
        let is = |error: &io::Error, code: u32| error.raw_os_error() == Some(code.cast_signed());
        let started = checked(start(done, wanted, &mut request))
            .or_else(|error| if is(&error, ERROR_IO_PENDING) { Ok(()) } else { Err(error) });
        // SAFETY: it waits, so the request and the caller's bytes outlive the transfer.
        let wait = |()| checked(unsafe { GetOverlappedResult(file.as_raw_handle(), &request, &mut moved, 1) });
        match started.and_then(wait) {
            Ok(()) if moved > 0 => done += moved as usize,
            Err(error) if !is(&error, ERROR_HANDLE_EOF) => return Err(error),
            _ => return Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
    Ok(())
}

pub fn read_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    // SAFETY: the rest of the buffer has that many bytes, and `transfer` waits for the read.
    transfer(file, (offset, buffer.len()), |done, len, request| unsafe {
        ReadFile(file.as_raw_handle(), buffer[done..].as_mut_ptr(), len, null_mut(), request)
    })
}

pub fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    // SAFETY: as for `read_at`.
    transfer(file, (offset, bytes.len()), |done, len, request| unsafe {
        WriteFile(file.as_raw_handle(), bytes[done..].as_ptr(), len, null_mut(), request)
    })
}

/// Windows cannot be told to forget a range.
pub fn forget_cached(_: &File, _: Range<usize>) {}

fn handle_of(descriptor: i64) -> Option<HANDLE> {
    // The negative ones stand for the process and the thread.
    usize::try_from(descriptor).ok().map(std::ptr::without_provenance_mut)
}

fn invalid_handle() -> io::Error {
    io::Error::from_raw_os_error(ERROR_INVALID_HANDLE.cast_signed())
}

fn access_of(handle: HANDLE) -> io::Result<u32> {
    let mut facts = PUBLIC_OBJECT_BASIC_INFORMATION::default();
    // SAFETY: the system checks the handle, and the output is a live local of the size given.
    let status =
        unsafe { NtQueryObject(handle, ObjectBasicInformation, (&raw mut facts).cast(), size32(&facts), null_mut()) };
    if status < 0 { Err(invalid_handle()) } else { Ok(facts.GrantedAccess) }
}

/// The program's file, opened again with the same rights. Its own handle, or a duplicate, would move its position.
pub fn borrow(descriptor: i64) -> io::Result<impl Deref<Target = File> + Sync> {
    let handle = handle_of(descriptor).ok_or_else(invalid_handle)?;
    let (access, sharing) = (access_of(handle)?, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE);
    if !is_on_disk(handle) {
        return Err(not_regular());
    }
    // SAFETY: the system checks the handle, and the result is new.
    let own = unsafe { owned(ReOpenFile(handle, access, sharing, FILE_FLAG_OVERLAPPED)) }?;
    Ok(Box::new(File::from(own)))
}

/// Whether it is open for reading, and for writing.
pub fn rights(file: &File) -> io::Result<(bool, bool)> {
    let access = access_of(file.as_raw_handle())?;
    Ok((access & FILE_READ_DATA != 0, access & (FILE_WRITE_DATA | FILE_APPEND_DATA) != 0))
}

/// Whether every write goes to the end, whatever offset it is given.
pub fn appends(file: &File) -> io::Result<bool> {
    Ok(access_of(file.as_raw_handle())? & (FILE_WRITE_DATA | FILE_APPEND_DATA) == FILE_APPEND_DATA)
}

/// What offsets, lengths and addresses must be multiples of. `borrow` leaves out `FILE_FLAG_NO_BUFFERING`.
pub fn alignment(_: &File) -> io::Result<usize> {
    Ok(1)
}

/// Fails if the range would not fit. It reserves nothing, since that could cut off what another thread has just added.
pub fn make_room(file: &File, range: Range<u64>) -> io::Result<()> {
    let growth = range.end.saturating_sub(file.metadata()?.len().max(range.start));
    if growth > 0 && free_space(file).is_some_and(|free| growth > free) {
        return Err(io::Error::from_raw_os_error(ERROR_DISK_FULL.cast_signed()));
    }
    Ok(())
}

fn free_space(file: &File) -> Option<u64> {
    let path = path_behind(file.as_raw_handle())?;
    let folder: Vec<_> = path.parent()?.join("").as_os_str().encode_wide().chain([0]).collect();
    let mut free = 0;
    // SAFETY: the name is terminated, the output is a live local, and the other two may be null.
    checked(unsafe { GetDiskFreeSpaceExW(folder.as_ptr(), &mut free, null_mut(), null_mut()) }).ok().map(|()| free)
}

fn path_behind(handle: HANDLE) -> Option<PathBuf> {
    // SAFETY: the system checks the handle, and writes no more than the length given.
    path_from(|buffer, len| unsafe { GetFinalPathNameByHandleW(handle, buffer, len, 0) })
}

/// For messages.
pub fn name_of(descriptor: i64) -> PathBuf {
    let path = handle_of(descriptor).filter(|handle| is_on_disk(*handle)).and_then(path_behind);
    path.map_or_else(
        || format!("handle {descriptor}").into(),
        |path| path.to_string_lossy().trim_start_matches(r"\\?\").into(),
    )
}
