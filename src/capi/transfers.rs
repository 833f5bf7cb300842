//! Plain transfers between the device and host memory or files.

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;

use super::convert::{self, from_handle, required, to_handle, vramp_address_t, vramp_stream_t, write_if_wanted};
use super::errors::{guarded, vramp_error_t};
use crate::api::FileHandle;
use crate::driver::HostBytes;
use crate::error::{ErrorKind, Result};
use crate::transfer::FilePlace;

/// A file that is open for uploads to any device. Threads may share it.
pub struct vramp_file_t;

/// A file that the program has open: a descriptor, or a `HANDLE` on Windows. Calls that take one leave its position
/// alone, and keep nothing of it. It must stay open during the call. Pipes, sockets and terminals are refused.
///
/// One that is open for appending is written only at its end. With `O_DIRECT`, the offset and the size must be
/// multiples of the disk's sector. A write that breaks these rules, or does not fit, fails before the file changes.
pub type vramp_descriptor_t = i64;

/// On Linux a path need not be UTF-8.
unsafe fn file_path<'a>(path: *const c_char) -> Result<&'a Path> {
    // SAFETY: the caller's pointer is to a terminated string.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) });
    let path = path.ok_or_else(|| ErrorKind::InvalidArgument.because("`path` is null"))?;
    crate::os::file::path_of(path.to_bytes()).ok_or_else(|| ErrorKind::InvalidArgument.because("`path` is not UTF-8"))
}

fn device_address(address: vramp_address_t) -> usize {
    usize::try_from(address).unwrap_or(usize::MAX)
}

fn check_host_range(start: *const c_void, size: usize, name: &str) -> Result<()> {
    let fits = start.addr().checked_add(size).is_some_and(|end| isize::try_from(end).is_ok());
    if size > 0 && (start.is_null() || !fits) {
        return Err(ErrorKind::InvalidArgument.because(format!("`{name}`, {size} bytes at {start:p}, is not memory")));
    }
    Ok(())
}

pub(super) unsafe fn destination<'a>(to: *mut c_void, size: usize) -> Result<&'a mut [u8]> {
    check_host_range(to, size, "to")?;
    // SAFETY: the caller's bytes are valid for writing, and are only written.
    Ok(if size == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(to.cast(), size) } })
}

/// Queues a copy from host memory on a stream that is not being captured.
///
/// Pageable memory has been read when it returns, which may wait for the stream's earlier work. Memory that the
/// program has page-locked is read when the stream reaches the copy, and must not change until then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_upload(
    to: vramp_address_t,
    from: *const c_void,
    size: usize,
    stream: vramp_stream_t,
) -> vramp_error_t {
    guarded(|process| {
        check_host_range(from, size, "from")?;
        // SAFETY: the caller's bytes are valid during the call, and nothing made from them outlives it.
        let bytes = unsafe { HostBytes::new(from.cast(), size) };
        process.copies.upload(device_address(to), bytes, convert::stream(stream))
    })
}

/// Copies to host memory after the stream's earlier work, and returns when the bytes have arrived.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_download(
    to: *mut c_void,
    from: vramp_address_t,
    size: usize,
    stream: vramp_stream_t,
) -> vramp_error_t {
    guarded(|process| {
        // SAFETY: the caller's bytes are valid for writing during the call.
        process.copies.download(unsafe { destination(to, size) }?, device_address(from), convert::stream(stream))
    })
}

/// Copies to a file after the stream's earlier work, and returns when the bytes are written, though not flushed to
/// storage. The file is created if it is missing, and its other bytes are left alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_download_to_file(
    path: *const c_char,
    offset: u64,
    from: vramp_address_t,
    size: usize,
    stream: vramp_stream_t,
) -> vramp_error_t {
    guarded(|process| {
        // SAFETY: the pointer is valid or null.
        let path = unsafe { file_path(path) }?;
        process.copies.download_to_file(path, offset, device_address(from), size, convert::stream(stream))
    })
}

/// Sets `*equal` to whether the device holds the bytes at `host` after the stream's earlier work, which it waits for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_compare(
    address: vramp_address_t,
    host: *const c_void,
    size: usize,
    stream: vramp_stream_t,
    equal: *mut bool,
) -> vramp_error_t {
    guarded(|process| {
        check_host_range(host, size, "host")?;
        // SAFETY: the output is valid or null, and the caller's bytes are valid during the call.
        let (out, bytes) = unsafe { (required(equal, "equal")?, HostBytes::new(host.cast(), size)) };
        out.write(process.copies.compare(device_address(address), bytes.as_slice(), convert::stream(stream))?);
        Ok(())
    })
}

/// Fills host memory from a file, with several threads. A file that ends too soon is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_descriptor_read(
    descriptor: vramp_descriptor_t,
    offset: u64,
    size: usize,
    to: *mut c_void,
) -> vramp_error_t {
    guarded(|process| {
        // SAFETY: the caller's bytes are valid for writing during the call.
        process
            .copies
            .transfers()
            .read(unsafe { destination(to, size) }?, &FilePlace::to_read(descriptor, offset, size)?)
    })
}

/// Writes host memory to a file, at an offset.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_descriptor_write(
    descriptor: vramp_descriptor_t,
    offset: u64,
    size: usize,
    from: *const c_void,
) -> vramp_error_t {
    guarded(|_| {
        check_host_range(from, size, "from")?;
        // SAFETY: the caller's bytes are valid during the call.
        let bytes = unsafe { HostBytes::new(from.cast(), size) };
        FilePlace::to_write(descriptor, offset, size)?.write(0, bytes.as_slice())
    })
}

/// Like `vramp_file_upload`, but always through vramp's ring of page-locked slots, so the file has been read on return.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_descriptor_upload(
    descriptor: vramp_descriptor_t,
    offset: u64,
    size: usize,
    to: vramp_address_t,
    stream: vramp_stream_t,
) -> vramp_error_t {
    guarded(|process| {
        let place = FilePlace::to_read(descriptor, offset, size)?;
        process.copies.upload_from(device_address(to), &place, size, convert::stream(stream))
    })
}

/// Like `vramp_download_to_file`.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_descriptor_download(
    descriptor: vramp_descriptor_t,
    offset: u64,
    size: usize,
    from: vramp_address_t,
    stream: vramp_stream_t,
) -> vramp_error_t {
    guarded(|process| {
        process.copies.download_to(descriptor, offset, device_address(from), size, convert::stream(stream))
    })
}

/// Frees the ring of page-locked slots, which waits for the whole device. They come back on demand. During a capture
/// it does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_release_staging() -> vramp_error_t {
    guarded(|process| {
        process.copies.transfers().release_staging();
        Ok(())
    })
}

/// Opens a regular file, and reads none of it. `size`, which may be null, receives its length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_file_open(
    path: *const c_char,
    file: *mut *mut vramp_file_t,
    size: *mut u64,
) -> vramp_error_t {
    guarded(|process| {
        // SAFETY: the pointers are valid or null.
        let (path, file) = unsafe { (file_path(path)?, required(file, "file")?) };
        let (handle, length) = process.copies.open_file(path)?;
        file.write(to_handle(handle.0));
        // SAFETY: the pointer is valid or null.
        unsafe { write_if_wanted(size, length as u64) };
        Ok(())
    })
}

/// Queues a copy of a range of the file on a stream that is not being captured.
///
/// It returns when the range is in host memory and the copy is queued. Where the range cannot be page-locked, that
/// may wait for the stream's earlier work. After a failure, any part of the destination may have been written.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_file_upload(
    file: *mut vramp_file_t,
    offset: u64,
    size: usize,
    to: vramp_address_t,
    stream: vramp_stream_t,
) -> vramp_error_t {
    let file = FileHandle(from_handle(file));
    guarded(|process| process.copies.upload_file(file, offset, size, device_address(to), convert::stream(stream)))
}

/// Fails if the file has been cut short, changed, replaced or deleted since it was opened. Each upload checks that
/// too, but a queued copy reads the file later: call this once the copies are done to cover that time.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_file_verify(file: *mut vramp_file_t) -> vramp_error_t {
    guarded(|process| process.copies.verify_file(FileHandle(from_handle(file))))
}

/// Closes the file. Queued copies are unharmed. If pages of it are locked and nothing else has it open, this waits for
/// all the work on the device; during a capture, the call that ends the capture does.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_file_close(file: *mut vramp_file_t) -> vramp_error_t {
    guarded(|process| process.copies.close_file(FileHandle(from_handle(file))))
}
