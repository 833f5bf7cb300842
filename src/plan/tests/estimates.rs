//! Whether a model fits and how fast it runs, before anything is loaded.

use super::models::{LINK, MIB, Model, PAGE};
use crate::plan::timings::{COPY_SECONDS, UNTIMED_SEGMENT_SECONDS};
use crate::plan::{Placement, Plan, Problem, SourceKind, plan, seconds};

const ONE_LOAD: f64 = PAGE as f64 / LINK + COPY_SECONDS + UNTIMED_SEGMENT_SECONDS;

fn assert_close(seconds: f64, expected: f64) {
    assert!((seconds / expected - 1.0).abs() < 1e-9, "{seconds} is not {expected}");
}

/// Four weights of one page each, a segment apiece.
fn seconds_on_slots(slots: [usize; 4], compute_seconds: f64) -> f64 {
    let model = Model::packed(0, [PAGE; 4]);
    let pages = slots.map(Placement::Ring).to_vec();
    let plan = Plan { pages, ring_pages: 4, segment_ends: vec![1, 2, 3, 4], ..Plan::default() };
    seconds(&Problem { compute_seconds, ..model.problem(0) }, &plan)
}

#[test]
fn one_slot_takes_turns_and_two_overlap() {
    assert_close(seconds_on_slots([0; 4], 1e-3), 1e-3 + 4.0 * ONE_LOAD);
    assert_close(seconds_on_slots([0, 1, 0, 1], 1e-3), 1e-3);
    assert_close(seconds_on_slots([0, 1, 0, 1], 1e-5), 4.0 * ONE_LOAD);
}

#[test]
fn a_page_that_keeps_its_slot_is_not_copied_again() {
    assert_close(seconds_on_slots([0, 1, 0, 2], 0.0), 2.0 * ONE_LOAD);
}

#[test]
fn memory_is_charged_where_the_sources_are() {
    let estimate = |source| {
        let mut model = Model::forty_blocks(0);
        model.weights.iter_mut().for_each(|weight| weight.source = source);
        plan(&model.problem(4320 * MIB)).unwrap().estimate
    };
    let [locked, file] = [SourceKind::Locked, SourceKind::File].map(estimate);
    assert_eq!((locked.host_bytes, locked.page_cache_bytes), (8640 * MIB, 0));
    assert_eq!((file.host_bytes, file.page_cache_bytes), (0, file.streamed_bytes));
    assert_eq!(file.streamed_bytes + file.resident_bytes, 8640 * MIB);
}

#[test]
fn only_the_bytes_of_weights_are_copied() {
    let mut model = Model::packed(0, [PAGE; 4]);
    model.weights.iter_mut().for_each(|weight| weight.size = 1000);
    assert_eq!(plan(&model.problem(PAGE)).unwrap().estimate.streamed_bytes, 4000);
}

#[test]
fn timings_that_make_no_sense_count_as_unknown() {
    let model = Model::forty_blocks(0);
    let unknown = model.problem(4000 * MIB);
    for nonsense in [f64::NAN, f64::INFINITY, -1.0] {
        assert_eq!(
            plan(&Problem { compute_seconds: nonsense, step_seconds: &[nonsense; 160], ..unknown }),
            plan(&unknown)
        );
        assert!(plan(&Problem { link_bytes_per_second: nonsense, ..unknown }).unwrap().estimate.seconds.is_normal());
    }
    assert_eq!(plan(&Problem { step_seconds: &[1.0; 3], ..unknown }), plan(&unknown));
}
