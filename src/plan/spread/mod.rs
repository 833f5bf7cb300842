//! Chooses which of a region's weights should miss, for a program that copies its misses through two buffers in turn.
//!
//! Such a program can begin a miss's copy once it begins to compute with the miss before. So the copy is hidden if the
//! compute between the two takes as long. See `docs/internals/spreading.md`.

mod choice;
mod profile;
#[cfg(test)]
mod tests;

use std::ops::Range;

use profile::Profile;

/// A change uploads many weights again, so it must promise both of these.
const LEAST_SPEED_UP: f64 = 1.04;
const LEAST_SECONDS_SAVED: f64 = 1e-3;

/// Weights that are faulted together, and whose misses are all copied before any of them is used.
#[derive(Clone, Debug, Default)]
pub struct TimedStep {
    pub hits: Vec<Range<usize>>,
    pub misses: Vec<Range<usize>>,
    /// When the device finished the step before, in seconds from the start of the pass.
    pub reached: f64,
    /// When it had the copies, and began to compute.
    pub began: f64,
}

impl TimedStep {
    pub fn weights(&self) -> impl Iterator<Item = &Range<usize>> {
        self.hits.iter().chain(&self.misses)
    }

    pub fn missed_bytes(&self) -> usize {
        self.misses.iter().map(ExactSizeIterator::len).sum()
    }
}

/// What a choice must achieve.
#[derive(Clone, Copy, Debug)]
pub struct Shortage {
    /// By how much the pages under the pass's weights exceed the memory to be had.
    pub bytes: usize,
    /// The size that the program's two buffers have already. Larger ones take memory from the weights.
    pub buffer_bytes: usize,
    /// Memory is saved in aligned multiples of this.
    pub grain: usize,
}

/// The most that the program has copied through one buffer in this pass.
pub fn buffer_bytes(pass: &[TimedStep]) -> usize {
    pass.iter().map(TimedStep::missed_bytes).max().unwrap_or(0)
}

/// The ranges to leave without memory, in ascending order. `None` if that would not be clearly faster than this pass.
pub fn spread(pass: &[TimedStep], shortage: Shortage) -> Option<Vec<Range<usize>>> {
    if shortage.bytes == 0 {
        return (buffer_bytes(pass) > 0).then(Vec::new);
    }
    let profile = Profile::of(pass)?;
    let present = profile.seconds(profile.steps.iter().map(|step| step.missed).enumerate());
    let (seconds, holes) = choice::best(&profile, shortage)?;
    (seconds * LEAST_SPEED_UP < present && seconds + LEAST_SECONDS_SAVED < present).then_some(holes)
}
