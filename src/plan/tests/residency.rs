//! Which pages stay.

use super::models::{MIB, Model, PAGE};
use crate::plan::{Problem, plan};

fn equal_weights() -> Model {
    Model::packed(0, [20 * PAGE; 40])
}

#[test]
fn tied_weights_stay() {
    let model = Model { order: (0..40).chain([0]).map(|id| [id]).collect(), ..equal_weights() };
    assert!(model.streamed_pages(&plan(&model.problem(300 * PAGE)).unwrap(), 0).is_empty());
}

#[test]
fn weights_that_the_order_omits_stream_first() {
    let model = Model { order: (0..40).step_by(2).map(|id| [id]).collect(), ..equal_weights() };
    assert_eq!(plan(&model.problem(420 * PAGE)).unwrap().estimate.streamed_bytes, 0);
}

#[test]
fn outsize_weights_do_not_set_the_ring() {
    let mut model = Model::llama();
    assert!(plan(&model.problem(model.bytes() / 2)).unwrap().estimate.ring_bytes < 300 * MIB);
    model.order = model.order.steps().skip(1).collect();
    assert!(plan(&model.problem(model.bytes() / 2)).unwrap().estimate.ring_bytes < 300 * MIB);
}

#[test]
fn slow_steps_stream_more() {
    let model = equal_weights();
    let step_seconds = [[3e-4; 20], [1e-4; 20]].concat();
    let plan = plan(&Problem { step_seconds: &step_seconds, ..model.problem(600 * PAGE) }).unwrap();
    let streamed = |first| (first..first + 20).map(|id| model.streamed_pages(&plan, id).len()).sum::<usize>();
    assert!(streamed(0) > 2 * streamed(20));
}

#[test]
fn a_backward_pass_overlaps_as_the_forward_one_does() {
    let model = Model { order: (0..160).chain((0..160).rev()).map(|id| [id]).collect(), ..Model::forty_blocks(512) };
    let plan = plan(&Problem { compute_seconds: 0.3, ..model.problem(4812 * MIB) }).unwrap();
    assert!(model.can_always_prefetch(&plan));
    assert!(plan.estimate.seconds < 0.303, "{:?}", plan.estimate);
}
