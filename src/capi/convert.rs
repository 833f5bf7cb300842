//! Checks and casts for what crosses the ABI.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;

use crate::driver::Stream;
use crate::error::{Error, ErrorKind, Result};

/// A `CUstream` or `cudaStream_t`. Null is the legacy default stream; pass `CU_STREAM_PER_THREAD` for the other.
pub type vramp_stream_t = *mut c_void;

/// A device address, like `CUdeviceptr`.
pub type vramp_address_t = u64;

/// No struct will ever be this large, so a greater `struct_size` was never set.
const LARGEST_STRUCT: usize = 4096;

pub(super) fn stream(handle: vramp_stream_t) -> Stream {
    Stream(handle.addr())
}

/// Handles are numbers that look like pointers, so that C tells their types apart and a stale one is harmless.
pub(super) fn to_handle<T>(number: u64) -> *mut T {
    std::ptr::without_provenance_mut(usize::try_from(number).unwrap_or(0))
}

pub(super) fn from_handle<T>(handle: *mut T) -> u64 {
    handle.addr() as u64
}

fn null(name: &str) -> Error {
    ErrorKind::InvalidArgument.because(format!("`{name}` is null"))
}

/// An output that the caller must give. Check it before doing anything, and write it only on success.
pub(super) unsafe fn required<'a, T>(out: *mut T, name: &str) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: the caller's pointer is null or valid for writing.
    unsafe { out.cast::<MaybeUninit<T>>().as_mut() }.ok_or_else(|| null(name))
}

pub(super) unsafe fn write_if_wanted<T>(out: *mut T, value: T) {
    if !out.is_null() {
        // SAFETY: the caller's pointer is valid for writing.
        unsafe { out.write(value) };
    }
}

/// The pointer may be null if the list is empty.
pub(super) unsafe fn list<'a, T>(first: *const T, count: usize, most: usize, name: &str) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if count > most => Err(ErrorKind::LimitExceeded.because(format!("`{name}` may have {most} entries at most"))),
        _ if first.is_null() => Err(null(name)),
        // SAFETY: the caller's pointer is to a list of that length.
        _ => Ok(unsafe { std::slice::from_raw_parts(first, count) }),
    }
}

pub(super) unsafe fn optional_text<'a>(text: *const c_char, name: &str) -> Result<Option<&'a str>> {
    // SAFETY: the caller's pointer is to a terminated string.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    text.map(CStr::to_str).transpose().map_err(|_| ErrorKind::InvalidArgument.because(format!("`{name}` is not UTF-8")))
}

pub(super) unsafe fn text<'a>(text: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the contract is the same.
    unsafe { optional_text(text, name) }?.ok_or_else(|| null(name))
}

/// The size that the caller's struct declares in its first field.
unsafe fn declared_size<T>(pointer: *const T, name: &str) -> Result<usize> {
    // SAFETY: the caller's pointer is null or to a struct that starts with its size.
    let size = *unsafe { pointer.cast::<usize>().as_ref() }.ok_or_else(|| null(name))?;
    if size <= size_of::<usize>() || size > LARGEST_STRUCT || !size.is_multiple_of(align_of::<T>()) {
        return Err(
            ErrorKind::InvalidArgument.because(format!("`{name}->struct_size` is {size}; set it to sizeof *{name}"))
        );
    }
    Ok(size)
}

/// Reads a struct of any version. Fields that the caller lacks are zero, which must be valid for all of `T`'s.
pub(super) unsafe fn read_sized<T>(pointer: *const T, name: &str) -> Result<T> {
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: the caller's struct has the size that it declares, and no more than `T`'s size is copied.
    unsafe {
        let bytes = std::slice::from_raw_parts(pointer.cast::<u8>(), declared_size(pointer, name)?);
        let (known, newer) = bytes.split_at(bytes.len().min(size_of::<T>()));
        if newer.iter().any(|byte| *byte != 0) {
            return Err(
                ErrorKind::Unsupported.because(format!("`{name}` sets fields that this version of vramp lacks"))
            );
        }
        value.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(known.as_ptr(), known.len());
        Ok(value.assume_init())
    }
}

/// Fills a struct of any version, leaving its `struct_size` alone. Fields that this version lacks become zero.
pub(super) unsafe fn write_sized<T>(out: *mut T, name: &str, value: &T) -> Result<()> {
    let header = size_of::<usize>();
    // SAFETY: the caller's struct has the size that it declares, and no more than `T`'s size is copied.
    unsafe {
        let size = declared_size(out, name)?;
        let (to, from) = (out.cast::<u8>().add(header), std::ptr::from_ref(value).cast::<u8>().add(header));
        to.write_bytes(0, size - header);
        to.copy_from_nonoverlapping(from, size.min(size_of::<T>()) - header);
    }
    Ok(())
}
