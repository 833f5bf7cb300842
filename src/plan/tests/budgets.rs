//! What the budget must hold, and what happens as it changes.

use super::models::{MIB, Model, PAGE};
use crate::plan::{Order, Placement, Plan, Problem, TooSmall, plan};

#[test]
fn a_model_that_fits_is_resident_and_has_no_ring() {
    let model = Model::packed(2 * PAGE, [PAGE, PAGE / 2]);
    let plan = plan(&Problem { least_ring_pages: 1, ..model.problem(2 * PAGE) }).unwrap();
    assert_eq!(plan.pages, [Placement::Unused, Placement::Unused, Placement::Resident, Placement::Resident]);
    assert_eq!((plan.ring_pages, plan.segment_ends), (0, vec![2]));
}

#[test]
fn no_weights_need_no_budget() {
    assert_eq!(plan(&Model::packed(0, []).problem(0)), Ok(Plan::default()));
}

#[test]
fn without_an_order_every_weight_can_still_be_loaded() {
    let model = Model { order: Order::default(), ..Model::forty_blocks(512) };
    let plan = plan(&model.problem(4320 * MIB)).unwrap();
    assert!(plan.segment_ends.is_empty());
    assert!(plan.ring_pages <= 37);
    assert!((0..160).all(|id| model.fit_together(&plan, [id])));
}

#[test]
fn a_budget_below_the_largest_step_is_refused_with_the_least_that_works() {
    let model = Model { order: [&[0][..], &[1, 2], &[3]].into_iter().collect(), ..Model::forty_blocks(0) };
    let with_budget = |budget| plan(&Problem { activation_bytes: 5 * MIB, ..model.problem(budget) });
    let least_budget = (18 + 72 + 5) * MIB;
    for budget in [0, least_budget - PAGE, least_budget - 1] {
        assert_eq!(with_budget(budget), Err(TooSmall { least_budget }));
    }
    assert!(model.fit_together(&with_budget(least_budget).unwrap(), [1, 2]));
}

#[test]
fn the_least_budget_allows_for_pages_that_meet_in_pairs() {
    let model = Model { order: [[0, 1], [1, 2], [2, 0]].into_iter().collect(), ..Model::packed(0, [PAGE; 3]) };
    assert_eq!(plan(&model.problem(2 * PAGE)), Err(TooSmall { least_budget: 3 * PAGE }));
}

#[test]
fn activations_come_out_of_the_budget() {
    let model = Model::forty_blocks(0);
    let beside_activations = plan(&Problem { activation_bytes: 1000 * MIB, ..model.problem(5000 * MIB) }).unwrap();
    assert_eq!(beside_activations.pages, plan(&model.problem(4000 * MIB)).unwrap().pages);
    assert_eq!(beside_activations.estimate.resident_bytes + beside_activations.estimate.ring_bytes, 4000 * MIB);
}

#[test]
fn there_is_room_to_prefetch_as_soon_as_two_steps_fit() {
    let model = Model::forty_blocks(0);
    for budget in (144..400).step_by(6).chain((400..8640).step_by(206)) {
        assert!(model.can_always_prefetch(&plan(&model.problem(budget * MIB)).unwrap()), "{budget} MiB");
    }
}

#[test]
fn small_weights_are_merged_but_not_up_to_the_budget() {
    let model = Model::packed(0, [MIB / 2; 4000]);
    let plan = plan(&model.problem(1000 * MIB)).unwrap();
    assert!((10..200).contains(&model.loads(&plan).len()));
    assert!(plan.estimate.ring_bytes < 150 * MIB);
    assert!(model.can_always_prefetch(&plan));
}

#[test]
fn a_wish_for_a_larger_ring_is_met_if_it_can_be() {
    let model = Model::forty_blocks(0);
    let ring = |least_ring_pages| plan(&Problem { least_ring_pages, ..model.problem(2000 * PAGE) }).unwrap().ring_pages;
    assert!(ring(0) < 100);
    assert_eq!([ring(500), ring(2000), ring(2001)], [500, 2000, ring(0)]);
}

#[test]
fn a_shrinking_budget_seldom_makes_pages_resident() {
    for model in [Model::forty_blocks(0), Model::llama()] {
        let plans: Vec<_> = (0..100).map(|cut| plan(&model.problem((5600 - 16 * cut) * MIB)).unwrap()).collect();
        let loaded = |pair: &[Plan]| {
            let pages = pair[0].pages.iter().zip(&pair[1].pages);
            pages.filter(|&(old, new)| old.slot().is_some() && *new == Placement::Resident).count()
        };
        let upheavals = plans.windows(2).filter(|pair| loaded(pair) > 32).count();
        assert!(upheavals <= 2, "{upheavals}");
    }
}
