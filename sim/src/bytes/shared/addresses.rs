//! Reserving addresses, and showing memory files at them.
#![allow(unsafe_code)]

use std::io::{Error, Result};
use std::os::fd::{AsRawFd, RawFd};

use libc::{
    MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_NONE, PROT_READ, PROT_WRITE, c_void,
};

use super::store::Store;

const RESERVE: i32 = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

/// Addresses that the simulator owns, inaccessible except where a file is shown.
pub struct AddressRange {
    pub start: usize,
    pub size: usize,
}

impl AddressRange {
    pub fn reserve(size: usize, alignment: usize, hint: usize) -> Result<Self> {
        if hint != 0 && hint.is_multiple_of(alignment) {
            let hinted = Self::reserve_near(hint, size)?;
            if hinted.start == hint {
                return Ok(hinted);
            }
        }
        let padded = Self::reserve_near(0, size.saturating_add(alignment))?;
        let (padded_start, padded_end) = (padded.start, padded.start + padded.size);
        std::mem::forget(padded);
        let start = padded_start.next_multiple_of(alignment);
        drop(Self { start: padded_start, size: start - padded_start });
        drop(Self { start: start + size, size: padded_end - start - size });
        Ok(Self { start, size })
    }

    fn reserve_near(hint: usize, size: usize) -> Result<Self> {
        // SAFETY: without MAP_FIXED the kernel picks unused addresses.
        let start = mapped(unsafe { libc::mmap(hint as *mut c_void, size, PROT_NONE, RESERVE, -1, 0) })?;
        Ok(Self { start, size })
    }

    pub fn show(&self, address: usize, size: usize, store: &Store, offset: usize, writable: bool) -> Result<()> {
        let protection = if writable { PROT_READ | PROT_WRITE } else { PROT_READ };
        self.replace(address, size, protection, MAP_SHARED, store.file.as_raw_fd(), offset)?;
        // SAFETY: advice only. A core dump would otherwise commit every page.
        unsafe { libc::madvise(address as *mut c_void, size, libc::MADV_DONTDUMP) };
        Ok(())
    }

    pub fn hide(&self, address: usize, size: usize) -> Result<()> {
        self.replace(address, size, PROT_NONE, RESERVE, -1, 0)
    }

    fn replace(
        &self,
        address: usize,
        size: usize,
        protection: i32,
        flags: i32,
        file: RawFd,
        offset: usize,
    ) -> Result<()> {
        assert!(self.start <= address && address + size <= self.start + self.size);
        // SAFETY: the addresses are ours, and no Rust reference points into them.
        let start =
            unsafe { libc::mmap(address as *mut c_void, size, protection, flags | MAP_FIXED, file, offset as i64) };
        mapped(start).map(drop)
    }
}

impl Drop for AddressRange {
    fn drop(&mut self) {
        if self.size > 0 {
            // SAFETY: the addresses are ours, and no Rust reference points into them.
            unsafe { libc::munmap(self.start as *mut c_void, self.size) };
        }
    }
}

fn mapped(start: *mut c_void) -> Result<usize> {
    if start == libc::MAP_FAILED { Err(Error::last_os_error()) } else { Ok(start as usize) }
}
