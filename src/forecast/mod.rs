//! Guesses when each page will next be used, and chooses which pages to swap. It is pure, and a wrong guess costs only
//! time.
//!
//! Time is counted in *ticks*: one for each launch whose arguments point into pages that can move.

mod choice;
mod habits;
mod pace;
mod starts;
#[cfg(test)]
mod tests;

pub use choice::{Batch, Candidate, by_heat, for_launch, needed_latest, needed_soonest};
pub use habits::Habits;
pub use pace::Pace;
pub use starts::Starts;

pub type Tick = u64;
