//! The reads that the page cache was told to forget, and so came from storage.

use std::time::Duration;

use crate::size::MIB;

/// An NVMe drive. It stands in until enough has been read to tell.
const ASSUMED_STORAGE_SPEED: f64 = 2e9;
const BYTES_TO_KNOW_STORAGE_SPEED: usize = 64 * MIB;

#[derive(Default)]
pub struct Uncached {
    pub bytes: usize,
    time: Duration,
}

impl Uncached {
    pub fn add(&mut self, bytes: usize, time: Duration) {
        (self.bytes, self.time) = (self.bytes + bytes, self.time + time);
    }

    /// In bytes a second.
    pub fn storage_speed(&self) -> f64 {
        let is_known = self.bytes >= BYTES_TO_KNOW_STORAGE_SPEED;
        if is_known { self.bytes as f64 / self.time.as_secs_f64() } else { ASSUMED_STORAGE_SPEED }
    }
}
