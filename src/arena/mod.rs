//! One device's addresses and physical pages, and the books on both.
//!
//! The arena never waits for the device and never evicts. When it cannot go on it returns a [`Need`], with
//! everything rolled back, and the runtime meets the need and asks again.

mod access;
mod addresses;
mod driver_pools;
mod gauge;
mod holes;
mod host;
mod ledger;
mod mapping;
mod pages;
mod sharing;
mod sleep;
mod timeline;
mod trial;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use slab::Slab;

pub use access::Usage;
pub use holes::Holes;
pub use host::{HostBudget, HostCharge, HostShortage, HostUse};
pub use ledger::{Ledger, Limits, Room};
pub use sleep::Saved;
pub use timeline::{CaptureId, Lane, Mark, Marks, Progress, QueueId, StreamKey, Timeline};

use crate::driver::{Context, Driver, DriverError, MemoryInfo, Ordinal, PageFeatures, Pool};
use crate::size::MIB;
use access::Access;
use addresses::AddressSpace;
use gauge::Gauge;
use mapping::Retired;
use pages::{Page, PageKind};

/// The size for pages that hold large things: a mapping costs the same as for the smallest page.
const LARGE_PAGE: usize = 32 * MIB;
const SMALL_PAGE: usize = 2 * MIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageId(usize);

/// Why a request cannot be served as things stand.
#[derive(Clone, Debug)]
pub enum Need {
    Memory(Shortfall),
    HostMemory(HostShortage),
    /// The memory or the addresses are there, but queued work still uses them.
    Completion(Marks),
    Addresses(DriverError),
    /// The driver keeps answering "not ready" to a mapping, which can mean "wait" or "no room".
    Readiness(DriverError),
    Driver(DriverError),
}

#[derive(Clone, Copy, Debug)]
pub struct Shortfall {
    /// Without this much more, the request fails.
    pub required: usize,
    /// With this much more, the headroom is kept too.
    pub wanted: usize,
}

/// The terms on which memory is asked for.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    /// The stream whose order protects the first use. Pages that only it still uses may be taken without waiting.
    pub queue: Option<QueueId>,
    pub keep_headroom: bool,
    /// Whether pages that queued work still uses count as memory on its way.
    pub can_wait: bool,
    /// Asks for host memory in place of the device's.
    pub on_host: bool,
}

/// Calls that changed the device's memory map.
#[derive(Clone, Copy, Debug, Default)]
pub struct MappingCounts {
    pub maps: u64,
    pub unmaps: u64,
    pub retries: u64,
    pub failed_releases: u64,
}

pub struct Arena {
    driver: &'static Driver,
    device: Ordinal,
    /// The contexts seen on this device. vramp makes none of its own.
    contexts: Vec<Context>,
    /// Other devices' contexts that have access to this one's memory.
    pub peer_contexts: Vec<Context>,
    pub timeline: Timeline,
    pub ledger: Ledger,
    pub counts: MappingCounts,
    small_page: usize,
    addresses: AddressSpace,
    /// Ranges given back while something was still mapped in them.
    lingering: Vec<Range<usize>>,
    pages: Slab<Page>,
    /// What the trial found to work for the pages of plain memory.
    plain_features: PageFeatures,
    /// Pages that nobody owns.
    pool: BTreeMap<PageKind, Vec<PageId>>,
    /// Mappings that await their last use, by address.
    retired: BTreeMap<usize, Retired>,
    access: Access,
    driver_pools: Vec<Pool>,
    driver_frees: Marks,
    short: bool,
    host: HostBudget,
    gauge: Gauge,
    /// The device's memory is the host's.
    pub is_unified: bool,
    /// Whether a page can be at two addresses at once.
    pub can_alias: bool,
    asleep: bool,
}

impl Arena {
    pub fn new(
        driver: &'static Driver,
        device: Ordinal,
        context: Context,
        info: MemoryInfo,
        limits: Limits,
        host: HostBudget,
    ) -> Self {
        let is_unified = driver.is_integrated(device);
        let gauge = Gauge::new(driver, device, is_unified.then_some(&host));
        let small_page = SMALL_PAGE.next_multiple_of(driver.granularity(device).unwrap_or(SMALL_PAGE).max(1));
        Self {
            driver,
            device,
            contexts: vec![context],
            peer_contexts: Vec::new(),
            timeline: Timeline::new(driver),
            ledger: Ledger::new(info.total, gauge.free(info), limits, Instant::now()),
            counts: MappingCounts::default(),
            small_page,
            addresses: AddressSpace::new(driver, small_page),
            lingering: Vec::new(),
            pages: Slab::new(),
            pool: BTreeMap::new(),
            retired: BTreeMap::new(),
            access: Access::default(),
            driver_pools: Vec::new(),
            driver_frees: Marks::default(),
            plain_features: PageFeatures::default(),
            short: false,
            host,
            gauge,
            is_unified,
            can_alias: true,
            asleep: false,
        }
    }

    /// Every page size, address and address range is a multiple of this.
    pub fn small_page(&self) -> usize {
        self.small_page
    }

    pub fn large_page(&self) -> usize {
        LARGE_PAGE.next_multiple_of(self.small_page)
    }

    pub fn note_context(&mut self, context: Context) {
        if !self.contexts.contains(&context) {
            self.contexts.push(context);
        }
    }

    /// Call once the context has been destroyed. Says whether it was one of this device's.
    pub fn forget_context(&mut self, context: Context) -> bool {
        self.timeline.forget_context(context);
        self.contexts.extract_if(.., |known| *known == context).count() > 0
    }

    pub fn any_context(&self) -> Option<Context> {
        self.contexts.first().copied()
    }

    /// The device's own, and its peers'.
    pub fn contexts_with_access(&self) -> impl Iterator<Item = Context> + use<'_> {
        self.contexts.iter().chain(&self.peer_contexts).copied()
    }

    /// Marks everything queued on the device and its peers, for memory whose streams are unknown.
    pub fn mark_device(&mut self) -> Marks {
        self.contexts.iter().chain(&self.peer_contexts).map(|context| self.timeline.mark_context(*context)).collect()
    }

    /// Whether freed memory is likely to be wanted elsewhere soon, so that frees should get their events at once.
    #[inline]
    pub fn is_short(&self) -> bool {
        self.short
    }

    /// The room left, after a fresh look at the driver's figure.
    pub fn room(&mut self) -> Room {
        let driver = self.driver;
        let context = self.contexts.iter().find(|context| !self.timeline.is_closing(**context));
        if let Some(Ok(info)) = context.map(|context| driver.within(*context, || driver.memory_info())) {
            self.ledger.observe(self.gauge.free(info), Instant::now());
        }
        let room = self.ledger.room();
        self.short = room.soft < (self.ledger.budget() / 4).cast_signed();
        room
    }

    pub fn free_memory(&self, info: MemoryInfo) -> usize {
        self.gauge.free(info).try_into().unwrap_or(0)
    }

    /// Whether addresses taken ahead of need would keep freed memory from the driver.
    pub fn cycles_addresses(&self) -> bool {
        self.addresses.cycles()
    }

    pub fn reserved_addresses(&self) -> usize {
        self.addresses.reserved()
    }

    #[cfg(test)]
    pub fn free_addresses(&mut self) {
        self.addresses.free_empty_pieces(0);
    }

    pub fn owns_address(&self, address: usize) -> bool {
        self.addresses.contains(address)
    }

    /// Takes unmapped addresses: `most` bytes if it can, else fewer, and at least `least`.
    pub fn take_addresses(&mut self, least: usize, most: usize) -> Result<Range<usize>, Need> {
        if !self.lingering.is_empty() {
            self.sweep();
        }
        let mut size = most;
        loop {
            size = size.min(least.saturating_add(self.addresses.most_to_spare()));
            if let Some(range) = self.addresses.take(size) {
                return Ok(range);
            }
            match self.addresses.extend(size) {
                Ok(range) => return Ok(range),
                Err(_) if size > least => size = (size / 4).next_multiple_of(self.small_page).max(least),
                Err(_) if !self.lingering.is_empty() => return Err(Need::Completion(self.retired_marks())),
                Err(error) => return Err(Need::Addresses(error)),
            }
        }
    }

    /// Gives addresses back. They are reused once the retired mappings in them are gone.
    pub fn put_addresses(&mut self, range: Range<usize>) {
        if range.is_empty() {
            return;
        }
        if self.retired_within(&range).next().is_some() {
            self.lingering.push(range);
        } else {
            self.addresses.put(range);
        }
    }
}
