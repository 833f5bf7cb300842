//! What retour needs beside it: a place for its trampolines, and a check that its jumps went in.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;

use region::Protection;
pub use retour::RawDetour;

use super::site::Site;
use crate::error::Result;

/// The length of the jump that replaces an entry point's first bytes.
pub const JUMP_BYTES: usize = 5;
/// A short jump to the padding before a tiny function, a near one from there, and a far one in retour's relay.
const MOST_JUMPS: usize = 3;
/// Half of a relative operand's reach, which leaves the other half for the driver's size.
const NEAR: usize = 1 << 30;
const NOP: u8 = 0x90;

/// Puts `code` close to `target`, and has retour make its pool beside it. If this fails, retour finds its own place: it
/// walks from the target, and reads all of `/proc/self/maps` at every mapping on the way, which can take seconds.
pub fn place_near(target: usize, code: &[u8]) -> Option<&'static [u8]> {
    let page = region::page::size();
    let mappings = region::query_range(target.saturating_sub(NEAR) as *const u8, 2 * NEAR).ok()?;
    let mappings: Vec<_> =
        mappings.map(|mapping| mapping.ok().map(|mapping| mapping.as_range())).collect::<Option<_>>()?;
    // One page for the code and a decoy function, and the next for the pool, at the end of a gap that is closer to the target.
    let gaps = mappings.windows(2).map(|pair| pair[0].end..pair[1].start).filter(|gap| gap.len() >= 2 * page);
    let lowest = mappings.first().filter(|first| first.start > target.saturating_sub(NEAR) + 2 * page);
    let starts = gaps.map(|gap| if gap.start > target { gap.start } else { gap.end - 2 * page });
    let start = starts.chain(lowest.map(|first| first.start - 2 * page)).min_by_key(|start| start.abs_diff(target))?;

    let memory = region::alloc_at(start as *const u8, page, Protection::READ_WRITE_EXECUTE).ok()?;
    // SAFETY: the page is this function's own, and is never unmapped.
    let memory = unsafe { std::slice::from_raw_parts_mut(ManuallyDrop::new(memory).as_mut_ptr::<u8>(), page) };
    memory.fill(NOP);
    let (placed, decoy) = memory.split_at_mut_checked(code.len()).filter(|(_, decoy)| decoy.len() > JUMP_BYTES)?;
    placed.copy_from_slice(code);
    // SAFETY: the detour is never enabled, so nothing runs either address.
    let detour = unsafe { RawDetour::new(decoy.as_ptr().cast(), target as *const ()) };
    // Dropping it could release the pool.
    crate::os::keep(detour);
    Some(placed)
}

/// retour looks for free addresses, and then maps over whatever another thread has put there by then. So `build.rs`
/// gives the shared library this in place of `mmap`. The programs that link the crate patch only during a pause.
#[unsafe(no_mangle)]
unsafe extern "C" fn vramp_map_without_replacing(
    address: *mut c_void,
    len: usize,
    protection: c_int,
    flags: c_int,
    descriptor: c_int,
    offset: libc::off_t,
) -> *mut c_void {
    // SAFETY: the address is only a hint now, and a mapping that is elsewhere has not been seen by anyone.
    unsafe {
        let mapped = libc::mmap64(address, len, protection, flags & !libc::MAP_FIXED, descriptor, offset);
        if flags & libc::MAP_FIXED == 0 || [address, libc::MAP_FAILED].contains(&mapped) {
            return mapped;
        }
        libc::munmap(mapped, len);
        *libc::__errno_location() = libc::EEXIST;
        libc::MAP_FAILED
    }
}

/// Follows the jumps that a caller would take. Calling the entry point instead would reach the driver.
pub fn check(site: &Site, _: &RawDetour) -> Result<()> {
    // SAFETY: each position is an entry point, or the destination of a jump on the way from one.
    let path = std::iter::successors(Some(site.entry), |position| unsafe { jump_destination(*position) });
    let relay = site.relay();
    // SAFETY: as above. A byte is read only if those before it began a relay.
    let is_relay = |at: usize| (at..).zip(&relay).all(|(at, byte)| unsafe { (at as *const u8).read() } == *byte);
    if path.take(1 + MOST_JUMPS).any(is_relay) {
        return Ok(());
    }
    Err(site.refusal("its entry does not lead to the hook after patching"))
}

/// Where the instruction at `position`, which must be readable code, jumps to.
unsafe fn jump_destination(position: usize) -> Option<usize> {
    let code = position as *const u8;
    // SAFETY: only the instruction's own bytes are read, and the word that an indirect jump reads.
    unsafe {
        let relative = |length: usize| {
            (position + length).wrapping_add_signed(code.add(length - 4).cast::<i32>().read_unaligned() as isize)
        };
        match code.read() {
            0xeb => Some((position + 2).wrapping_add_signed(code.add(1).cast::<i8>().read().into())),
            0xe9 => Some(relative(JUMP_BYTES)),
            0xff if code.add(1).read() == 0x25 => Some((relative(6) as *const usize).read_unaligned()),
            _ => None,
        }
    }
}
