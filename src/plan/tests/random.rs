//! Random layouts and orders give valid plans.

use fastrand::Rng;

use super::models::{Model, PAGE};
use crate::plan::{Order, Placement, Plan, Problem, SourceKind, TooSmall, Weight, plan, seconds};

fn random_model(rng: &mut Rng) -> Model {
    let mut end = 0;
    let largest = [PAGE / 3, 3 * PAGE, 30 * PAGE][rng.usize(..3)];
    let mut weights: Vec<_> = (0..rng.usize(..60))
        .map(|_| {
            let offset = end + if rng.u8(..4) == 0 { rng.usize(..3 * PAGE) } else { 0 };
            let size = [0, 10 * largest, rng.usize(..largest)][rng.usize(..30).min(2)];
            end = offset + size;
            Weight { offset, size, source: [SourceKind::Locked, SourceKind::File][rng.usize(..2)] }
        })
        .collect();
    if rng.bool() {
        rng.shuffle(&mut weights);
    }
    let count = weights.len();
    let order = match rng.u8(..5) {
        _ if count == 0 => Order::default(),
        0 => (0..count).map(|id| [id]).collect(),
        1 => (0..count).chain((0..count).rev()).map(|id| [id]).collect(),
        2 => (0..count).filter(|_| rng.bool()).map(|id| [id]).collect(),
        _ => {
            (0..rng.usize(..80)).map(|_| (0..rng.usize(..4)).map(|_| rng.usize(..count)).collect::<Vec<_>>()).collect()
        }
    };
    Model { weights, order }
}

fn assert_valid(model: &Model, problem: &Problem, plan: &Plan) {
    let ids = 0..model.weights.len();
    let mut used = vec![false; ids.clone().map(|id| model.pages(id).end).max().unwrap_or(0)];
    ids.clone().flat_map(|id| model.pages(id)).for_each(|page| used[page] = true);
    assert_eq!(plan.pages.iter().map(|&placement| placement != Placement::Unused).collect::<Vec<_>>(), used);
    assert!((plan.resident_pages() + plan.ring_pages) * PAGE + problem.activation_bytes <= problem.budget);

    assert!(plan.segments().all(|steps| !steps.is_empty()));
    assert_eq!(plan.segment_ends.last().copied().unwrap_or(0), model.order.len());
    assert!(model.loads(plan).into_iter().all(|ids| model.fit_together(plan, ids)));
    for id in ids {
        assert!(model.fit_together(plan, [id]));
        assert!(model.streamed_pages(plan, id).windows(2).all(|pair| pair[0] + 1 == pair[1]), "weight {id} is split");
    }

    let room = (problem.budget - problem.activation_bytes) / PAGE;
    if used.iter().filter(|&&used| used).count() <= room {
        assert_eq!((plan.ring_pages, plan.estimate.streamed_bytes), (0, 0));
    } else if problem.least_ring_pages <= room {
        assert!(plan.ring_pages >= problem.least_ring_pages);
    }
    assert_eq!(seconds(problem, plan), plan.estimate.seconds);
    assert!(plan.estimate.seconds >= 0.999 * plan.estimate.streamed_bytes as f64 / problem.link_bytes_per_second);
}

#[test]
fn random_problems_get_valid_plans_from_the_least_budget_up() {
    for seed in 0..1500 {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let model = random_model(rng);
        let step_seconds: Vec<_> = model.order.steps().map(|_| rng.f64() * 1e-3).collect();
        let problem = Problem {
            activation_bytes: rng.usize(1..3 * PAGE),
            least_ring_pages: if rng.bool() { 0 } else { rng.usize(..40) },
            compute_seconds: if rng.bool() { 0.0 } else { rng.f64() * 0.02 },
            step_seconds: if rng.bool() { &[] } else { &step_seconds },
            ..model.problem(0)
        };
        let TooSmall { least_budget } = plan(&problem).unwrap_err();
        assert_eq!(plan(&Problem { budget: least_budget - 1, ..problem }), Err(TooSmall { least_budget }));
        for extra in [0, rng.usize(..8 * PAGE), rng.usize(..=model.bytes())] {
            let problem = Problem { budget: least_budget + extra, ..problem };
            let plan = plan(&problem).unwrap();
            assert_eq!(plan.estimate.least_budget, least_budget);
            assert_valid(&model, &problem, &plan);
        }
    }
}
