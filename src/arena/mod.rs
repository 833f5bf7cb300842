//! One device's addresses and physical pages, and the books on both. It knows nothing of who uses them.

mod addresses;
mod gauge;
mod holes;
mod ledger;
mod mappings;

use std::time::Instant;

pub use holes::Holes;
pub use ledger::{Limits, Room};
pub use mappings::{Mappings, Usage};

use crate::driver::{Context, Driver, DriverResult, MemoryHandle, MemoryInfo, Ordinal, PageFeatures};
use crate::host_budget::HostBudget;
use crate::size::MIB;
use addresses::AddressSpace;
use gauge::Gauge;
use ledger::Ledger;

/// Every block starts at a multiple of this, as the driver's do.
pub const ALIGNMENT: usize = 512;
/// Blocks up to this size share their pages, as the driver's do.
pub const LARGEST_SMALL_BLOCK: usize = MIB;

/// The size for pages that hold large things: a mapping costs the same as for the smallest page.
const LARGE_PAGE: usize = 32 * MIB;
const SMALL_PAGE: usize = 2 * MIB;

/// Pages of one kind can stand in for each other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct PageKind {
    pub size: usize,
    pub features: PageFeatures,
}

pub struct Arena {
    pub driver: &'static Driver,
    pub device: Ordinal,
    pub ledger: Ledger,
    pub addresses: AddressSpace,
    /// The device's memory is the host's.
    pub is_unified: bool,
    gauge: Gauge,
    small_page: usize,
}

impl Arena {
    pub fn new(driver: &'static Driver, device: Ordinal, info: MemoryInfo, host: &HostBudget) -> Self {
        let is_unified = driver.is_integrated(device);
        let gauge = Gauge::new(driver, device, is_unified.then_some(host));
        let small_page = SMALL_PAGE.next_multiple_of(driver.granularity(device).unwrap_or(SMALL_PAGE).max(1));
        let ledger = Ledger::new(info.total, gauge.free(info), Limits::default(), Instant::now());
        Self { driver, device, ledger, addresses: AddressSpace::new(driver, small_page), is_unified, gauge, small_page }
    }

    /// Every page size, address and address range is a multiple of this.
    pub fn small_page(&self) -> usize {
        self.small_page
    }

    pub fn large_page(&self) -> usize {
        LARGE_PAGE.next_multiple_of(self.small_page)
    }

    /// Takes a fresh look at the driver's figure for free memory.
    pub fn observe(&mut self, context: Context) {
        if let Ok(info) = self.driver.within(context, || self.driver.memory_info()) {
            self.ledger.observe(self.gauge.free(info), Instant::now());
        }
    }

    pub fn free_memory(&self, info: MemoryInfo) -> usize {
        self.gauge.free(info).try_into().unwrap_or(0)
    }

    /// Makes a page on the device, and puts it on the books.
    pub fn create_page(&mut self, kind: PageKind) -> DriverResult<MemoryHandle> {
        let handle = self.driver.create_page(self.device, kind.size, kind.features)?;
        self.ledger.charge(kind.size, Instant::now());
        Ok(handle)
    }

    /// `charged` is what the ledger holds for the page.
    pub fn release_page(&mut self, handle: MemoryHandle, charged: usize) -> DriverResult {
        self.driver.release_page(handle).map(|()| self.ledger.credit(charged, Instant::now()))
    }
}
