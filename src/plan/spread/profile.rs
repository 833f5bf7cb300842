//! Works out, from the times of one pass, how fast the link is and how long each step computes.

use std::ops::Range;

use super::input::TimedStep;

/// A shorter wait is the host's work on a miss, and says nothing of the link.
const SHORTEST_WAIT: f64 = 250e-6;
/// What the program spends on a miss beside its copy. It makes a few large misses better than many small ones.
pub const SECONDS_PER_MISS: f64 = 50e-6;

#[derive(Clone, Copy, Debug, Default)]
pub struct Missed {
    pub bytes: usize,
    pub count: usize,
}

pub struct Step {
    /// Those that may be left out.
    pub weights: Vec<Range<usize>>,
    pub missed: Missed,
    /// When it would begin if nothing missed.
    pub start: f64,
}

pub struct Profile {
    pub steps: Vec<Step>,
    pub seconds_per_byte: f64,
}

impl Profile {
    /// `None` if the pass never waited for the link.
    pub fn of(pass: &[TimedStep]) -> Option<Self> {
        let (is_alone, mut waited) = (overlap_test(pass), 0.0);
        let steps = pass.iter().map(|step| {
            let missed = Missed { bytes: step.missed_bytes(), count: step.misses.len() };
            let start = step.reached - waited;
            waited += if missed.count > 0 { step.began - step.reached } else { 0.0 };
            Step { weights: step.weights().filter(|weight| is_alone(weight)).cloned().collect(), missed, start }
        });
        Some(Self { steps: steps.collect(), seconds_per_byte: seconds_per_byte(pass)? })
    }

    /// What a step's misses add to the pass, if the miss before them began at `after`.
    pub fn delay(&self, step: usize, missed: Missed, after: f64) -> f64 {
        let wait = missed.bytes as f64 * self.seconds_per_byte - (self.steps[step].start - after);
        wait.max(0.0) + missed.count as f64 * SECONDS_PER_MISS
    }

    /// The time of a pass with these misses, which are in the order of their steps.
    pub fn seconds(&self, misses: impl Iterator<Item = (usize, Missed)>) -> f64 {
        let (compute, mut after) = (self.steps.last().map_or(0.0, |last| last.start), 0.0);
        let delay = |(step, missed)| self.delay(step, missed, std::mem::replace(&mut after, self.steps[step].start));
        compute + misses.filter(|(_, missed)| missed.count > 0).map(delay).sum::<f64>()
    }
}

/// A copy that was waited for has taken all the time since the miss before it began.
fn seconds_per_byte(pass: &[TimedStep]) -> Option<f64> {
    let (mut seconds, mut bytes, mut after) = (0.0, 0, 0.0);
    for step in pass.iter().filter(|step| !step.misses.is_empty()) {
        if step.began - step.reached > SHORTEST_WAIT {
            (seconds, bytes) = (seconds + step.began - after, bytes + step.missed_bytes());
        }
        after = step.began;
    }
    (bytes > 0).then(|| seconds / bytes as f64)
}

/// Tells whether only one fault of the pass touches a range. Any other would be copied more than once.
fn overlap_test(pass: &[TimedStep]) -> impl Fn(&Range<usize>) -> bool {
    let sorted = |edge: fn(&Range<usize>) -> usize| {
        let mut edges: Vec<_> = pass.iter().flat_map(TimedStep::weights).map(edge).collect();
        edges.sort_unstable();
        edges
    };
    let (starts, ends) = (sorted(|weight| weight.start), sorted(|weight| weight.end));
    move |range| starts.partition_point(|at| *at < range.end) - ends.partition_point(|at| *at <= range.start) == 1
}
