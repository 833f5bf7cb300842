//! The host's pages.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::ptr::{null, null_mut, with_exposed_provenance_mut, without_provenance};

use memmap2::{MmapOptions, MmapRaw};
use windows_sys::Win32::System::JobObjects::*;
use windows_sys::Win32::System::Memory::*;
use windows_sys::Win32::System::ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
use windows_sys::Win32::System::Threading::{FlushProcessWriteBuffers, GetCurrentProcess};

use super::{checked, size32};
use crate::os::Backing;
use crate::os::reading::Reading;

/// Windows counts no locked page as available, so a shared file is like any other memory.
pub fn backing(addresses: &Range<usize>) -> Backing {
    let (mut at, mut found) = (addresses.start, MEMORY_BASIC_INFORMATION::default());
    // SAFETY: the system checks the address, and the output is a live local of the size given.
    while at < addresses.end && unsafe { VirtualQuery(without_provenance(at), &mut found, size_of_val(&found)) } > 0 {
        if found.AllocationProtect & (PAGE_WRITECOPY | PAGE_EXECUTE_WRITECOPY) != 0 {
            return Backing::SealedCopyOnWrite;
        }
        at = found.BaseAddress.addr() + found.RegionSize;
    }
    Backing::Anonymous
}

pub fn page_size() -> usize {
    4096
}

/// Whether the host may have more than one NUMA node.
pub fn has_several_nodes() -> bool {
    true
}

/// Makes every thread of the process pass a memory fence, and says whether it could.
pub fn fence_every_thread() -> bool {
    // SAFETY: the call takes nothing.
    unsafe { FlushProcessWriteBuffers() };
    true
}

/// The page file is never room, but memory that cannot be committed is not room either.
pub fn reading() -> Reading {
    let mut status = MEMORYSTATUSEX::default();
    status.dwLength = size32(&status);
    // SAFETY: the output is a live local that declares its size.
    let known = checked(unsafe { GlobalMemoryStatusEx(&mut status) }).ok();
    let available = known.and_then(|()| status.ullAvailPhys.min(status.ullAvailPageFile).try_into().ok());
    Reading { available: available.unwrap_or(usize::MAX), cache: 0, in_container: room_in_job().unwrap_or(usize::MAX) }
}

/// Of the innermost job that the process is in, which is all that Windows tells.
pub(super) fn job_limits() -> Option<JOBOBJECT_EXTENDED_LIMIT_INFORMATION> {
    let (mut job, class) = (JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default(), JobObjectExtendedLimitInformation);
    // SAFETY: null is the process's own job, and the output is a live local of the size given.
    checked(unsafe { QueryInformationJobObject(null_mut(), class, (&raw mut job).cast(), size32(&job), null_mut()) })
        .ok()?;
    Some(job)
}

fn room_in_job() -> Option<usize> {
    let (job, mut own) = (job_limits()?, PROCESS_MEMORY_COUNTERS::default());
    // SAFETY: the output is a live local of the size given.
    checked(unsafe { K32GetProcessMemoryInfo(GetCurrentProcess(), &raw mut own, size32(&own)) }).ok()?;
    let limits =
        [(JOB_OBJECT_LIMIT_PROCESS_MEMORY, job.ProcessMemoryLimit), (JOB_OBJECT_LIMIT_JOB_MEMORY, job.JobMemoryLimit)];
    let set = limits.into_iter().filter(|(flag, _)| job.BasicLimitInformation.LimitFlags & flag != 0);
    set.map(|(_, limit)| limit.saturating_sub(own.PagefileUsage)).min()
}

/// A file, or reserved addresses. No Rust reference points into it.
pub struct Mapping {
    addresses: Range<usize>,
    file: Option<MmapRaw>,
}

impl Mapping {
    /// The first `len` bytes, read-only.
    pub fn of_file(file: &File, len: usize) -> io::Result<Self> {
        let raw = MmapOptions::new().len(len).map_raw_read_only(file)?;
        let start = raw.as_ptr().expose_provenance();
        Ok(Self { addresses: start..start + len, file: Some(raw) })
    }

    /// Populate a part before touching it.
    pub fn reserve(len: usize) -> io::Result<Self> {
        // SAFETY: the system chooses the address.
        match unsafe { VirtualAlloc(null(), len, MEM_RESERVE, PAGE_NOACCESS) }.expose_provenance() {
            0 => Err(io::Error::last_os_error()),
            start => Ok(Self { addresses: start..start + len, file: None }),
        }
    }

    /// As on Linux. Nothing forks here.
    pub fn hide_from_children(&self) {}

    pub fn addresses(&self) -> Range<usize> {
        self.addresses.clone()
    }

    fn part(&self, offsets: &Range<usize>) -> Option<WIN32_MEMORY_RANGE_ENTRY> {
        assert!(offsets.end <= self.addresses.len(), "{offsets:?} is outside the mapping");
        let start = with_exposed_provenance_mut(self.addresses.start + offsets.start);
        (!offsets.is_empty())
            .then_some(WIN32_MEMORY_RANGE_ENTRY { VirtualAddress: start, NumberOfBytes: offsets.len() })
    }

    pub fn touch(&self, offsets: Range<usize>) -> io::Result<()> {
        self.populate(offsets)
    }

    /// Gives the pages memory, and changes no byte.
    pub fn populate(&self, offsets: Range<usize>) -> io::Result<()> {
        let Some(part) = self.part(&offsets) else { return Ok(()) };
        // SAFETY: the part lies in the mapping, and neither call changes a byte that is there.
        unsafe {
            if self.file.is_some() {
                // It is only a hint.
                PrefetchVirtualMemory(GetCurrentProcess(), 1, &part, 0);
                return Ok(());
            }
            checked(
                (!VirtualAlloc(part.VirtualAddress, part.NumberOfBytes, MEM_COMMIT, PAGE_READWRITE).is_null()).into(),
            )
        }
    }

    /// Gives back the pages from a page boundary. A file keeps its bytes, and other memory loses them.
    pub fn depopulate(&self, offsets: Range<usize>) -> io::Result<()> {
        let Some(part) = self.part(&offsets).filter(|_| self.file.is_none()) else { return Ok(()) };
        // SAFETY: the part lies in the reservation, and no Rust reference points into it.
        checked(unsafe { VirtualFree(part.VirtualAddress, part.NumberOfBytes, MEM_DECOMMIT) })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.file.is_none() {
            // SAFETY: the reservation is this value's own.
            unsafe { VirtualFree(with_exposed_provenance_mut(self.addresses.start), 0, MEM_RELEASE) };
        }
    }
}
