//! Statistics, and the file that they are written to at exit.

use serde::{Deserialize, Serialize};

use super::Runtime;
use super::allocations::Source;
use super::device::Locked;
use crate::arena::HostUse;
use crate::driver::Ordinal;
use crate::error::{ErrorKind, Result};
use crate::os;
use crate::output::{self, Kind};
use crate::weights::{Model, Region, Scratch};

const STATS_FILE_FORMAT: &str = "vramp-stats";
/// Raised when a field changes its meaning or goes. New fields do not raise it.
const STATS_FILE_VERSION: u32 = 1;

/// The whole file must be statistics. A log that merely begins with some is not vramp's to replace.
///
/// cbindgen:ignore
pub const STATS_FILE: Kind = Kind {
    name: "a statistics file",
    recognises: |content| {
        serde_json::from_slice::<serde_json::Value>(content).is_ok_and(|file| file["format"] == STATS_FILE_FORMAT)
    },
};

/// One device's figures. A device that vramp has not been used on reports zeros.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceStats {
    /// Set this to the size of the struct before the call.
    #[serde(skip)]
    pub struct_size: usize,
    pub device: usize,
    /// The physical device's memory.
    pub total_bytes: usize,
    /// Zero when there is no cap.
    pub cap_bytes: usize,
    pub headroom_bytes: usize,
    /// All that counts toward the cap: the sum of the next six fields.
    pub held_bytes: usize,
    pub heap_bytes: usize,
    pub graph_bytes: usize,
    pub weight_bytes: usize,
    pub scratch_bytes: usize,
    /// Allocations that the driver served.
    pub driver_bytes: usize,
    /// Pages on their way back to the driver.
    pub pooled_bytes: usize,
    /// What live allocations asked for, of `heap_bytes` and `spilled_bytes`.
    pub heap_used_bytes: usize,
    pub peak_held_bytes: usize,
    /// The part of `held_bytes` that is free for any use.
    pub idle_bytes: usize,
    /// Address space reserved from the driver.
    pub address_bytes: usize,
    pub live_allocations: usize,
    /// `cuMemAlloc` calls that the heap served.
    pub plain_allocations: u64,
    /// `cuMemAllocAsync` calls that the heap served.
    pub ordered_allocations: u64,
    /// `cuMemAllocAsync` calls that a malloc graph served.
    pub graph_allocations: u64,
    /// Calls that the driver served and vramp counted.
    pub driver_allocations: u64,
    /// Calls that went to the driver because mapping failed.
    pub driver_fallbacks: u64,
    pub frees: u64,
    /// Allocations that failed.
    pub refusals: u64,
    pub faults: u64,
    pub misses: u64,
    pub evicted_bytes: usize,
    /// Pages mapped.
    pub maps: u64,
    /// Pages unmapped.
    pub unmaps: u64,
    /// Mapping calls repeated after "not ready".
    pub retries: u64,
    /// Unmaps and releases that the driver refused. Their pages are set aside and tried again.
    pub failed_releases: u64,
    /// Host memory under live allocations that did not fit.
    pub spilled_bytes: usize,
    /// Allocations that got any.
    pub spills: u64,
    /// Device memory whose bytes are on the host until `vramp_wake`.
    pub sleeping_bytes: usize,
    /// What the process has in its host budget, for all devices together.
    pub host_bytes: usize,
    /// The host budget now.
    pub max_host_bytes: usize,
    /// File bytes that the process has read and kept out of the page cache, for want of host memory.
    pub uncached_bytes: usize,
    /// The part of `host_bytes` that is locked page cache.
    pub locked_file_bytes: usize,
}

#[derive(Serialize)]
struct StatsFile {
    format: &'static str,
    version: u32,
    pid: u32,
    devices: Vec<DeviceStats>,
}

impl Locked<'_> {
    /// The figures that take no time to find.
    pub fn holdings(&self) -> DeviceStats {
        DeviceStats {
            heap_bytes: self.plain.reserved() + self.ordered.reserved(),
            graph_bytes: self.graphs.held_bytes(),
            weight_bytes: self
                .regions
                .iter()
                .map(Region::resident_bytes)
                .chain(self.models.iter().map(Model::held_bytes))
                .sum(),
            scratch_bytes: self.scratch.values().map(Scratch::backed).sum(),
            pooled_bytes: self.arena.pooled_bytes(),
            evicted_bytes: self.regions.evicted_bytes + self.models.evicted_bytes,
            ..self.counters
        }
    }

    fn stats(&mut self, runtime: &Runtime) -> DeviceStats {
        let ledger = &self.arena.ledger;
        let on_heap = self
            .allocations
            .iter()
            .filter(|(_, found)| matches!(found.source, Source::Plain(..) | Source::Ordered(..)));
        DeviceStats {
            struct_size: size_of::<DeviceStats>(),
            device: self.device.index,
            total_bytes: ledger.total,
            cap_bytes: ledger.limits.cap.unwrap_or(0),
            headroom_bytes: ledger.limits.headroom,
            held_bytes: ledger.held(),
            heap_used_bytes: on_heap.map(|(_, allocation)| allocation.size).sum(),
            peak_held_bytes: ledger.peak(),
            idle_bytes: self.idle_bytes(),
            address_bytes: self.arena.reserved_addresses(),
            live_allocations: self.allocations.count(),
            maps: self.arena.counts.maps,
            unmaps: self.arena.counts.unmaps,
            retries: self.arena.counts.retries,
            failed_releases: self.arena.counts.failed_releases,
            spilled_bytes: self.spilled_bytes(),
            sleeping_bytes: if self.arena.is_asleep() { self.arena.sleeping_bytes() } else { 0 },
            host_bytes: runtime.host.held(),
            locked_file_bytes: runtime.host.held_as(HostUse::PageCache),
            max_host_bytes: runtime.host.limit(),
            uncached_bytes: runtime.transfers.uncached_bytes(),
            ..self.holdings()
        }
    }
}

impl Runtime {
    /// It touches no device that vramp has not been used on.
    pub fn stats(&self, ordinal: Ordinal) -> Result<DeviceStats> {
        let count = || self.driver.device_count().unwrap_or(super::MOST_DEVICES);
        let index =
            usize::try_from(ordinal.0).ok().filter(|index| self.device_at(*index).is_some() || *index < count());
        let device =
            index.ok_or_else(|| ErrorKind::InvalidArgument.because(format!("there is no device {}", ordinal.0)))?;
        let unused = DeviceStats { struct_size: size_of::<DeviceStats>(), device, ..DeviceStats::default() };
        Ok(self.device_at(device).map_or(unused, |device| device.lock().stats(self)))
    }

    /// Writes the statistics file, if one is wanted and this process used a GPU.
    pub(super) fn write_stats_file(&self) {
        let Some(path) = self.settings.lock().stats.0.clone() else { return };
        let devices: Vec<_> = self.devices_in_use().map(|device| device.lock().stats(self)).collect();
        if devices.is_empty() {
            return;
        }
        let pid = std::process::id();
        let path = output::for_this_process(&path);
        let text = serde_json::to_string_pretty(&StatsFile {
            format: STATS_FILE_FORMAT,
            version: STATS_FILE_VERSION,
            pid,
            devices,
        });
        let write = |text: String| output::write_whole(&path, STATS_FILE, (text + "\n").as_bytes());
        if let Err(error) = text.map_err(std::io::Error::from).and_then(write) {
            os::tell_user(format_args!("cannot write statistics to {}: {error}", path.display()));
        }
    }
}
