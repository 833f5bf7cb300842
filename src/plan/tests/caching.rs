//! What is planned again, and what is not.

use std::sync::Arc;

use super::models::{Model, PAGE};
use crate::plan::cache::CAPACITY;
use crate::plan::{Order, PlanCache, Problem, TooSmall};

#[test]
fn alternating_passes_are_planned_once_each() {
    let model = Model::packed(0, [4 * PAGE; 20]);
    let shorter: Order = model.order.steps().skip(5).collect();
    let problems = [model.problem(40 * PAGE), Problem { order: &shorter, ..model.problem(40 * PAGE) }];
    let mut cache = PlanCache::default();
    let plans: Vec<_> = (0..10).map(|pass| cache.plan(&problems[pass % 2]).unwrap()).collect();
    assert_eq!(cache.plans_made(), 2);
    assert!(Arc::ptr_eq(&plans[0], &plans[8]) && plans[0] != plans[1]);
}

#[test]
fn every_input_but_the_link_speed_makes_a_new_plan() {
    let model = Model::packed(0, [4 * PAGE; 20]);
    let base = model.problem(40 * PAGE);
    let mut cache = PlanCache::default();
    let mut plans_after = |problem| cache.plan(&problem).map(|_| cache.plans_made());
    assert_eq!(plans_after(base), Ok(1));
    assert_eq!(plans_after(Problem { link_bytes_per_second: 1e9, ..base }), Ok(1));
    assert_eq!(plans_after(Problem { budget: 30 * PAGE, ..base }), Ok(2));
    assert_eq!(plans_after(Problem { activation_bytes: PAGE, ..base }), Ok(3));
    assert_eq!(plans_after(Problem { least_ring_pages: 9, ..base }), Ok(4));
    assert_eq!(plans_after(Problem { compute_seconds: 1.0, ..base }), Ok(5));
    assert_eq!(plans_after(Problem { step_seconds: &[1.0; 20], ..base }), Ok(6));
    assert_eq!(plans_after(Problem { page_size: 2 * PAGE, ..base }), Ok(7));
    assert_eq!(plans_after(Problem { budget: PAGE, ..base }), Err(TooSmall { least_budget: 4 * PAGE }));
    cache.clear();
    assert_eq!(cache.plan(&base).map(|_| cache.plans_made()), Ok(8));
}

#[test]
fn the_plan_used_longest_ago_is_dropped() {
    let model = Model::packed(0, [PAGE; 40]);
    let mut cache = PlanCache::default();
    let mut is_cached = |pages| {
        let before = cache.plans_made();
        cache.plan(&model.problem(pages * PAGE)).unwrap();
        cache.plans_made() == before
    };
    assert!((1..=CAPACITY).all(|pages| !is_cached(pages)));
    assert_eq!([1, CAPACITY + 1, 1, 2].map(is_cached), [true, false, true, false]);
}
