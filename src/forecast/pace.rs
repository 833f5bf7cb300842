//! What moving pages costs on this machine, in seconds for each byte.

use std::time::Duration;

use crate::size::{GIB, MIB};

/// What PCIe 5 takes, which serves until a move has been timed.
const FIRST_GUESS: f32 = 0.025 / GIB as f32;
/// A smaller batch takes little but its overhead.
const SMALLEST_TIMED_BATCH: usize = 64 * MIB;
/// Against a byte in. Copies in the two directions partly overlap.
const COST_OF_A_BYTE_OUT: f32 = 0.7;
/// A slow batch is more likely a disturbance than a slower link.
const FASTEST_RISE: f32 = 1.05;
/// No link is slower, so the program was stopped meanwhile.
const SLOWEST: f32 = 32.0 * FIRST_GUESS;
/// While nothing moves, the pages that changed last time are slowly forgotten.
const FADING: f32 = 0.95;

#[derive(Default)]
pub struct Pace {
    inward: Option<f32>,
    /// The share of the pages that have changed by the time that they leave again.
    changed: f32,
}

impl Pace {
    pub fn inward(&self) -> f32 {
        self.inward.unwrap_or(FIRST_GUESS)
    }

    /// Of bringing a page in and sending another out.
    pub fn of_a_swap(&self) -> f32 {
        self.inward() * (1.0 + COST_OF_A_BYTE_OUT * self.changed)
    }

    pub fn note_batch(&mut self, taken: Duration, bytes_in: usize, bytes_out: usize) {
        if bytes_in >= SMALLEST_TIMED_BATCH {
            let measured = taken.as_secs_f32() / (bytes_in as f32 + COST_OF_A_BYTE_OUT * bytes_out as f32);
            self.inward = Some(self.inward.map_or(measured.min(SLOWEST), |known| measured.min(known * FASTEST_RISE)));
        }
    }

    /// Of the leaving pages that could be compared with their twins.
    pub fn note_changes(&mut self, changed: usize, compared: usize) {
        if compared > 0 {
            self.changed = self.changed.midpoint(changed as f32 / compared as f32);
        }
    }

    pub fn fade(&mut self) {
        self.changed *= FADING;
    }
}
