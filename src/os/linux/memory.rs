//! The host's pages.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, Ordering};

use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};

use crate::os::Backing;
use crate::os::reading::Reading;

pub fn page_size() -> usize {
    // SAFETY: the call takes no pointers.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap_or(4096)
}

/// Where that cannot be found out, it gives the kind that needs the most care.
pub fn backing(addresses: &Range<usize>) -> Backing {
    let describe = |line: &str| {
        let mut fields = line.split_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        let backing = match (fields.next()?.as_bytes(), fields.nth(2)?) {
            (_, "0") => Backing::Anonymous,
            ([.., b's'], _) => Backing::SharedFile,
            ([_, b'w', ..], _) => Backing::CopyOnWrite,
            _ => Backing::SealedCopyOnWrite,
        };
        Some((range, backing))
    };
    let maps = File::open("/proc/self/maps").into_iter().flat_map(|maps| BufReader::new(maps).split(b'\n'));
    maps.map_while(|line| describe(&String::from_utf8_lossy(&line.ok()?)))
        .take_while(|(range, _)| range.start < addresses.end)
        .filter_map(|(range, backing)| (range.end > addresses.start).then_some(backing))
        .max()
        .unwrap_or(Backing::SealedCopyOnWrite)
}

/// Whether the host has more than one NUMA node.
pub fn has_several_nodes() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        std::fs::read_to_string("/sys/devices/system/node/online").is_ok_and(|nodes| nodes.contains(['-', ',']))
    });
    *ANSWER
}

/// Makes every thread of the process pass a memory fence, and says whether it could.
pub fn fence_every_thread() -> bool {
    // SAFETY: the call takes no pointers.
    let ask = |command: libc::c_int| unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) } == 0;
    ask(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) && ask(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED)
}

pub fn reading() -> Reading {
    Reading::under(Path::new("/"))
}

/// A file, or reserved addresses. No Rust reference points into it.
pub struct Mapping {
    raw: MmapRaw,
    is_file: bool,
}

impl Mapping {
    /// The first `len` bytes, read-only.
    pub fn of_file(file: &File, len: usize) -> io::Result<Self> {
        Ok(Self { raw: MmapOptions::new().len(len).map_raw_read_only(file)?, is_file: true })
    }

    /// Populate a part before touching it.
    pub fn reserve(len: usize) -> io::Result<Self> {
        let raw = MmapRaw::from(MmapOptions::new().len(len).no_reserve_swap().map_anon()?);
        // Huge pages are touched and page-locked several times faster. Not every kernel has them.
        let _ = raw.advise(Advice::HugePage);
        Ok(Self { raw, is_file: false })
    }

    /// Forking copies every page-locked page at once, and a child can use nothing of its parent's instance.
    pub fn hide_from_children(&self) {
        let _ = self.raw.advise(Advice::DontFork);
    }

    pub fn addresses(&self) -> Range<usize> {
        let start = self.raw.as_ptr().expose_provenance();
        start..start + self.raw.len()
    }

    /// Gives the pages memory now, and changes no byte. A page that cannot be read is an error and not a signal.
    pub fn populate(&self, offsets: Range<usize>) -> io::Result<()> {
        let advice = if self.is_file { Advice::PopulateRead } else { Advice::PopulateWrite };
        match self.raw.advise_range(advice, offsets.start, offsets.len()) {
            // Linux learned this advice in 5.14.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
            result => result,
        }
    }

    /// Like `populate`, for reserved addresses that hold nothing yet. That call keeps the lock on the process's mappings,
    /// which the driver needs for page-locking, and a fault does not.
    pub fn touch(&self, offsets: Range<usize>) -> io::Result<()> {
        assert!(!self.is_file && offsets.end <= self.raw.len());
        for offset in offsets.step_by(page_size()) {
            // SAFETY: the byte is in a live writable mapping, to which no Rust reference points.
            unsafe { AtomicU8::from_ptr(self.raw.as_mut_ptr().add(offset)) }.store(0, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Gives back the pages from a page boundary. A file keeps its bytes, and other memory loses them.
    pub fn depopulate(&self, offsets: Range<usize>) -> io::Result<()> {
        // SAFETY: no Rust reference points into the mapping.
        unsafe { self.raw.unchecked_advise_range(UncheckedAdvice::DontNeed, offsets.start, offsets.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn around(bytes: &[u8]) -> Backing {
        backing(&(bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len()))
    }

    #[test]
    fn each_kind_of_mapping_is_told_apart() {
        static WRITABLE: AtomicU8 = AtomicU8::new(1);
        let shared = Mapping::of_file(&File::open(std::env::current_exe().unwrap()).unwrap(), 100).unwrap();
        assert_eq!(around("on the heap".to_owned().as_bytes()), Backing::Anonymous);
        assert_eq!(backing(&shared.addresses()), Backing::SharedFile);
        assert_eq!(backing(&(WRITABLE.as_ptr().addr()..WRITABLE.as_ptr().addr() + 1)), Backing::CopyOnWrite);
        assert_eq!(around(b"in the program's file"), Backing::SealedCopyOnWrite);
        assert_eq!(backing(&(0..usize::MAX)), Backing::SealedCopyOnWrite);
    }
}
