//! A model of the program, which follows its streams and shares no code with the planner.

use std::ops::Range;

use super::*;
use crate::size::MIB;

const GRAIN: usize = 2 * MIB;
const LINK: f64 = 55e9;
/// MiB and milliseconds.
type Block = &'static [(usize, f64)];
const DOUBLE: Block = &[
    (108, 0.03),
    (108, 0.08),
    (54, 0.5),
    (54, 1.1),
    (18, 0.2),
    (72, 0.45),
    (72, 0.4),
    (18, 0.04),
    (72, 0.07),
    (72, 0.07),
];
const SINGLE: Block = &[(54, 0.1), (126, 2.7), (90, 0.7)];
const VIDEO: Block = &[
    (50, 0.5),
    (50, 0.5),
    (50, 2.3),
    (50, 0.55),
    (50, 0.4),
    (50, 0.06),
    (50, 0.3),
    (50, 0.55),
    (135, 1.2),
    (135, 1.3),
];

struct Program {
    /// Each step's weights, with their compute.
    steps: Vec<Vec<(Range<usize>, f64)>>,
    link: f64,
    seconds_per_miss: f64,
}

impl Program {
    /// The largest weights get the lowest addresses, as in ComfyUI.
    fn new(blocks: &[Block], by_block: bool) -> Self {
        let sizes: Vec<_> = blocks.iter().copied().flatten().map(|(size, _)| size * MIB + 6144).collect();
        let start_of = |at: usize| -> usize {
            (0..sizes.len()).filter(|other| (sizes[at], *other) < (sizes[*other], at)).map(|other| sizes[other]).sum()
        };
        let mut ranges = (0..sizes.len()).map(|at| start_of(at)..start_of(at) + sizes[at]);
        let mut steps = Vec::new();
        for block in blocks {
            let weights: Vec<_> = block.iter().map(|(_, time)| (ranges.next().unwrap(), time / 1e3)).collect();
            steps.extend(weights.chunks(if by_block { block.len() } else { 1 }).map(<[_]>::to_vec));
        }
        Self { steps, link: LINK, seconds_per_miss: 0.0 }
    }

    fn flux(by_block: bool) -> Self {
        Self::new(&[[DOUBLE; 6].as_slice(), &[SINGLE; 12]].concat(), by_block)
    }

    fn bytes(&self) -> usize {
        self.steps.iter().flatten().map(|(range, _)| range.len()).sum()
    }

    fn run(&self, holes: &[Range<usize>]) -> (Vec<TimedStep>, f64) {
        let (mut now, mut link_free, mut buffer_free) = (0.0f64, 0.0f64, 0.0);
        let is_out = |range: &Range<usize>| holes.iter().any(|hole| hole.start < range.end && range.start < hole.end);
        let timed = |weights: &Vec<(Range<usize>, f64)>| {
            let (misses, hits) = weights.iter().map(|(range, _)| range.clone()).partition(is_out);
            let mut step = TimedStep { hits, misses, reached: now, began: now };
            if let bytes @ 1.. = step.missed_bytes() {
                link_free = link_free.max(std::mem::replace(&mut buffer_free, now)) + bytes as f64 / self.link;
                step.began = now.max(link_free) + step.misses.len() as f64 * self.seconds_per_miss;
            }
            now = step.began + weights.iter().map(|(_, seconds)| seconds).sum::<f64>();
            step
        };
        (self.steps.iter().map(timed).collect(), now)
    }

    /// The time with only the first `room` bytes resident, and after as many changes as are offered.
    fn before_and_after(&self, room: usize) -> (f64, f64) {
        let (mut pass, before) = self.run(std::slice::from_ref(&(room..usize::MAX)));
        let (mut buffer, mut after) = (buffer_bytes(&pass), before);
        // For the weights and the buffers together.
        let memory = room + 2 * buffer;
        for round in 0.. {
            let shortage = Shortage { bytes: self.bytes() + 2 * buffer - memory, buffer_bytes: buffer, grain: GRAIN };
            let Some(Change { holes, when }) = spread(&pass, shortage) else { break };
            (pass, after) = self.run(&holes);
            buffer = buffer_bytes(&pass).max(if when == When::Now { buffer } else { 0 });
            let saved: usize = holes.iter().map(ExactSizeIterator::len).sum();
            assert!(self.bytes() - saved + 2 * buffer <= memory && round < 2, "{saved} saved in round {round}");
            assert!(holes.windows(2).all(|pair| pair[0].end < pair[1].start));
            assert!(holes.iter().all(|hole| !hole.is_empty() && (hole.start | hole.end).is_multiple_of(GRAIN)));
        }
        (before, after)
    }
}

#[test]
fn misses_move_to_where_compute_hides_them() {
    let video = |by_block| Program::new(&[VIDEO; 10], by_block);
    let cases = [
        (Program::flux(false), 4300, 1.3),
        (Program::flux(false), 2250, 1.04),
        (Program::flux(true), 4300, 1.4),
        (Program::flux(true), 1100, 1.08),
        (video(false), 4300, 1.25),
        (video(false), 2250, 1.1),
        (video(true), 4300, 1.0),
        (video(true), 1100, 1.0),
    ];
    for (program, room, least_speed_up) in cases {
        let (before, after) = program.before_and_after(room * MIB);
        assert!(after * least_speed_up <= before, "in {room} MiB: {before} and then {after}");
    }
}

#[test]
fn no_link_and_no_room_makes_a_pass_slower() {
    for (link, by_block) in [3e9, 12e9, 25e9, 55e9, 400e9].into_iter().flat_map(|link| [(link, false), (link, true)]) {
        for room in (500..7000).step_by(700) {
            let (before, after) = Program { link, ..Program::flux(by_block) }.before_and_after(room * MIB);
            assert!(after <= before * 1.01, "{link} B/s, {room} MiB, {by_block}: {before} and then {after}");
        }
    }
}

#[test]
fn a_slow_host_is_not_taken_for_a_slow_link() {
    let mut program = Program { seconds_per_miss: 300e-6, ..Program::new(&[VIDEO; 10], false) };
    program.steps.iter_mut().flatten().for_each(|(_, seconds)| *seconds = 8.0 * seconds.max(1e-3));
    let (before, after) = program.before_and_after(4300 * MIB);
    assert_eq!(before, after);
}

#[test]
fn a_weight_that_is_used_twice_never_misses() {
    let mut program = Program::flux(false);
    let shared: Vec<_> = program.steps.iter().filter(|step| step[0].0.len() / MIB == 126).cloned().collect();
    program.steps.extend(shared.clone());
    let (pass, _) = program.run(std::slice::from_ref(&(4300 * MIB..usize::MAX)));
    let shortage = Shortage { bytes: 1500 * MIB, buffer_bytes: 126 * MIB, grain: GRAIN };
    let (pass, _) = program.run(&spread(&pass, shortage).unwrap().holes);
    assert!(pass.iter().flat_map(|step| &step.misses).all(|miss| shared.iter().all(|step| step[0].0 != *miss)));
}

#[test]
fn a_pass_that_never_waits_changes_nothing_unless_everything_fits() {
    let program = Program { link: f64::INFINITY, ..Program::flux(false) };
    let (pass, _) = program.run(std::slice::from_ref(&(4300 * MIB..usize::MAX)));
    let shortage = Shortage { bytes: 2900 * MIB, buffer_bytes: 72 * MIB, grain: GRAIN };
    assert_eq!(spread(&pass, shortage), None);
    assert_eq!(spread(&pass, Shortage { bytes: 0, ..shortage }), Some(Change { holes: Vec::new(), when: When::Now }));
}
