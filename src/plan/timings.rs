//! What copies and steps cost.

use super::layout::Layout;
use super::{Problem, SourceKind};

/// Link time lost to each copy, and to each segment's waits and event.
pub const COPY_SECONDS: f64 = 8e-6;
pub const SEGMENT_SECONDS: f64 = 15e-6;

/// The driver stages pageable memory through a buffer of its own, which bounds it whatever the link.
const PAGEABLE_BYTES_PER_SECOND: f64 = 7.5e9;
/// PCIe 4.0 x16, for a link speed that is not a positive number.
const USUAL_BYTES_PER_SECOND: f64 = 25e9;

pub struct Timings {
    link_bytes_per_second: f64,
    /// Each step's part of a pass: by time if that is known, else by bytes.
    pub step_fractions: Vec<f64>,
    /// All zero if unknown.
    pub step_seconds: Vec<f64>,
}

impl Timings {
    pub fn new(problem: &Problem, layout: &Layout) -> Self {
        let measured: Vec<f64> = problem.step_seconds.iter().map(|&seconds| positive(seconds).unwrap_or(0.0)).collect();
        let (loads, compute_seconds) = match positive(measured.iter().sum()) {
            Some(total) if measured.len() == layout.pass_steps => (measured, total),
            _ => {
                let bytes = |ids: &[usize]| ids.iter().map(|&id| layout.weights[id].size).sum::<usize>().max(1) as f64;
                let loads = layout.step_weights.iter().take(layout.pass_steps).map(bytes).collect();
                (loads, positive(problem.compute_seconds).unwrap_or(0.0))
            }
        };
        let total: f64 = loads.iter().sum();
        let step_fractions: Vec<f64> = loads.iter().map(|load| load / total).collect();
        Self {
            link_bytes_per_second: positive(problem.link_bytes_per_second).unwrap_or(USUAL_BYTES_PER_SECOND),
            step_seconds: step_fractions.iter().map(|fraction| fraction * compute_seconds).collect(),
            step_fractions,
        }
    }

    pub fn transfer_seconds(&self, bytes: usize, source: SourceKind) -> f64 {
        let bytes_per_second = match source {
            SourceKind::Locked | SourceKind::File => self.link_bytes_per_second,
            SourceKind::Pageable => self.link_bytes_per_second.min(PAGEABLE_BYTES_PER_SECOND),
        };
        bytes as f64 / bytes_per_second
    }
}

fn positive(number: f64) -> Option<f64> {
    (number.is_finite() && number > 0.0).then_some(number)
}
