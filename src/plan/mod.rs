//! Decides which pages stay resident and how the rest stream through a ring. See `docs/internals/planner.md`.

mod cache;
mod cycles;
mod groups;
mod history;
mod input;
mod layout;
mod lists;
mod order;
mod outcome;
mod planner;
mod problem;
mod ranking;
mod ring;
mod ring_sizes;
mod search;
mod segments;
mod simulate;
mod slots;
pub mod spread;
#[cfg(test)]
mod tests;
mod timings;
mod validate;
mod whole;

pub use cache::PlanCache;
pub use history::History;
pub use input::check_input;
pub use order::Order;
pub use outcome::{Estimate, Placement, Plan, TooSmall};
pub use planner::{plan, seconds};
pub use problem::{Problem, SourceKind, Weight};
pub use whole::with_whole_weights;
