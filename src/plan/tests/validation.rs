//! Flawed plans are caught.

use super::models::{Model, PAGE};
use crate::plan::layout::Layout;
use crate::plan::search::validate_or_unmerge;
use crate::plan::validate::{Flaw, Prefetch, check};
use crate::plan::{Placement, Plan};

fn on_slots(slots: [usize; 4], ring_pages: usize, segment_ends: &[usize]) -> Plan {
    let pages = slots.map(Placement::Ring).to_vec();
    Plan { pages, ring_pages, segment_ends: segment_ends.to_vec(), ..Plan::default() }
}

#[test]
fn each_flaw_has_its_name() {
    let model = Model::packed(0, [PAGE; 4]);
    let layout = Layout::new(&model.problem(3 * PAGE));
    let check = |slots, ring_pages, ends: &[usize]| check(&layout, &on_slots(slots, ring_pages, ends));
    assert_eq!(check([0, 1, 0, 1], 2, &[1, 2, 3, 4]), Ok(Prefetch::Always));
    assert_eq!(check([0, 1, 2, 0], 3, &[1, 2, 3, 4]), Ok(Prefetch::Cramped));
    assert_eq!(check([0, 1, 0, 2], 2, &[1, 2, 3, 4]), Err(Flaw::Misplaced));
    assert_eq!(check([0, 1, 2, 3], 4, &[1, 2, 3, 4]), Err(Flaw::OverBudget));
    assert_eq!(check([0, 1, 0, 1], 2, &[1, 2, 3]), Err(Flaw::SegmentsOutOfOrder));
    assert_eq!(check([0, 1, 0, 1], 2, &[3, 4]), Err(Flaw::SlotClash));
    assert_eq!(check([0, 1, 0, 1], 2, &[2, 4]), Err(Flaw::MergedTooFar));
}

#[test]
fn a_plan_that_was_merged_too_far_falls_back_to_the_unmerged_one() {
    let model = Model::packed(0, [PAGE; 4]);
    let mut plan = on_slots([0, 1, 0, 1], 2, &[2, 4]);
    assert_eq!(validate_or_unmerge(&Layout::new(&model.problem(2 * PAGE)), &mut plan), Some(Prefetch::Always));
    assert_eq!(plan.segment_ends, [1, 2, 3, 4]);
}

#[test]
fn unmerging_cannot_save_a_clash_within_a_step() {
    let model = Model::packed(0, [2 * PAGE; 2]);
    let mut plan = on_slots([0, 0, 1, 1], 2, &[2]);
    assert_eq!(validate_or_unmerge(&Layout::new(&model.problem(2 * PAGE)), &mut plan), None);
}
