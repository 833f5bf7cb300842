//! The driver's memory figures, corrected for what vramp holds.

use super::Runtime;
use super::device::{Device, Locked, State};
use crate::driver::{MemoryInfo, Ordinal, Pool, PoolAttribute};

impl Runtime {
    /// What `cuMemGetInfo` reports for the current context, given the driver's own figures.
    pub fn memory_info(&self, actual: MemoryInfo) -> MemoryInfo {
        self.current_device().map_or(actual, |(_, device)| self.memory_of(device.ordinal, actual))
    }

    /// Likewise for any device, from the driver's figures or from NVML's, whose total is a little larger.
    pub fn memory_of(&self, ordinal: Ordinal, actual: MemoryInfo) -> MemoryInfo {
        let Some(state) = self.device_with_ordinal(ordinal).map(Device::lock) else {
            return actual.within(self.cap(ordinal, actual.total));
        };
        let (ledger, idle) = (&state.arena.ledger, state.idle_bytes());
        // Idle memory above a cap that was lowered is not free.
        let under_cap = (ledger.budget() + idle).saturating_sub(ledger.held());
        // PyTorch asserts that what it has allocated and what is free add up to no more than the total.
        let total = actual.within(ledger.limits.cap).total + state.spilled_bytes();
        MemoryInfo { free: under_cap.min(state.arena.free_memory(actual) + idle).min(total), total }
    }

    /// What `cuDeviceTotalMem` reports, given the driver's own figure.
    pub fn total_memory(&self, ordinal: Ordinal, actual: usize) -> usize {
        self.cap(ordinal, actual).map_or(actual, |cap| cap.min(actual))
    }

    fn cap(&self, ordinal: Ordinal, total: usize) -> Option<usize> {
        let mut settings = self.settings.lock();
        self.tell_of_bad_settings(&mut settings);
        settings.cap(usize::try_from(ordinal.0).ok()?, total)
    }

    pub(super) fn device_with_pool(&self, pool: Pool) -> Option<&Device> {
        self.devices_in_use().find(|device| device.default_pool() == Some(pool))
    }

    /// What vramp adds to the driver's figure for a pool.
    pub fn pool_share(&self, pool: Pool, attribute: PoolAttribute) -> usize {
        let Some(state) = self.device_with_pool(pool).map(Device::lock) else { return 0 };
        match attribute {
            PoolAttribute::Reserved => state.pool_reserved(),
            PoolAttribute::ReservedPeak => state.pool.reserved_peak.max(state.pool_reserved()),
            PoolAttribute::Used => state.pool.used,
            PoolAttribute::UsedPeak => state.pool.used_peak,
        }
    }

    pub fn reset_pool_peak(&self, pool: Pool, attribute: PoolAttribute) {
        let Some(mut state) = self.device_with_pool(pool).map(Device::lock) else { return };
        match attribute {
            PoolAttribute::ReservedPeak => state.pool.reserved_peak = state.pool_reserved(),
            PoolAttribute::UsedPeak => state.pool.used_peak = state.pool.used,
            PoolAttribute::Reserved | PoolAttribute::Used => {}
        }
    }

    /// Like the driver's trim, it does not wait: pages whose frees are still queued go once they are seen to be done.
    pub fn trim_pool(&self, pool: Pool, keep: usize) {
        let Some(mut state) = self.device_with_pool(pool).map(Device::lock) else { return };
        // Shedding rounds up to a page, and the driver promises to keep at least this much.
        let keep = if keep == 0 { 0 } else { keep.saturating_add(state.arena.large_page() - 1) };
        let excess = state.pool_reserved().saturating_sub(keep);
        let State { arena, ordered, graphs, .. } = &mut *state;
        let shed = ordered.shed(arena, excess, None);
        graphs.shed(arena, excess.saturating_sub(shed), false, None);
        state.return_finished_memory();
    }

    /// Returns all idle memory to the driver, on every device.
    pub fn trim(&self) {
        for mut state in self.devices_in_use().map(Device::lock) {
            state.return_idle_memory();
            self.release_idle_host_memory(&mut state);
        }
    }
}

impl Locked<'_> {
    /// Waits for the frees that are still queued.
    pub fn return_idle_memory(&mut self) {
        self.shed_idle_memory();
        let pending = self.arena.retired_marks();
        self.return_memory(&pending);
    }

    pub fn shed_idle_memory(&mut self) {
        let State { arena, plain, ordered, graphs, .. } = &mut **self;
        plain.spill.trim(arena);
        ordered.spill.trim(arena);
        plain.shed(arena, usize::MAX);
        ordered.shed(arena, usize::MAX, None);
        graphs.shed(arena, usize::MAX, false, None);
    }

    pub fn pool_reserved(&self) -> usize {
        self.ordered.reserved() + self.ordered.spill.spilled() + self.graphs.held_bytes()
    }

    pub fn spilled_bytes(&self) -> usize {
        self.plain.spill.spilled() + self.ordered.spill.spilled()
    }

    /// Memory that vramp holds and that anything can have for the asking.
    pub fn idle_bytes(&self) -> usize {
        if self.arena.is_asleep() {
            return 0;
        }
        self.arena.pooled_bytes() + self.plain.idle() + self.ordered.idle() + self.graphs.idle(false, None)
    }
}
