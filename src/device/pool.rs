//! The device's default pool, in whose place vramp serves stream-ordered memory.

use crate::driver::{Driver, Ordinal, Pool, PoolPolicy, twice};
use crate::size::MIB;

/// Freed memory goes back after this many rounds of the watch without use.
const ROUNDS_OF_DISUSE: usize = 5;
/// What a heap that is at work may lose to whole pages.
const PAGE_ROUNDING: usize = 32 * MIB;

/// The bytes in use during one round of the watch.
#[derive(Clone, Copy, Default)]
struct Round {
    peak: usize,
    at_end: usize,
}

#[derive(Default)]
pub struct DefaultPool {
    /// A reset of a HIP device replaces it.
    pub handle: Option<Pool>,
    /// The pool that the program has put in its place. The driver then serves `cuMemAllocAsync`.
    pub stand_in: Option<Pool>,
    pub policy: PoolPolicy,
    pub used: usize,
    pub used_peak: usize,
    pub reserved_peak: usize,
    /// The peak of `used` since it was last added to the two below.
    latest_peak: usize,
    peak_since_review: usize,
    /// The current one first.
    rounds: [Round; ROUNDS_OF_DISUSE],
}

impl DefaultPool {
    pub fn read_stand_in(&mut self, driver: &Driver, device: Ordinal) {
        self.stand_in = twice(|| driver.current_pool(device)).ok().filter(|pool| Some(*pool) != self.handle);
    }

    pub fn read_policy(&mut self, driver: &Driver) {
        self.policy = self.handle.and_then(|pool| twice(|| driver.pool_policy(pool)).ok()).unwrap_or(self.policy);
    }

    /// `bytes` may have been in use at once.
    #[inline(always)]
    pub fn note_use(&mut self, bytes: usize) {
        self.latest_peak = self.latest_peak.max(bytes);
    }

    fn spread_peak(&mut self) {
        let peak = std::mem::replace(&mut self.latest_peak, self.used);
        (self.peak_since_review, self.rounds[0].peak) =
            (self.peak_since_review.max(peak), self.rounds[0].peak.max(peak));
    }

    /// The most that has been in use since a model last planned around it.
    pub fn peak_since_review(&self) -> usize {
        self.peak_since_review.max(self.latest_peak)
    }

    pub fn note_review(&mut self) {
        self.spread_peak();
        self.peak_since_review = 0;
    }

    /// Ends a round of the watch, and says how much the pool may keep. While blocks come and go, that has room for the
    /// gaps between them.
    pub fn end_round(&mut self) -> usize {
        self.spread_peak();
        self.rounds[0].at_end = self.used;
        let peak = self.rounds.iter().map(|round| round.peak).fold(self.used, usize::max);
        let swing = peak - self.rounds.iter().map(|round| round.at_end).fold(self.used, usize::min);
        self.rounds.rotate_right(1);
        self.rounds[0] = Round::default();
        self.policy.release_threshold.max(if swing == 0 { 0 } else { peak + swing / 2 + PAGE_ROUNDING })
    }
}
