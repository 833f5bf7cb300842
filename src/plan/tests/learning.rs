//! Learning the order from a stream of steps.

use fastrand::Rng;

use crate::plan::history::MOST_STEPS;
use crate::plan::{History, cycles};

/// Each order that is returned, after how many steps. A step is one weight here.
fn learn(ids: &[usize]) -> Vec<(usize, Vec<usize>)> {
    let mut history = History::default();
    let push = |(seen, &id)| Some((seen, history.push(&[id])?.steps().flatten().copied().collect()));
    (1..).zip(ids).filter_map(push).collect()
}

fn run(ids: std::ops::Range<usize>) -> Vec<usize> {
    ids.collect()
}

fn assert_settles_on(ids: &[usize], cycle: &[usize], most_orders: usize) {
    let orders = learn(ids);
    assert!(orders.len() <= most_orders, "{orders:?}");
    let (seen, last) = orders.last().unwrap();
    assert!(last.len() == cycle.len() && last.repeat(2).windows(cycle.len()).any(|turn| turn == cycle), "{orders:?}");
    assert!(*seen < ids.len() / 2);
}

#[test]
fn a_steady_pass_is_returned_once_and_early() {
    let tied = [run(0..30), vec![0]].concat();
    let forward_and_back = (0..30).chain((0..30).rev()).collect();
    for pass in [vec![7], run(0..2), run(0..3), run(0..500), tied, forward_and_back] {
        assert_eq!(learn(&pass.repeat(50)), [(pass.len() + 4, pass)]);
    }
}

#[test]
fn steps_keep_their_weights() {
    let pass = [&[3, 1][..], &[], &[1]];
    let mut history = History::default();
    let orders: Vec<_> = pass.repeat(9).into_iter().filter_map(|step| history.push(step)).collect();
    assert_eq!(orders, [pass.into_iter().collect()]);
}

#[test]
fn a_prefix_that_runs_once_is_left_out() {
    assert_eq!(learn(&[run(100..180), run(0..30).repeat(20)].concat()), [(114, run(0..30))]);
}

#[test]
fn prompts_of_any_length_keep_the_decoder_loop() {
    let mut rng = Rng::with_seed(1);
    let ids: Vec<_> = (0..200).flat_map(|_| [run(100..180), run(0..30).repeat(rng.usize(10..60))].concat()).collect();
    assert_settles_on(&ids, &run(0..30), 1);
}

#[test]
fn a_layer_that_repeats_within_the_pass_misleads_only_at_first() {
    let pass = [run(0..5), run(5..11).repeat(12), run(11..14)].concat();
    assert_settles_on(&pass.repeat(100), &pass, 2);
}

#[test]
fn alternating_passes_settle_on_the_combined_cycle() {
    let first = run(0..40);
    for second in [run(40..90), [run(0..20), run(25..40)].concat(), [run(0..39), vec![77]].concat()] {
        for repeats in [1, 2, 5] {
            let cycle = [first.repeat(repeats), second.clone()].concat();
            assert_settles_on(&cycle.repeat(100), &cycle, 3);
        }
    }
}

#[test]
fn a_new_order_is_followed_within_a_few_passes() {
    let orders = learn(&[run(0..40).repeat(1000), run(50..90).repeat(5)].concat());
    assert_eq!(orders.into_iter().map(|(_, order)| order).collect::<Vec<_>>(), [run(0..40), run(50..90)]);
}

#[test]
fn an_interrupted_pass_changes_nothing() {
    assert_eq!(learn(&[run(0..40).repeat(3), run(0..17), run(0..40).repeat(30)].concat()).len(), 1);
}

#[test]
fn a_mixture_of_experts_settles_on_the_steps_that_recur() {
    for (seed, dense_steps) in [(1, 1), (2, 2), (3, 6), (4, 6)] {
        let mut rng = Rng::with_seed(seed);
        let dense = |layer: usize| run(100 * layer..100 * layer + dense_steps);
        let layer = |layer| [dense(layer), rng.choose_multiple(100 * layer + 10..100 * layer + 26, 2)].concat();
        let ids: Vec<_> = (0..12).cycle().take(12 * 500).flat_map(layer).collect();
        assert_settles_on(&ids, &(0..12).flat_map(dense).collect::<Vec<_>>(), 2);
    }
}

#[test]
fn changes_of_mind_back_off() {
    let mut rng = Rng::with_seed(1);
    let ids: Vec<_> =
        (0..2000).flat_map(|turn| run(turn % 2 * 20..turn % 2 * 20 + 20).repeat(rng.usize(8..16))).collect();
    let changes = learn(&ids).len();
    assert!((2..12).contains(&changes), "{changes}");
}

#[test]
fn learning_goes_on_after_the_window_has_filled() {
    let ids = [run(100..MOST_STEPS + 200), run(0..30).repeat(2)].concat();
    assert_eq!(learn(&ids), [(MOST_STEPS + 134, run(0..30))]);
}

#[test]
fn rotations_and_periods_agree_with_brute_force() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..5000 {
        let items: Vec<_> = (0..rng.usize(1..14)).map(|_| rng.u64(..2)).collect();
        let count = items.len();
        let rotated = |start: usize| [&items[start..], &items[..start]].concat();
        assert_eq!(Some(rotated(cycles::least_rotation(&items))), (0..count).map(rotated).min());

        let covered = |period| period + (period..count).rev().take_while(|&at| items[at] == items[at - period]).count();
        let periods = (1..count).rev().filter(|&period| covered(period) >= (2 * period).max(count / 2));
        assert_eq!(cycles::final_period(&items, 2), periods.max_by_key(|&period| covered(period)));
    }
}
