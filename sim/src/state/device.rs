//! A device's books, and what all the devices can do.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::id::{Id, new_id};
use super::tenancy::Tenancy;
use crate::error::{OUT_OF_MEMORY, Result};

const DEFAULT_SIZE: usize = 8 << 30;

pub struct Device {
    pub total: usize,
    pub used: usize,
    pub peak_used: usize,
    pub primary_context: Id,
    pub primary_retains: usize,
    pub default_pool: Id,
    pub current_pool: Id,
    pub foreign: usize,
    /// If other processes have the device too.
    pub tenancy: Option<Tenancy>,
    /// The host's file cache on an integrated device. It is reported as in use, and gives way to allocations.
    pub cache: usize,
    free_lag: Duration,
    /// When the free figure changed within the lag, and what it was until then.
    past_free: VecDeque<(Instant, usize)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Rdma {
    Absent,
    Working,
    Broken,
}

/// What all the devices can do, and where the driver falls short.
pub struct Features {
    pub integrated: bool,
    pub vmm_supported: bool,
    pub granularity: usize,
    pub rdma: Rdma,
    pub access_not_ready_above: usize,
    pub max_reservations: usize,
    pub max_reserved_bytes: usize,
    pub max_registered_bytes: usize,
    pub module_bytes: usize,
    pub context_bytes: usize,
    pub read_only_registration: bool,
    pub aliasing: bool,
    pub mixed_sizes: bool,
    pub keeps_memory: bool,
    pub overcommits: bool,
    pub peer_access: bool,
    pub version: i32,
    /// The host's node that is nearest to every device.
    pub numa_node: Option<i32>,
    /// A default Docker container may not place memory on a node.
    pub may_name_nodes: bool,
    pub has_plain_host_location: bool,
}

impl Default for Features {
    fn default() -> Self {
        Self {
            integrated: false,
            vmm_supported: true,
            granularity: 2 << 20,
            rdma: Rdma::Absent,
            access_not_ready_above: usize::MAX,
            max_reservations: usize::MAX,
            max_reserved_bytes: usize::MAX,
            max_registered_bytes: usize::MAX,
            module_bytes: 0,
            context_bytes: 0,
            read_only_registration: true,
            aliasing: true,
            mixed_sizes: true,
            keeps_memory: false,
            overcommits: false,
            peer_access: true,
            version: if cfg!(hip) { 70_100_000 } else { 13000 },
            numa_node: None,
            may_name_nodes: true,
            has_plain_host_location: true,
        }
    }
}

impl Device {
    /// A malformed list, or a folder that cannot be used, gives no devices, which `cuInit` reports.
    pub fn from_environment() -> Vec<Self> {
        let sizes = std::env::var("VRAMP_SIM_DEVICES").unwrap_or_else(|_| DEFAULT_SIZE.to_string());
        let common = std::env::var_os("VRAMP_SIM_SHARED").filter(|folder| !folder.is_empty());
        let device = |(index, size): (usize, &str)| {
            let tenancy = common.as_ref().map(|folder| Tenancy::begin(folder.as_ref(), index)).transpose().ok()?;
            Some(Self { tenancy, ..Self::new(size.trim().parse().ok()?) })
        };
        sizes.split(',').enumerate().map(device).collect::<Option<_>>().unwrap_or_default()
    }

    /// Keeps the devices that a list of numbers names, in its order. It ends at the first that names none.
    pub fn visible(devices: Vec<Self>, list: &str) -> Vec<Self> {
        let mut devices: Vec<_> = devices.into_iter().map(Some).collect();
        list.split(',').map_while(|number| devices.get_mut(number.trim().parse::<usize>().ok()?)?.take()).collect()
    }

    fn new(total: usize) -> Self {
        let pool = new_id();
        Self {
            total,
            used: 0,
            peak_used: 0,
            primary_context: new_id(),
            primary_retains: 0,
            default_pool: pool,
            current_pool: pool,
            foreign: 0,
            tenancy: None,
            cache: 0,
            free_lag: Duration::ZERO,
            past_free: VecDeque::new(),
        }
    }

    pub fn free(&self) -> usize {
        let tenants = self.tenancy.as_ref().map_or(0, Tenancy::held_by_others);
        self.total.saturating_sub(self.used + tenants).saturating_sub(self.foreign)
    }

    fn declare(&self, bytes: usize) {
        self.tenancy.iter().for_each(|tenancy| tenancy.declare(bytes));
    }

    pub fn charge(&mut self, bytes: usize, overcommits: bool) -> Result {
        // Declared first, so that two processes cannot both take the last of it.
        let fits = || overcommits || bytes <= self.free();
        if fits().then(|| self.declare(self.used + bytes)).is_none() || !fits() {
            self.declare(self.used);
            return Err(OUT_OF_MEMORY);
        }
        self.remember_free();
        self.used += bytes;
        self.peak_used = self.peak_used.max(self.used);
        Ok(())
    }

    pub fn refund(&mut self, bytes: usize) {
        self.remember_free();
        self.used -= bytes;
        self.declare(self.used);
    }

    pub fn set_foreign(&mut self, bytes: usize) {
        self.remember_free();
        self.foreign = bytes;
    }

    pub fn set_free_lag(&mut self, lag: Duration) {
        self.free_lag = lag;
    }

    pub fn reported_free(&mut self) -> usize {
        self.forget_old_figures();
        self.past_free.front().map_or(self.free(), |&(_, free)| free).saturating_sub(self.cache)
    }

    fn remember_free(&mut self) {
        self.forget_old_figures();
        if !self.free_lag.is_zero() {
            self.past_free.push_back((Instant::now(), self.free()));
        }
    }

    fn forget_old_figures(&mut self) {
        while self.past_free.pop_front_if(|(changed, _)| changed.elapsed() >= self.free_lag).is_some() {}
    }
}
