//! Lets a region choose which of its weights miss.

use std::ops::Range;

use crate::clients::region::{Region, Review};
use crate::device::Locked;
use crate::plan::spread::{Shortage, spread};
use crate::residency::{OwnerId, Reach, Residency, State, Step, Terms};

fn with_region<T>(state: &mut Locked, id: OwnerId, call: impl FnOnce(&mut Region, &mut Residency) -> T) -> Option<T> {
    let State { residency, clients } = &mut **state;
    clients.regions.by_id.get_mut(&id).map(|region| call(region, residency))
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
    let room = state.residency.room().soft.saturating_add_unsigned(state.residency.pooled_bytes());
    let outranked = Terms::quietly(Reach::Below { owner: id, own_from: usize::MAX });
    let spare = room.saturating_add_unsigned(state.available(&[Step::Weights], outranked, lacking));
    let grain = state.residency.arena.small_page();
    let shortage = Shortage { bytes: lacking.saturating_add_signed(-spare), buffer_bytes, grain };
    tracing::debug!(?shortage, spare, seconds = pass.last().map(|last| last.began), "timed a pass");
    let change = state.unlocked(|| spread(&pass, shortage));
    with_region(state, id, |region, residency| region.conclude_review(residency, &pass, change))
}
