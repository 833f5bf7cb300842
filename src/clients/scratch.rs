//! A buffer that grows in place and is never evicted. Its record in the table of owners is all that it needs.

use crate::residency::{Claim, Home, Need, Owner, OwnerId, Residency};
use crate::timeline::Marks;

/// Takes addresses for `capacity` bytes, and no memory. Gives the base.
pub fn create(residency: &mut Residency, id: OwnerId, capacity: usize) -> Result<usize, Need> {
    let base = residency.reserve(capacity)?.start;
    residency.owners.add_without_priority(id, Owner::new("scratch", Home::Nothing, base..base + capacity));
    Ok(base)
}

pub fn find(residency: &Residency, id: OwnerId) -> Option<&Owner> {
    residency.owners.get(id).filter(|owner| matches!(owner.home, Home::Nothing))
}

/// Backs the first `size` bytes, which must be within the capacity.
pub fn grow(residency: &mut Residency, id: OwnerId, size: usize, claim: Claim) -> Result<(), Need> {
    let Some(buffer) = find(residency, id) else { return Ok(()) };
    let (base, page) = (buffer.addresses.start, residency.arena.large_page());
    let end = base + size.next_multiple_of(residency.arena.small_page());
    let ranges: Vec<_> = (base + buffer.bytes()..end).step_by(page).map(|at| at..end.min(at + page)).collect();
    residency.ensure(id, &ranges, claim, |_| 0)
}

/// Gives everything back. The result is the work that must end before the memory is really free.
pub fn destroy(residency: &mut Residency, id: OwnerId) -> Option<Marks> {
    let (addresses, is_empty) = find(residency, id).map(|buffer| (buffer.addresses.clone(), buffer.bytes() == 0))?;
    let work = if is_empty { Marks::default() } else { residency.timeline.mark_device() };
    let last_use = residency.discard_all(id, work);
    residency.owners.remove(id);
    residency.put_addresses(addresses.start..addresses.end.next_multiple_of(residency.arena.small_page()));
    Some(last_use)
}
