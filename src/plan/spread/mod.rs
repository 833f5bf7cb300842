//! Chooses which of a region's weights should miss, for a program that copies its misses through two buffers in turn.
//!
//! Such a program can begin a miss's copy once it begins to compute with the miss before. So the copy is hidden if the
//! compute between the two takes as long. See `docs/internals/spreading.md`.

mod change;
mod choice;
mod input;
mod profile;
#[cfg(test)]
mod tests;

pub use change::{Change, spread};
pub use input::{Shortage, TimedStep, When, buffer_bytes};
