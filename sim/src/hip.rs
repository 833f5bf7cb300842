//! Where HIP behaves unlike CUDA. Each device is its primary context, which starts by itself.

use crate::error::*;
use crate::memory::{linear, mapping, pointer, vmm};
use crate::state::{Call, Id, Sim, new_id};
use crate::types::{AccessDescriptor, AllocationProperties, LOCATION_DEVICE, Ptr, Untyped};
use crate::{context, device, start};

/// A `hipDeviceProp_t` as words.
type Properties = [usize; 184];
const LUID_WORD: usize = 34;
const TOTAL_WORD: usize = 36;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Extent([usize; 3]);

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Description {
    memory_type: u32,
    device: i32,
    device_pointer: usize,
    host_pointer: usize,
    is_managed: u32,
    flags: u32,
}

impl Sim {
    fn started_context(&mut self, device: i32) -> Result<Id> {
        let ordinal = self.ordinal(device)?;
        let context = self.devices[ordinal].primary_context;
        if !self.contexts.contains_key(&context) {
            self.open_context(context, ordinal);
        }
        Ok(context)
    }

    /// Every call starts the runtime, and a thread begins on device 0.
    pub fn start_by_itself(&mut self) -> Result {
        start::init(self, 0)?;
        if self.thread().contexts.is_empty() { set_device(self, 0) } else { Ok(()) }
    }
}

pub fn set_device(sim: &mut Sim, device: i32) -> Result {
    let context = sim.started_context(device)?;
    context::set_current(sim, context)
}

pub fn reset(call: &mut Call) -> Result {
    let device = call.current_device()?.try_into().or(Err(INVALID_DEVICE))?;
    context::reset_primary(call, device).and(set_device(call, device))?;
    // The default pool is a new one.
    let (ordinal, pool) = (call.ordinal(device)?, new_id());
    let old = std::mem::replace(&mut call.devices[ordinal].default_pool, pool);
    call.devices[ordinal].current_pool = pool;
    let moved = call.pools.remove(&old).ok_or(UNKNOWN)?;
    call.pools.insert(pool, moved);
    Ok(())
}

pub fn attribute(sim: &mut Sim, out: Ptr<i32>, attribute: u32, device: i32) -> Result {
    // Integrated, memory pools, and virtual memory management.
    let in_cuda = [(16, 18), (88, 115), (89, 102)].into_iter().find(|(in_hip, _)| *in_hip == attribute);
    device::attribute(sim, out, in_cuda.ok_or(INVALID_VALUE)?.1, device)
}

pub fn properties(sim: &mut Sim, out: Ptr<Properties>, device: i32) -> Result {
    let (ordinal, mut words) = (sim.ordinal(device)?, [0; _]);
    (words[LUID_WORD], words[TOTAL_WORD]) =
        (usize::from_le_bytes(device::luid_of(ordinal)), sim.devices[ordinal].total);
    out.write(words)
}

pub fn enable_peer_access(sim: &mut Sim, peer: i32, flags: u32) -> Result {
    let peer = sim.started_context(peer)?;
    context::enable_peer_access(sim, peer, flags)
}

pub fn disable_peer_access(sim: &mut Sim, peer: i32) -> Result {
    let peer = sim.started_context(peer)?;
    context::disable_peer_access(sim, peer)
}

pub fn stream_device(call: &mut Call, stream: Id, out: Ptr<i32>) -> Result {
    let queue = call.queue_of(stream)?;
    out.write_int(call.contexts[&call.queues[&queue].context].device)
}

pub fn wait_value(call: &mut Call, stream: Id, address: usize, value: u32, flags: u32, mask: u32) -> Result {
    ensure(mask == u32::MAX, NOT_SUPPORTED)?;
    crate::exec::stream::wait_value(call, stream, address, value, flags)
}

pub fn allocate(sim: &mut Sim, out: Ptr<usize>, size: usize) -> Result {
    if size == 0 { out.write(0) } else { linear::allocate(sim, out, size) }
}

pub fn allocate_flagged(sim: &mut Sim, out: Ptr<usize>, size: usize, flags: u32) -> Result {
    ensure(flags <= 4, INVALID_VALUE).and_then(|()| allocate(sim, out, size))
}

pub fn allocate_rows(sim: &mut Sim, out: Ptr<usize>, pitch: Ptr<usize>, width: usize, rows: usize) -> Result {
    linear::allocate_pitched(sim, out, pitch, width, rows, 4)
}

/// The output is the address, the pitch, the width and the height.
pub fn allocate_volume(sim: &mut Sim, out: Ptr<usize>, Extent([width, height, depth]): Extent) -> Result {
    allocate_rows(sim, out, out.at(1), width, height.saturating_mul(depth))?;
    out.at(2).write(width).and(out.at(3).write(height))
}

pub fn create(sim: &mut Sim, out: Ptr<Id>, size: usize, properties: Ptr<AllocationProperties>, flags: u64) -> Result {
    let mut properties = properties.read()?;
    ensure(properties.location.kind == LOCATION_DEVICE && sim.locate(properties.location).is_ok(), INVALID_VALUE)?;
    // The runtime checks the device that is named, and then uses the current one.
    properties.location.id = sim.current_device()?.try_into().or(Err(INVALID_VALUE))?;
    vmm::create(sim, out, size, Ptr::to(&mut properties), flags)
}

fn check_one_mapping(sim: &mut Sim, address: usize, size: usize) -> Result {
    if sim.vmm.mappings.get(&address).is_some_and(|mapping| mapping.size < size) {
        return Err(sim.violation(INVALID_VALUE, "older HIP changes only the first of several mappings"));
    }
    Ok(())
}

pub fn unmap(sim: &mut Sim, address: usize, size: usize) -> Result {
    check_one_mapping(sim, address, size).and_then(|()| mapping::unmap(sim, address, size))
}

pub fn set_access(sim: &mut Sim, address: usize, size: usize, grants: Ptr<AccessDescriptor>, count: usize) -> Result {
    check_one_mapping(sim, address, size).and_then(|()| mapping::set_access(sim, address, size, grants, count))
}

fn read_attribute(sim: &mut Sim, attribute: u32, address: usize) -> Result<usize> {
    let mut value = 0usize;
    pointer::get_attribute(sim, Ptr::to(&mut value).cast(), attribute, address).map(|()| value)
}

/// Some are narrower than CUDA's, and some are missing.
pub fn pointer_attribute(sim: &mut Sim, out: Untyped, attribute: u32, address: usize) -> Result {
    let width = match attribute {
        3 | 4 | 11 => 8,
        2 | 7 | 9 | 12 => 4,
        6 | 8 | 13 => 1,
        _ => return Err(NOT_SUPPORTED),
    };
    let bytes = read_attribute(sim, attribute, address)?.to_le_bytes();
    (0..width).try_for_each(|index| out.at(index).write(bytes[index]))
}

pub fn describe_pointer(sim: &mut Sim, out: Ptr<Description>, address: usize) -> Result {
    ensure(address != 0, INVALID_VALUE)?;
    let [memory_type, device_pointer, host_pointer, device] =
        [2, 3, 4, 9].map(|attribute| read_attribute(sim, attribute, address).ok());
    out.write(Description {
        memory_type: memory_type.and_then(|kind| kind.try_into().ok()).unwrap_or(0),
        device: device.and_then(|device| device.try_into().ok()).unwrap_or(-2),
        device_pointer: device_pointer.unwrap_or(0),
        host_pointer: host_pointer.unwrap_or(0),
        ..Description::default()
    })
}
