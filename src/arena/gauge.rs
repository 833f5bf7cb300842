//! How much of a device is really free, where the driver's figure misleads.

use crate::driver::{Driver, MemoryInfo, Ordinal, twice};
use crate::host_budget::HostBudget;
use crate::os::{Adapter, Allowance};

pub enum Gauge {
    Driver,
    /// The driver's figure leaves out the file cache, which gives way, and knows no container.
    Unified(HostBudget),
    /// The system moves what is over its allowance to the host, and says nothing.
    Allowance(Adapter),
}

impl Gauge {
    pub fn new(driver: &Driver, device: Ordinal, shared_with: Option<&HostBudget>) -> Self {
        let adapter = Adapter::find(|| twice(|| driver.luid(device)).ok());
        adapter.map(Self::Allowance).or_else(|| shared_with.cloned().map(Self::Unified)).unwrap_or(Self::Driver)
    }

    /// Negative when the process is over its allowance.
    pub fn free(&self, info: MemoryInfo) -> isize {
        match self {
            Self::Driver => info.free.cast_signed(),
            Self::Unified(host) => {
                let host = host.reading();
                (info.free + host.cache).min(host.in_container).min(info.total).cast_signed()
            }
            Self::Allowance(adapter) => {
                let left = |Allowance { budget, usage }| budget.min(info.total).cast_signed() - usage.cast_signed();
                adapter.allowance().map_or(info.free.cast_signed(), left)
            }
        }
    }
}
