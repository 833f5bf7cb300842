//! One device's figures.

use serde::{Deserialize, Serialize};

use crate::residency::{Clients, Home, Residency};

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
    /// Device memory whose bytes are on the host until a wake.
    pub sleeping_bytes: usize,
    /// What the process has in its host budget, for all devices together.
    pub host_bytes: usize,
    /// The host budget now.
    pub max_host_bytes: usize,
    /// File bytes that the process has read and kept out of the page cache, for want of host memory.
    pub uncached_bytes: usize,
    /// The part of `host_bytes` that is locked page cache.
    pub locked_file_bytes: usize,
    /// Spilled bytes that have been copied to the device.
    #[serde(default)]
    pub paged_in_bytes: usize,
    /// Bytes that have been copied to the host to make room. A page that has not changed leaves without a copy.
    #[serde(default)]
    pub paged_out_bytes: usize,
    /// The batches in which pages have moved.
    #[serde(default)]
    pub page_moves: u64,
    /// How long the program's work has stood still for them.
    #[serde(default)]
    pub stalled_ns: u64,
    /// 1 if allocations that do not fit go to host memory, and otherwise 0.
    #[serde(default)]
    pub can_spill: u64,
}

/// The figures that the table of extents gives.
pub fn holdings(residency: &Residency, clients: &impl Clients) -> DeviceStats {
    let (ledger, counts, others) = (&residency.arena.ledger, residency.mappings.counts, clients.holdings());
    let moves = residency.paging.counts;
    let owned = |is_scratch| {
        let owners = residency.owners.iter().filter(|(_, owner)| matches!(owner.home, Home::Nothing) == is_scratch);
        owners.map(|(id, owner)| owner.bytes() + clients.ring_bytes(id)).sum()
    };
    DeviceStats {
        struct_size: size_of::<DeviceStats>(),
        total_bytes: ledger.total,
        cap_bytes: ledger.limits.cap.unwrap_or(0),
        headroom_bytes: ledger.limits.headroom,
        held_bytes: ledger.held(),
        peak_held_bytes: ledger.peak(),
        heap_bytes: others.heaps - residency.paging.spilled(),
        graph_bytes: others.graphs,
        weight_bytes: owned(false),
        scratch_bytes: owned(true),
        driver_bytes: residency.driver_bytes(),
        pooled_bytes: residency.pooled_bytes(),
        evicted_bytes: residency.owners.evicted_bytes(),
        address_bytes: residency.arena.addresses.reserved(),
        maps: counts.maps,
        unmaps: counts.unmaps,
        retries: counts.retries,
        failed_releases: counts.failed_releases,
        sleeping_bytes: residency.sleeping_bytes(),
        paged_in_bytes: moves.bytes_in,
        paged_out_bytes: moves.bytes_out,
        page_moves: moves.batches,
        stalled_ns: moves.stalled.as_nanos().try_into().unwrap_or(u64::MAX),
        ..DeviceStats::default()
    }
}
