//! Files, read and written by position.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::windows::fs::OpenOptionsExt;
use std::os::windows::io::AsRawHandle;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use windows_sys::Wdk::Foundation::{NtQueryObject, ObjectBasicInformation};
use windows_sys::Win32::Foundation::{ERROR_HANDLE_EOF, ERROR_INVALID_HANDLE, ERROR_IO_PENDING, HANDLE};
use windows_sys::Win32::Storage::FileSystem::*;
use windows_sys::Win32::System::IO::{GetOverlappedResult, OVERLAPPED};
use windows_sys::Win32::System::Threading::CreateEventW;
use windows_sys::Win32::System::WindowsProgramming::PUBLIC_OBJECT_BASIC_INFORMATION;

use super::{checked, owned, path_from, size32};
use crate::os::{FileFacts, not_regular};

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
    usize::try_from(descriptor).ok().map(std::ptr::without_provenance_mut).filter(|handle| is_on_disk(*handle))
}

/// A file of vramp's own for the program's handle, with the same rights. A mere duplicate would move its position.
pub fn duplicate(descriptor: i64) -> io::Result<File> {
    let invalid = || io::Error::from_raw_os_error(ERROR_INVALID_HANDLE.cast_signed());
    let (handle, mut facts) = (handle_of(descriptor).ok_or_else(invalid)?, PUBLIC_OBJECT_BASIC_INFORMATION::default());
    // SAFETY: the system checks the handle, the output is a live local of the size given, and the result is new.
    unsafe {
        if NtQueryObject(handle, ObjectBasicInformation, (&raw mut facts).cast(), size32(&facts), null_mut()) < 0 {
            return Err(invalid());
        }
        let sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
        owned(ReOpenFile(handle, facts.GrantedAccess, sharing, FILE_FLAG_OVERLAPPED)).map(File::from)
    }
}

/// For messages.
pub fn name_of(descriptor: i64) -> PathBuf {
    // SAFETY: the system checks the handle, and writes no more than the length given.
    let ask = |handle| path_from(|buffer, len| unsafe { GetFinalPathNameByHandleW(handle, buffer, len, 0) });
    let path = handle_of(descriptor).and_then(ask);
    path.map_or_else(
        || format!("handle {descriptor}").into(),
        |path| path.to_string_lossy().trim_start_matches(r"\\?\").into(),
    )
}
