//! Kernels' traffic to host pages, and the time that it takes.

use std::time::Instant;

#[derive(Default)]
pub struct Link {
    /// At 0, events tell the host's time.
    pub picoseconds_per_byte: usize,
    /// Leaves out vramp's own kernel.
    pub kernel_bytes: usize,
    picoseconds: u128,
}

/// A reading of both clocks.
#[derive(Clone, Copy)]
pub struct Time {
    host: Instant,
    picoseconds: u128,
}

impl Link {
    pub fn carry(&mut self, bytes: usize) {
        self.picoseconds += bytes as u128 * self.picoseconds_per_byte as u128;
    }

    pub fn pause(&mut self, nanoseconds: usize) {
        self.picoseconds += nanoseconds as u128 * 1000;
    }

    pub fn now(&self) -> Time {
        Time { host: Instant::now(), picoseconds: self.picoseconds }
    }

    pub fn milliseconds_between(&self, start: Time, end: Time) -> f32 {
        let forward = |from: Time, to: Time| match self.picoseconds_per_byte {
            0 => to.host.duration_since(from.host).as_secs_f32() * 1e3,
            _ => to.picoseconds.saturating_sub(from.picoseconds) as f32 / 1e9,
        };
        // Each difference stops at zero.
        forward(start, end) - forward(end, start)
    }
}
