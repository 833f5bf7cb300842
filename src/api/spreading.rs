//! Lets a region choose which of its weights miss.

use std::ops::Range;

use crate::clients::region::{Region, Review};
use crate::device::Locked;
use crate::plan::spread::{Shortage, spread};
use crate::residency::{Callbacks, OwnerId, Reach, Residency, State, Step, Terms};

fn with_region<T>(state: &mut Locked, id: OwnerId, call: impl FnOnce(&mut Region, &mut Residency) -> T) -> Option<T> {
    let State { residency, clients } = &mut **state;
    clients.regions.by_id.get_mut(&id).map(|region| call(region, residency))
}

/// The free memory, and what the steps could take for the region from others, counted no further than `wanted`.
fn spare(state: &mut Locked, id: OwnerId, steps: &[Step], wanted: usize) -> isize {
    let room = state.residency.room().soft.saturating_add_unsigned(state.residency.pooled_bytes());
    let outranked =
        Terms { callbacks: [Callbacks::All; 2], ..Terms::quietly(Reach::Below { owner: id, own_from: usize::MAX }) };
    room.saturating_add_unsigned(state.available(steps, outranked, wanted.saturating_add_signed(-room)))
}

pub(super) fn has_room_for_holes(state: &mut Locked, id: OwnerId) -> bool {
    let needed = with_region(state, id, |region, residency| region.needed_to_close_holes(residency)).flatten();
    needed.is_some_and(|needed| needed.cast_signed() <= spare(state, id, &[Step::Weights], needed))
}

/// Whether the weights below a range would evict it later in this pass. If it were loaded now, it would be read twice.
/// Programs that take turns are asked for the room first.
pub(super) fn would_be_evicted(state: &mut Locked, id: OwnerId, range: &Range<usize>) -> bool {
    let lacking = with_region(state, id, |region, residency| region.lacking_up_to(residency, range)).unwrap_or(0);
    let is_plentiful = lacking == 0 || lacking.cast_signed() <= state.residency.arena.ledger.room().soft;
    let shortfall = |state: &mut Locked| {
        lacking.saturating_add_signed(-spare(state, id, &[Step::IDLE, Step::RELOADABLE].concat(), lacking))
    };
    let before = if is_plentiful { 0 } else { shortfall(state) };
    (if state.borrow_for_weights(before) { shortfall(state) } else { before }) > 0
}

/// Call before a fault. It lets the lock go while it plans.
pub(super) fn review(state: &mut Locked, id: OwnerId, range: &Range<usize>) -> Option<()> {
    let (pass, buffer_bytes) = match with_region(state, id, |region, residency| region.review(residency, range))?? {
        Review::Plan(pass, buffer_bytes) => (pass, buffer_bytes),
        Review::GoBack(layout) => {
            tracing::debug!("the spread misses were slower");
            return with_region(state, id, |region, residency| region.adopt(residency, layout));
        }
    };
    let lacking = with_region(state, id, |region, residency| region.lacking_for(residency, &pass))?;
    let spare = spare(state, id, &[Step::Weights], lacking);
    let grain = state.residency.arena.small_page();
    let shortage = Shortage { bytes: lacking.saturating_add_signed(-spare), buffer_bytes, grain };
    tracing::debug!(?shortage, spare, seconds = pass.last().map(|last| last.began), "timed a pass");
    let change = state.unlocked(|| spread(&pass, shortage));
    with_region(state, id, |region, residency| region.conclude_review(residency, &pass, change))
}
