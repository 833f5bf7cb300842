//! The calls that describe devices, and charging them for memory.

use crate::bytes::CAN_SHARE;
use crate::error::{INVALID_DEVICE, INVALID_VALUE, Result};
use crate::state::{Rdma, Sim};
use crate::types::Ptr;

const LAST_ATTRIBUTE: u32 = 147;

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
    let (mut uuid, ordinal) = (*b"vramp simulator\0", sim.ordinal(device)?);
    uuid[15] = ordinal.to_le_bytes()[0];
    sim.devices[ordinal].tenancy.iter().for_each(|it| uuid[8..].copy_from_slice(&it.identity().to_le_bytes()));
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
