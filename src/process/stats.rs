//! Gathers the statistics, and what is due when the process ends.

use super::Process;
use crate::device::{Locked, Source};
use crate::driver::Ordinal;
use crate::error::{ErrorKind, Result};
use crate::host_budget::HostUse;
use crate::report::{DeviceStats, holdings, write_stats_file};
use crate::residency::MOST_DEVICES;
use crate::trace::Trace;

impl Process {
    /// It touches no device that vramp has not been used on.
    pub fn stats(&self, ordinal: Ordinal) -> Result<DeviceStats> {
        if let Some(device) = self.devices.with_ordinal(ordinal) {
            return Ok(self.stats_of(&device.lock()));
        }
        let index = usize::try_from(ordinal.0)
            .ok()
            .filter(|index| *index < self.driver().device_count().unwrap_or(MOST_DEVICES));
        let device =
            index.ok_or_else(|| ErrorKind::InvalidArgument.because(format!("there is no device {}", ordinal.0)))?;
        Ok(DeviceStats { struct_size: size_of::<DeviceStats>(), device, ..DeviceStats::default() })
    }

    pub(super) fn stats_of(&self, state: &Locked) -> DeviceStats {
        let (tables, host) = (&state.clients, &self.devices.host);
        let (blocks, calls) = (&tables.blocks, tables.blocks.counters);
        let on_heap =
            blocks.allocations.iter().filter(|(_, it)| matches!(it.source, Source::Plain(..) | Source::Ordered(..)));
        DeviceStats {
            device: tables.profile.index,
            heap_used_bytes: on_heap.map(|(_, allocation)| allocation.size).sum(),
            idle_bytes: state.idle_bytes(),
            live_allocations: blocks.allocations.count(),
            plain_allocations: calls.plain_allocations,
            ordered_allocations: calls.ordered_allocations,
            graph_allocations: calls.graph_allocations,
            driver_allocations: calls.driver_allocations,
            driver_fallbacks: calls.driver_fallbacks,
            frees: calls.frees,
            refusals: calls.refusals,
            spills: calls.spills,
            can_spill: state.residency.paging.is_on.into(),
            faults: tables.regions.faults,
            misses: tables.regions.misses,
            spilled_bytes: blocks.spilled_bytes(&state.residency),
            host_bytes: host.budget.held(),
            locked_file_bytes: host.budget.held_as(HostUse::PageCache),
            max_host_bytes: host.budget.limit(),
            uncached_bytes: host.transfers.uncached_bytes(),
            ..holdings(&state.residency, tables)
        }
    }

    /// Says and writes what is due when the process ends. The driver may be gone already.
    pub fn finish(&self) {
        for mut state in self.devices.locked() {
            state.clients.blocks.refusals.tell(true);
            state.clients.blocks.exports.tell_of_unopened(true);
            state.note_change();
        }
        self.devices.trace().into_iter().for_each(Trace::close);
        let path = self.devices.settings.lock().stats.0.clone();
        if let Some(path) = path.filter(|_| self.devices.is_in_use()) {
            write_stats_file(&path, self.devices.locked().map(|state| self.stats_of(&state)).collect());
        }
    }
}
