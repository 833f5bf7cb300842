//! Works out, from the times of one pass, how fast the link is and how long each step computes.

use std::ops::Range;

use super::input::TimedStep;

const BISECTIONS: usize = 24;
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
        let (mut profile, last) = (Self { steps: steps.collect(), seconds_per_byte: 0.0 }, pass.last()?);
        let seconds = profile.compute_seconds() + waited;
        let bytes: usize = pass.iter().map(TimedStep::missed_bytes).sum();
        if bytes == 0 || profile.present_seconds() >= seconds {
            return None;
        }
        // The link's speed is the one that explains the waits. At the slowest, it was busy throughout.
        let mut bounds = [0.0, last.began / bytes as f64];
        for _ in 0..BISECTIONS {
            profile.seconds_per_byte = f64::midpoint(bounds[0], bounds[1]);
            bounds[usize::from(profile.present_seconds() > seconds)] = profile.seconds_per_byte;
        }
        Some(profile)
    }

    fn compute_seconds(&self) -> f64 {
        self.steps.last().map_or(0.0, |last| last.start)
    }

    /// The time of a pass with the misses that this one had.
    pub fn present_seconds(&self) -> f64 {
        self.seconds(self.steps.iter().map(|step| step.missed).enumerate())
    }

    /// What a step's misses add to the pass, if the miss before them began at `after`.
    pub fn delay(&self, step: usize, missed: Missed, after: f64) -> f64 {
        let wait = missed.bytes as f64 * self.seconds_per_byte - (self.steps[step].start - after);
        wait.max(0.0) + missed.count as f64 * SECONDS_PER_MISS
    }

    /// The time of a pass with these misses, which are in the order of their steps.
    pub fn seconds(&self, misses: impl Iterator<Item = (usize, Missed)>) -> f64 {
        let mut after = 0.0;
        let delay = |(step, missed)| self.delay(step, missed, std::mem::replace(&mut after, self.steps[step].start));
        self.compute_seconds() + misses.filter(|(_, missed)| missed.count > 0).map(delay).sum::<f64>()
    }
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
