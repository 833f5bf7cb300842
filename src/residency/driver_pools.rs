//! Memory that the driver provides. It counts toward the cap, but what the driver's pools keep after a free does not,
//! so that must make way first.

use std::time::Instant;

use super::need::{Claim, Need};
use super::table::Residency;
use crate::driver::{DriverResult, Pool, PoolAttribute};
use crate::timeline::{Mark, Progress};

impl Residency {
    pub fn driver_bytes(&self) -> usize {
        self.provided.bytes
    }

    pub fn charge_for_driver(&mut self, bytes: usize) {
        self.arena.ledger.charge(bytes, Instant::now());
        self.provided.bytes += bytes;
    }

    pub fn refund_for_driver(&mut self, bytes: usize) {
        self.arena.ledger.credit(bytes, Instant::now());
        self.provided.bytes -= bytes;
    }

    /// Checks that `bytes` more fit. The driver may have some of them cached, so only the cap refuses.
    pub fn admit(&mut self, bytes: usize, from: Option<Pool>, claim: Claim) -> Result<(), Need> {
        self.trim_driver_pools(bytes, from, claim)?;
        if bytes.saturating_add_signed(-self.arena.ledger.room().soft) == 0 {
            return Ok(());
        }
        self.release_pool();
        let required = self.arena.ledger.committed().saturating_add(bytes).saturating_sub(self.budget());
        let wanted = if claim.keep_headroom { bytes.saturating_add_signed(-self.room().soft) } else { required };
        if wanted == 0 { Ok(()) } else { Err(self.lack(required, wanted, claim)) }
    }

    pub fn watch_driver_pool(&mut self, pool: Pool) {
        if !self.provided.pools.contains(&pool) {
            self.provided.pools.push(pool);
        }
    }

    /// Call before the pool is destroyed. Says whether it was watched.
    pub fn forget_driver_pool(&mut self, pool: Pool) -> bool {
        self.provided.pools.extract_if(.., |watched| *watched == pool).count() > 0
    }

    /// A pool cannot give a block up until its free is done.
    pub fn note_driver_free(&mut self, freed: Mark) {
        self.provided.frees.add(freed);
    }

    fn cached_in(&self, pools: &[Pool]) -> usize {
        let cached = |pool: &Pool| -> DriverResult<usize> {
            let reserved = self.arena.driver.pool_attribute(*pool, PoolAttribute::Reserved)?;
            Ok(reserved.saturating_sub(self.arena.driver.pool_attribute(*pool, PoolAttribute::Used)?))
        };
        pools.iter().map(|pool| cached(pool).unwrap_or(0)).sum()
    }

    /// Trims the pools if `bytes` more would not fit beside what they keep. The bytes may be asked of one of them.
    pub fn trim_driver_pools(&mut self, bytes: usize, from: Option<Pool>, claim: Claim) -> Result<(), Need> {
        let fits_on_device = bytes.saturating_add_signed(-self.arena.ledger.room().soft) == 0;
        if self.timeline.is_capturing() || (fits_on_device && self.arena.ledger.limits.cap.is_none()) {
            return Ok(());
        }
        let cached = self.cached_in(&self.provided.pools);
        let growth = bytes.saturating_sub(self.cached_in(from.as_slice()));
        if cached == 0 || (fits_on_device && self.arena.ledger.held() + cached + growth <= self.arena.ledger.budget()) {
            return Ok(());
        }
        let frees_are_done = self.timeline.progress(&self.provided.frees) == Progress::Done;
        let driver = self.arena.driver;
        self.provided.pools.iter().for_each(|pool| _ = driver.relaxed(|| driver.trim_pool(*pool, 0)));
        let left = self.cached_in(&self.provided.pools);
        self.arena.ledger.note_foreign_release(cached.saturating_sub(left));
        self.room();
        if left > 0 && claim.can_wait && !frees_are_done {
            return Err(Need::Completion(self.provided.frees.clone()));
        }
        Ok(())
    }
}
