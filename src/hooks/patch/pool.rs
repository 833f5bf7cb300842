//! Shows retour where to put its trampolines.
//!
//! Left alone it walks from the target to the first free address, and reads all of `/proc/self/maps` at every mapping
//! on the way. Among thousands that takes seconds, with the other threads paused.

use region::Protection;
use retour::RawDetour;

/// Half of a relative operand's reach, which leaves the other half for the driver's size.
const NEAR: usize = 1 << 30;
const NOP: u8 = 0x90;

/// Has retour make its pool beside a decoy function, close to `target`. If this fails, retour finds its own place.
///
/// # Safety
/// No other thread may be running, since a free address is found first and mapped afterwards.
pub unsafe fn place_near(target: usize) -> Option<()> {
    let page = region::page::size();
    let mappings = region::query_range(target.saturating_sub(NEAR) as *const u8, 2 * NEAR).ok()?;
    let mappings: Vec<_> =
        mappings.map(|mapping| mapping.ok().map(|mapping| mapping.as_range())).collect::<Option<_>>()?;
    // One page for the decoy and the next for the pool, at the end of a gap that is closer to the target.
    let gaps = mappings.windows(2).map(|pair| pair[0].end..pair[1].start).filter(|gap| gap.len() >= 2 * page);
    let lowest = mappings.first().filter(|first| first.start > target.saturating_sub(NEAR) + 2 * page);
    let starts = gaps.map(|gap| if gap.start > target { gap.start } else { gap.end - 2 * page });
    let start = starts.chain(lowest.map(|first| first.start - 2 * page)).min_by_key(|start| start.abs_diff(target))?;

    let mut decoy = region::alloc_at(start as *const u8, page, Protection::READ_WRITE_EXECUTE).ok()?;
    // SAFETY: the page is this function's own, and the detour is never enabled, so nothing runs either address.
    let detour = unsafe {
        decoy.as_mut_ptr::<u8>().write_bytes(NOP, page);
        RawDetour::new(decoy.as_ptr(), target as *const ())
    };
    // Dropping the detour could release the pool, and it refers to the decoy.
    detour.map(|detour| _ = Box::leak(Box::new((detour, decoy)))).ok()
}
