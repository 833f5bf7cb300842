//! The memory that the driver's own pools keep after a free. The ledger does not hold it, so it must make way first.

use super::{Arena, Claim, Mark, Need, Progress};
use crate::driver::{DriverResult, Pool, PoolAttribute};

impl Arena {
    pub fn watch_driver_pool(&mut self, pool: Pool) {
        if !self.driver_pools.contains(&pool) {
            self.driver_pools.push(pool);
        }
    }

    /// Call before the pool is destroyed.
    pub fn forget_driver_pool(&mut self, pool: Pool) {
        self.driver_pools.retain(|watched| *watched != pool);
    }

    /// A pool cannot give a block up until its free is done.
    pub fn note_driver_free(&mut self, freed: Mark) {
        self.driver_frees.add(freed);
    }

    fn cached_in(&self, pools: &[Pool]) -> usize {
        let cached = |pool: &Pool| -> DriverResult<usize> {
            let reserved = self.driver.pool_attribute(*pool, PoolAttribute::Reserved)?;
            Ok(reserved.saturating_sub(self.driver.pool_attribute(*pool, PoolAttribute::Used)?))
        };
        pools.iter().map(|pool| cached(pool).unwrap_or(0)).sum()
    }

    /// Trims the pools if `bytes` more would not fit beside what they keep. The bytes may be asked of one of them.
    pub fn trim_driver_pools(&mut self, bytes: usize, from: Option<Pool>, claim: Claim) -> Result<(), Need> {
        let fits_on_device = bytes.saturating_add_signed(-self.ledger.room().soft) == 0;
        if self.timeline.is_capturing() || (fits_on_device && self.ledger.limits.cap.is_none()) {
            return Ok(());
        }
        let cached = self.cached_in(&self.driver_pools);
        let growth = bytes.saturating_sub(self.cached_in(from.as_slice()));
        if cached == 0 || (fits_on_device && self.ledger.held() + cached + growth <= self.ledger.budget()) {
            return Ok(());
        }
        let frees_are_done = self.timeline.progress(&self.driver_frees) == Progress::Done;
        let driver = self.driver;
        self.driver_pools.iter().for_each(|pool| _ = driver.relaxed(|| driver.trim_pool(*pool, 0)));
        let left = self.cached_in(&self.driver_pools);
        self.ledger.note_foreign_release(cached.saturating_sub(left));
        self.room();
        if left > 0 && claim.can_wait && !frees_are_done {
            return Err(Need::Completion(self.driver_frees.clone()));
        }
        Ok(())
    }
}
