//! Checks a plan against the rules that the runtime relies on.

use std::ops::Range;

use super::layout::Layout;
use super::ring::{Ring, cramped, streams};
use super::{Placement, Plan};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// A used page has no place, an unused one has one, or a slot lies outside the ring.
    Misplaced,
    OverBudget,
    SegmentsOutOfOrder,
    /// Two pages that are needed together share a slot.
    SlotClash,
    /// Merging took the room for a prefetch.
    MergedTooFar,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prefetch {
    /// Every segment can load while the one before it is in use.
    Always,
    /// Some neighbouring steps share a slot, even though they are not merged with others.
    Cramped,
}

pub fn check(layout: &Layout, plan: &Plan) -> Result<Prefetch, Flaw> {
    let is_placed = |(placement, steps): (&Placement, &[usize])| {
        (*placement == Placement::Unused) == steps.is_empty()
            && placement.slot().is_none_or(|slot| slot < plan.ring_pages)
    };
    if plan.pages.len() != layout.page_count() || !plan.pages.iter().zip(layout.page_steps.iter()).all(is_placed) {
        return Err(Flaw::Misplaced);
    }
    if plan.resident_pages() + plan.ring_pages > layout.budget_pages {
        return Err(Flaw::OverBudget);
    }
    if plan.segments().any(|steps| steps.is_empty()) || *plan.segment_ends.last().unwrap_or(&0) != layout.pass_steps {
        return Err(Flaw::SegmentsOutOfOrder);
    }
    let mut ring = Ring::new(layout, plan);
    if !plan.segments().chain(layout.stray_steps().map(|step| step..step + 1)).all(|steps| ring.holds(steps)) {
        return Err(Flaw::SlotClash);
    }

    let streaming_steps = |steps: Range<usize>| steps.filter(|&step| streams(layout, &plan.pages, step));
    let loading: Vec<_> = plan.segments().filter(|steps| streaming_steps(steps.clone()).next().is_some()).collect();
    let mut prefetch = Prefetch::Always;
    for (steps, _) in loading.iter().zip(cramped(layout, plan, &loading)).filter(|&(_, cramped)| cramped) {
        if streaming_steps(steps.clone()).count() > 1 {
            return Err(Flaw::MergedTooFar);
        }
        prefetch = Prefetch::Cramped;
    }
    Ok(prefetch)
}
