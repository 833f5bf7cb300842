//! Memory that holds machine code: a library's, and pages of vramp's own.

use std::io;
use std::ops::Range;

use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use super::loaded;

/// Half of a relative operand's reach, which leaves the other half for the library's size.
const NEAR: usize = 1 << 30;

pub struct Segment {
    pub addresses: Range<usize>,
    is_writable: bool,
}

/// The segment of code that holds an address.
pub fn segment_at(address: usize) -> Option<Segment> {
    loaded::find(|binary| {
        let (addresses, header) = binary.segments(libc::PT_LOAD).find(|(range, _)| range.contains(&address))?;
        (header.p_flags & libc::PF_X != 0)
            .then_some(Segment { addresses, is_writable: header.p_flags & libc::PF_W != 0 })
    })
}

impl Segment {
    /// The code can be run throughout.
    pub fn while_writable(&self, write: impl FnOnce()) -> io::Result<()> {
        let start = self.addresses.start / region::page::size() * region::page::size();
        // SAFETY: the pages stay readable and executable, and no Rust reference writes through them.
        let allow = |more| unsafe {
            match libc::mprotect(start as _, self.addresses.end - start, libc::PROT_READ | libc::PROT_EXEC | more) {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            }
        };
        allow(libc::PROT_WRITE)?;
        write();
        allow(if self.is_writable { libc::PROT_WRITE } else { 0 })
    }
}

/// Room for new code. It is never unmapped.
pub struct CodePage(&'static mut [u8]);

impl CodePage {
    pub fn near(address: usize, len: usize) -> io::Result<Self> {
        let len = len.next_multiple_of(region::page::size());
        // The system's own choice is usually near a library that it has just placed.
        if let Some(page) = Self::at(0, address, len) {
            return Ok(page);
        }
        let lowest = address.saturating_sub(NEAR);
        let taken = region::query_range(lowest as *const u8, 2 * NEAR).map_err(io::Error::other)?;
        let taken: Vec<_> = taken.flatten().map(|mapping| mapping.as_range()).collect();
        let mut hints: Vec<_> = taken.iter().flat_map(|range| [range.start.saturating_sub(len), range.end]).collect();
        hints.retain(|hint| !taken.iter().any(|range| range.start < hint + len && *hint < range.end));
        hints.sort_by_key(|hint| hint.abs_diff(address));
        let page = hints.into_iter().find_map(|hint| Self::at(hint, address, len));
        page.ok_or_else(|| io::Error::other("no addresses are free near it"))
    }

    fn at(hint: usize, near: usize, len: usize) -> Option<Self> {
        // SAFETY: a hint replaces no mapping, and the new one has this one owner.
        unsafe {
            let start =
                mm::mmap_anonymous(hint as _, len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE).ok()?;
            if start.addr().abs_diff(near) < NEAR {
                return Some(Self(std::slice::from_raw_parts_mut(start.cast(), len)));
            }
            mm::munmap(start, len).ok().and(None)
        }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        self.0
    }

    pub fn seal(self) -> io::Result<()> {
        // SAFETY: the one reference to the page ends here.
        Ok(unsafe {
            mm::mprotect(self.0.as_mut_ptr().cast(), self.0.len(), MprotectFlags::READ | MprotectFlags::EXEC)
        }?)
    }
}
