//! Lets a region choose which of its weights miss.

use std::ops::Range;

use super::regions::{RegionHandle, find};
use crate::clients::region::Review;
use crate::device::Locked;
use crate::error::Result;
use crate::plan::spread::{Shortage, spread};
use crate::residency::{Reach, Step, Terms};

/// Call before a fault. It lets the lock go while it plans.
pub(super) fn review(state: &mut Locked, handle: RegionHandle, range: &Range<usize>) -> Result<()> {
    let (residency, region) = find(state, handle)?;
    let (pass, buffer_bytes) = match region.review(residency, range) {
        Some(Review::Plan(pass, buffer_bytes)) => (pass, buffer_bytes),
        Some(Review::GoBack(layout)) => {
            tracing::debug!("the spread misses were no faster");
            region.adopt(residency, layout);
            return Ok(());
        }
        None => return Ok(()),
    };
    let (lacking, grain) = (region.lacking_for(residency, &pass), residency.arena.small_page());
    let room = residency.room().soft.saturating_add_unsigned(residency.pooled_bytes());
    let outranked = Terms::quietly(Reach::Below { owner: handle.0, own_from: usize::MAX });
    let spare = room.saturating_add_unsigned(state.available(&[Step::Weights], outranked, lacking));
    let shortage = Shortage { bytes: lacking.saturating_add_signed(-spare), buffer_bytes, grain };
    let holes = state.unlocked(|| spread(&pass, shortage));
    let seconds = pass.last().map(|last| last.began);
    tracing::debug!(?shortage, seconds, holes = holes.as_ref().map(Vec::len), "timed a pass");
    let (residency, region) = find(state, handle)?;
    region.conclude_review(residency, &pass, holes);
    Ok(())
}
