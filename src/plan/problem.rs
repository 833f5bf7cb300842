//! What the planner is asked.

use super::order::Order;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SourceKind {
    /// Page-locked host memory.
    Locked,
    /// A file read through the page cache.
    File,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Weight {
    pub offset: usize,
    pub size: usize,
    pub source: SourceKind,
}

#[derive(Clone, Copy, Debug)]
pub struct Problem<'a> {
    pub page_size: usize,
    /// A weight's index is its id. Weights never overlap.
    pub weights: &'a [Weight],
    /// Ids that name no weight are ignored.
    pub order: &'a Order,
    pub budget: usize,
    /// Comes out of the budget.
    pub activation_bytes: usize,
    /// A wish, dropped if it cannot be met.
    pub least_ring_pages: usize,
    pub link_bytes_per_second: f64,
    /// A whole pass, or 0 if unknown.
    pub compute_seconds: f64,
    /// One for each step, or empty if unknown. Takes precedence over `compute_seconds`.
    pub step_seconds: &'a [f64],
}
