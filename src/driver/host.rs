//! The kinds of host memory that copies start from and end in.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::os::memory::Mapping;

/// Host memory that the driver may read. Nothing here lets the CPU touch it, since a file's pages can vanish.
#[derive(Clone, Default)]
pub struct HostRange {
    pub(super) address: usize,
    pub(super) len: usize,
    /// Set where the memory is vramp's own, and keeps it mapped.
    pub(super) mapping: Option<Arc<Mapping>>,
}

impl HostRange {
    /// Maps the first `len` bytes of a file, read-only.
    pub fn of_file(file: &File, len: usize) -> io::Result<Self> {
        Mapping::of_file(file, len).map(Self::of_mapping)
    }

    fn of_mapping(mapping: Mapping) -> Self {
        let addresses = mapping.addresses();
        Self { address: addresses.start, len: addresses.len(), mapping: Some(Arc::new(mapping)) }
    }

    pub fn addresses(&self) -> Range<usize> {
        self.address..self.address + self.len
    }

    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "{range:?} is outside {} bytes", self.len);
        Self { address: self.address + range.start, len: range.len(), mapping: self.mapping.clone() }
    }

    fn in_mapping(&self, change: fn(&Mapping, Range<usize>) -> io::Result<()>) -> io::Result<()> {
        let Some(mapping) = self.mapping.as_ref().filter(|_| self.len > 0) else { return Ok(()) };
        let offset = self.address - mapping.addresses().start;
        change(mapping, offset..offset + self.len)
    }

    /// Gives a mapping's pages memory now, which is faster than leaving that to the driver. No byte changes.
    pub fn populate(&self) -> io::Result<()> {
        self.in_mapping(Mapping::populate)
    }

    /// Gives a mapping's pages back. The cache keeps whatever part of a file is mapped.
    pub fn depopulate(&self) -> io::Result<()> {
        self.in_mapping(Mapping::depopulate)
    }
}

/// Memory that does not change, and that the CPU may read too.
#[derive(Clone, Default)]
pub struct HostBytes(HostRange);

impl HostBytes {
    /// # Safety
    /// The bytes must stay readable and unchanged while this value, or anything made from it, lives.
    pub unsafe fn new(pointer: *const u8, len: usize) -> Self {
        Self(HostRange { address: pointer.expose_provenance(), len, mapping: None })
    }

    /// New memory on pages of its own, which only `fill` ever writes.
    pub fn filled<T>(len: usize, fill: impl FnOnce(&mut [u8]) -> T) -> io::Result<(Self, T)> {
        let mapping = Mapping::reserve(len)?;
        mapping.hide_from_children();
        let range = HostRange::of_mapping(mapping);
        // Windows must commit it. On Linux the threads that fill it are quicker to touch it.
        if cfg!(windows) {
            range.populate()?;
        }
        // SAFETY: the mapping is writable, zeroed and `len` long, and nothing else refers to it yet.
        let to = unsafe { std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(range.address), len) };
        let outcome = fill(to);
        Ok((Self(range), outcome))
    }

    pub fn range(&self) -> &HostRange {
        &self.0
    }

    pub fn slice(&self, range: Range<usize>) -> Self {
        Self(self.0.slice(range))
    }

    pub fn as_slice(&self) -> &[u8] {
        if self.0.len == 0 {
            return &[];
        }
        // SAFETY: the caller of `new` vouched for the bytes, or they are a mapping that this keeps alive.
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.0.address), self.0.len) }
    }
}

/// Fresh memory that is filled from the front. What has been written never changes, so copies may read it meanwhile.
pub struct AppendOnlyBuffer {
    whole: HostRange,
    used: usize,
}

impl AppendOnlyBuffer {
    pub fn new(capacity: usize) -> io::Result<Self> {
        let whole = HostRange::of_mapping(Mapping::reserve(capacity)?);
        whole.populate().map(|()| Self { whole, used: 0 })
    }

    pub fn range(&self) -> &HostRange {
        &self.whole
    }

    pub fn room(&self) -> usize {
        self.whole.len - self.used
    }

    /// Gives the copy. There must be room for it.
    pub fn append(&mut self, bytes: &[u8]) -> HostRange {
        const CACHE_LINE: usize = 64;
        let copy = self.whole.slice(self.used..self.used + bytes.len());
        let target = std::ptr::with_exposed_provenance_mut(copy.address);
        // SAFETY: the target lies in the writable mapping, and no part of it has been handed out before.
        unsafe { bytes.as_ptr().copy_to_nonoverlapping(target, bytes.len()) };
        self.used = (self.used + bytes.len()).next_multiple_of(CACHE_LINE).min(self.whole.len);
        copy
    }
}

/// Reserved host addresses that the program reads and writes through its own pointers.
#[derive(Clone)]
pub struct SharedMemory(HostRange);

impl SharedMemory {
    pub fn reserve(capacity: usize) -> io::Result<Self> {
        Ok(Self(HostRange::of_mapping(Mapping::reserve(capacity)?)))
    }

    pub fn range(&self) -> &HostRange {
        &self.0
    }

    pub fn populate(&self, offsets: Range<usize>) -> io::Result<()> {
        self.0.slice(offsets).populate()
    }

    /// Like `populate`, for all of a new one. It does not hold up a thread that is page-locking.
    pub fn touch(&self) -> io::Result<()> {
        self.0.in_mapping(Mapping::touch)
    }

    /// Gives back the memory from a page boundary to the end.
    pub fn discard_from(&self, offset: usize) -> io::Result<()> {
        self.0.slice(offset.min(self.0.len)..self.0.len).depopulate()
    }
}
