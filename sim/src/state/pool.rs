//! A memory pool's books.

use std::collections::BTreeMap;

use crate::types::{ACCESS_NONE, ACCESS_READ_WRITE};

/// A pool takes memory from its device in multiples of this.
pub const GROWTH: usize = 2 << 20;

#[derive(Default)]
pub struct Pool {
    pub device: usize,
    pub release_threshold: usize,
    pub max_size: Option<usize>,
    pub reuse_forbidden: [bool; 3],
    pub peer_access: BTreeMap<usize, u32>,
    pub reserved: usize,
    pub peak_reserved: usize,
    pub used: usize,
    /// `used` before rounding, which is what the pool reports.
    pub requested: usize,
    pub peak_requested: usize,
    /// Bytes whose free is queued: no longer used, but not yet releasable.
    pub draining: usize,
    pub destroyed: bool,
}

impl Pool {
    pub fn new(device: usize) -> Self {
        Self { device, ..Self::default() }
    }

    pub fn access(&self, device: usize) -> u32 {
        if device == self.device {
            ACCESS_READ_WRITE
        } else {
            self.peer_access.get(&device).copied().unwrap_or(ACCESS_NONE)
        }
    }

    pub fn note_queued_free(&mut self, size: usize, bytes: usize) {
        self.requested -= size;
        self.used -= bytes;
        self.draining += bytes;
    }

    /// Returns the bytes given up.
    pub fn trim(&mut self, keep: usize) -> usize {
        let kept = (self.used + self.draining).max(keep).min(self.reserved).next_multiple_of(GROWTH);
        std::mem::replace(&mut self.reserved, kept) - kept
    }
}
