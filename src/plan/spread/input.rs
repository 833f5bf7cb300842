//! What is known of a pass, and what is asked.

use std::ops::Range;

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

/// A program keeps its buffers until its turn ends, so smaller ones free memory only for the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    Now,
    NextTurn,
}
