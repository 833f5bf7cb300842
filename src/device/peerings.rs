//! Which other devices may reach this one's memory. The driver does not extend that to mapped memory by itself.

use crate::arena::Usage;
use crate::driver::{Context, DriverResult, Grant, Ordinal, Pool, twice};
use crate::residency::Residency;

/// One context's right to another's plain memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Peering {
    pub accessor: Context,
    pub accessor_device: Ordinal,
    pub owner: Context,
}

#[derive(Default)]
pub struct Peerings(Vec<Peering>);

impl Peerings {
    pub fn set(&mut self, residency: &mut Residency, peering: Peering, is_enabled: bool) -> DriverResult {
        self.0.retain(|known| *known != peering);
        self.0.extend(is_enabled.then_some(peering));
        self.apply(residency)
    }

    fn apply(&self, residency: &mut Residency) -> DriverResult {
        let devices = residency.arena.driver.devices();
        let peers = devices.filter(|device| self.0.iter().any(|peering| peering.accessor_device == *device));
        residency.timeline.peer_contexts = self.0.iter().map(|peering| peering.accessor).collect();
        residency.mappings.set_peers(Usage::Plain, peers.map(Grant::read_write).collect())
    }

    /// Finds the peer access that was enabled between primary contexts before vramp was loaded.
    pub(super) fn adopt(&mut self, residency: &mut Residency, owner: Context, is_older: impl Fn(Ordinal) -> bool) {
        let (driver, own) = (residency.arena.driver, residency.arena.device);
        for accessor_device in driver.devices().filter(|device| *device != own && is_older(*device)) {
            if let Some(accessor) = driver.active_primary_context(accessor_device)
                && driver.relaxed(|| driver.has_peer_access(accessor, owner)) == Ok(true)
            {
                self.0.push(Peering { accessor, accessor_device, owner });
            }
        }
        let _ = self.apply(residency);
    }

    pub(super) fn forget_context(&mut self, residency: &mut Residency, context: Context) {
        if self.0.extract_if(.., |known| [known.accessor, known.owner].contains(&context)).count() > 0 {
            let _ = self.apply(residency);
        }
    }

    /// Gives stream-ordered memory the access list of the default pool.
    pub fn follow_pool(residency: &mut Residency, pool: Pool) -> DriverResult {
        let (driver, own) = (residency.arena.driver, residency.arena.device);
        let access = |device| twice(|| driver.pool_access(pool, device)).ok();
        let grants = driver.devices().filter(|device| *device != own).filter_map(access);
        residency.mappings.set_peers(Usage::Pooled, grants.filter(|grant| *grant != grant.revoked()).collect())
    }
}
