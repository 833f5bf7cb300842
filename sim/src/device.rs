//! Devices, their attributes and their books.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::api::types::Ptr;
use crate::error::{INVALID_DEVICE, INVALID_VALUE, OUT_OF_MEMORY, Result, ensure};
use crate::memory::bytes::CAN_SHARE;
use crate::state::{Id, Sim, new_id};

const DEFAULT_SIZE: usize = 8 << 30;
const LAST_ATTRIBUTE: u32 = 147;

pub struct Device {
    pub total: usize,
    pub used: usize,
    pub peak_used: usize,
    pub primary_context: Id,
    pub primary_retains: usize,
    pub default_pool: Id,
    pub current_pool: Id,
    pub foreign: usize,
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
    /// A malformed list gives no devices, which `cuInit` reports.
    pub fn from_environment() -> Vec<Self> {
        let Ok(sizes) = std::env::var("VRAMP_SIM_DEVICES") else { return vec![Self::new(DEFAULT_SIZE)] };
        sizes.split(',').map(|size| size.trim().parse().ok().map(Self::new)).collect::<Option<_>>().unwrap_or_default()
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
            cache: 0,
            free_lag: Duration::ZERO,
            past_free: VecDeque::new(),
        }
    }

    pub fn free(&self) -> usize {
        self.total.saturating_sub(self.used).saturating_sub(self.foreign)
    }

    pub fn charge(&mut self, bytes: usize, overcommits: bool) -> Result {
        ensure(bytes <= self.free() || overcommits, OUT_OF_MEMORY)?;
        self.remember_free();
        self.used += bytes;
        self.peak_used = self.peak_used.max(self.used);
        Ok(())
    }

    pub fn refund(&mut self, bytes: usize) {
        self.remember_free();
        self.used -= bytes;
    }

    pub fn set_foreign(&mut self, bytes: usize) {
        self.remember_free();
        self.foreign = bytes;
    }

    pub fn set_free_lag(&mut self, lag: Duration) {
        self.free_lag = lag;
    }

    fn reported_free(&mut self) -> usize {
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

impl Sim {
    pub fn ordinal(&self, device: i32) -> Result<usize> {
        usize::try_from(device).ok().filter(|&ordinal| ordinal < self.devices.len()).ok_or(INVALID_DEVICE)
    }

    /// Charges a device, taking back the pools' idle memory before giving up.
    pub fn charge(&mut self, device: usize, bytes: usize) -> Result {
        if bytes > self.devices[device].free() && bytes <= self.devices[device].total {
            self.trim_pools(|pool| if pool.device == device { 0 } else { usize::MAX });
        }
        self.devices[device].charge(bytes, self.features.overcommits)
    }
}

pub fn get(sim: &mut Sim, out: Ptr<i32>, device: i32) -> Result {
    sim.ordinal(device)?;
    out.write(device)
}

pub fn count(sim: &mut Sim, out: Ptr<i32>) -> Result {
    out.write_int(sim.devices.len())
}

pub fn uuid(sim: &mut Sim, out: Ptr<[u8; 16]>, device: i32) -> Result {
    let mut uuid = *b"vramp simulator\0";
    uuid[15] = sim.ordinal(device)?.to_le_bytes()[0];
    out.write(uuid)
}

/// Both halves matter, and the order is not the devices'.
pub fn luid_of(ordinal: usize) -> [u8; 8] {
    (0x5100_0000_1000 - ordinal as u64).to_le_bytes()
}

pub fn luid(sim: &mut Sim, out: Ptr<[u8; 8]>, node_mask: Ptr<u32>, device: i32) -> Result {
    out.write(luid_of(sim.ordinal(device)?)).and(node_mask.write(1))
}

pub fn name(sim: &mut Sim, out: Ptr<u8>, capacity: i32, device: i32) -> Result {
    sim.ordinal(device)?;
    let room = usize::try_from(capacity).ok().and_then(|capacity| capacity.checked_sub(1)).ok_or(INVALID_VALUE)?;
    let name = b"vramp simulated GPU".iter().take(room).chain(&[0]);
    name.enumerate().try_for_each(|(index, &byte)| out.at(index).write(byte))
}

pub fn total_memory(sim: &mut Sim, out: Ptr<usize>, device: i32) -> Result {
    out.write(sim.devices[sim.ordinal(device)?].total)
}

pub fn can_access_peer(sim: &mut Sim, out: Ptr<i32>, device: i32, peer: i32) -> Result {
    out.write((sim.ordinal(device)? != sim.ordinal(peer)? && sim.features.peer_access).into())
}

pub fn attribute(sim: &mut Sim, out: Ptr<i32>, attribute: u32, device: i32) -> Result {
    sim.ordinal(device)?;
    let features = &sim.features;
    out.write(match attribute {
        1 => 1024, // threads in a block
        10 => 32,  // warp size
        14 => 512, // texture alignment
        16 => 132, // multiprocessors
        18 => features.integrated.into(),
        33 => device + 1, // PCI bus
        40 => 2,          // copy engines
        75 => 9,          // major compute capability
        // Mapped host memory, unified addressing, managed memory, both kinds of host registration, and pools.
        19 | 41 | 83 | 99 | 113 | 115 => 1,
        // VMM and its two host locations, and then its file descriptors.
        102 | 141 => features.vmm_supported.into(),
        145 => (features.vmm_supported && features.has_plain_host_location).into(),
        103 => (features.vmm_supported && CAN_SHARE).into(),
        134 => features.numa_node.unwrap_or(-1),
        110 | 116 => (features.rdma != Rdma::Absent).into(),
        _ if (1..=LAST_ATTRIBUTE).contains(&attribute) => 0,
        _ => return Err(INVALID_VALUE),
    })
}

pub fn memory_info(sim: &mut Sim, free: Ptr<usize>, total: Ptr<usize>) -> Result {
    let ordinal = sim.current_device()?;
    let device = &mut sim.devices[ordinal];
    let unaware = sim.features.overcommits.then(|| device.total.saturating_sub(device.used));
    free.write_unless_null(unaware.unwrap_or(device.reported_free()));
    total.write_unless_null(device.total);
    Ok(())
}
