//! What copies and steps cost.

use super::Problem;
use super::layout::Layout;

/// Link time lost to each copy, and to each segment's waits and events, as measured on an H200.
pub const COPY_SECONDS: f64 = 3e-6;
const SEGMENT_SECONDS: f64 = 3e-6;
/// Steps that have not been timed are less even than their bytes say. This cost keeps segments long enough to hide that.
pub const UNTIMED_SEGMENT_SECONDS: f64 = 20e-6;

/// PCIe 4.0 x16, for a link speed that is not a positive number.
const USUAL_BYTES_PER_SECOND: f64 = 25e9;

pub struct Timings {
    link_bytes_per_second: f64,
    /// Each step's part of a pass: by time if that is known, else by bytes.
    pub step_fractions: Vec<f64>,
    /// Each step's part by bytes, where time is known.
    pub byte_fractions: Option<Vec<f64>>,
    /// All zero if unknown.
    pub step_seconds: Vec<f64>,
}

impl Timings {
    pub fn new(problem: &Problem, layout: &Layout) -> Self {
        let measured: Vec<f64> = problem.step_seconds.iter().map(|&seconds| positive(seconds).unwrap_or(0.0)).collect();
        let bytes = |ids: &[usize]| ids.iter().map(|&id| layout.weights[id].size).sum::<usize>().max(1) as f64;
        let by_bytes = fractions(layout.step_weights.iter().take(layout.pass_steps).map(bytes).collect());
        let (step_fractions, byte_fractions, compute_seconds) = match positive(measured.iter().sum()) {
            Some(total) if measured.len() == layout.pass_steps => (fractions(measured), Some(by_bytes), total),
            _ => (by_bytes, None, positive(problem.compute_seconds).unwrap_or(0.0)),
        };
        Self {
            link_bytes_per_second: positive(problem.link_bytes_per_second).unwrap_or(USUAL_BYTES_PER_SECOND),
            step_seconds: step_fractions.iter().map(|fraction| fraction * compute_seconds).collect(),
            step_fractions,
            byte_fractions,
        }
    }

    pub fn segment_seconds(&self) -> f64 {
        if self.byte_fractions.is_some() { SEGMENT_SECONDS } else { UNTIMED_SEGMENT_SECONDS }
    }

    pub fn transfer_seconds(&self, bytes: usize) -> f64 {
        bytes as f64 / self.link_bytes_per_second
    }
}

fn fractions(loads: Vec<f64>) -> Vec<f64> {
    let total: f64 = loads.iter().sum();
    loads.into_iter().map(|load| load / total).collect()
}

fn positive(number: f64) -> Option<f64> {
    (number.is_finite() && number > 0.0).then_some(number)
}
