//! Simulated speed against the limit: the larger of compute and the time to copy what does not fit.

use super::models::{LINK, MIB, Model};
use crate::plan::{Problem, plan, seconds};

/// Plans knowing each step's time, only their sum, and nothing. Returns the worst of the three under the true times.
fn worst_ratio(model: &Model, budget: usize, step_seconds: &[f64]) -> f64 {
    let compute_seconds: f64 = step_seconds.iter().sum();
    let limit = compute_seconds.max((model.bytes() - budget) as f64 / LINK);
    let blind = model.problem(budget);
    let truth = Problem { step_seconds, ..blind };
    let ratios = [truth, Problem { compute_seconds, ..blind }, blind].map(|known| {
        let plan = plan(&known).unwrap();
        assert!(model.can_always_prefetch(&plan));
        seconds(&truth, &plan) / limit
    });
    println!("{} MiB, {:.0} ms of compute: {ratios:.3?}", budget / MIB, compute_seconds * 1e3);
    assert!(ratios.iter().all(|&ratio| ratio > 0.999), "faster than the limit");
    ratios.into_iter().fold(0.0, f64::max)
}

#[test]
fn forty_blocks_run_close_to_the_limit() {
    for (compute_seconds, bound) in [(0.016, 1.035), (0.073, 1.035), (0.174, 1.001)] {
        for (offset, attention) in [(0, 0.2), (0, 0.33), (4096, 0.33)] {
            let mut block = [54.0, 18.0, 72.0, 72.0].map(|size| (1.0 - attention) * size / 216.0);
            block[0] += attention;
            let step_seconds = block.map(|fraction| fraction * compute_seconds / 40.0).repeat(40);
            assert!(worst_ratio(&Model::forty_blocks(offset), 4812 * MIB, &step_seconds) < bound);
        }
    }
}

#[test]
fn llama_at_twice_the_budget_runs_close_to_the_limit() {
    let model = Model::llama();
    // Decoding, a prompt whose compute equals its copies, and a long prompt.
    for (compute_seconds, bound) in [(0.008, 1.025), (0.146, 1.16), (0.3, 1.01)] {
        let seconds_per_byte = compute_seconds / (model.bytes() - model.weights[0].size) as f64;
        let mut step_seconds: Vec<_> =
            model.weights.iter().map(|weight| weight.size as f64 * seconds_per_byte).collect();
        // The embedding is only looked up.
        step_seconds[0] = 0.0;
        assert!(worst_ratio(&model, model.bytes() / 2, &step_seconds) < bound);
    }
}

#[test]
fn one_step_that_takes_nearly_all_of_a_short_pass_does_not_swell_the_ring() {
    let mut step_seconds = vec![1e-7; 160];
    step_seconds[159] = 2e-4;
    assert!(worst_ratio(&Model::forty_blocks(0), 4812 * MIB, &step_seconds) < 1.04);
}
