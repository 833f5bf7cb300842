//! Page-locked host memory.

use crate::bytes::Backing;
use crate::error::*;
use crate::state::{Allocation, Call, Origin, Sim};
use crate::types::Ptr;

const ALL_ALLOCATION_FLAGS: u32 = 7;
const ALL_REGISTRATION_FLAGS: u32 = 15;
const READ_ONLY: u32 = 8;

impl Sim {
    pub fn registered_bytes(&self) -> usize {
        let registered =
            self.linear.allocations.values().filter(|other| matches!(other.origin, Origin::HostRegistered));
        registered.map(|allocation| allocation.size).sum()
    }
}

pub fn allocate(sim: &mut Sim, out: Ptr<usize>, size: usize, flags: u32) -> Result {
    ensure(flags <= ALL_ALLOCATION_FLAGS, INVALID_VALUE)?;
    if size == 0 { out.write(0) } else { sim.allocate_in_context(out, size, Origin::HostAllocated) }
}

pub fn alloc_plain(sim: &mut Sim, out: Ptr<usize>, size: usize) -> Result {
    allocate(sim, out, size, 0)
}

pub fn free(call: &mut Call, address: usize) -> Result {
    match call.linear.allocations.get(&address) {
        Some(Allocation { origin: Origin::HostAllocated, .. }) => call.free_when_idle(address),
        _ => ensure(address == 0, INVALID_VALUE),
    }
}

/// Always false where there is no `/proc`.
fn maps_a_file_privately(addresses: std::ops::Range<usize>) -> bool {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    String::from_utf8_lossy(&maps).lines().any(|line| {
        let fields: Vec<_> = line.split([' ', '-']).take(2).chain(line.split(' ').skip(1).take(4)).collect();
        let [start, end, access, _, _, inode] = fields[..] else { return false };
        let [start, end] = [start, end].map(|digits| usize::from_str_radix(digits, 16).unwrap_or(0));
        access.ends_with('p') && inode != "0" && start < addresses.end && addresses.start < end
    })
}

pub fn register(sim: &mut Sim, address: usize, size: usize, flags: u32) -> Result {
    let context = sim.current_context()?;
    let end = address.checked_add(size).ok_or(INVALID_VALUE)?;
    ensure(address != 0 && size > 0 && flags <= ALL_REGISTRATION_FLAGS, INVALID_VALUE)?;
    sim.refuse_if_unsafe_for_capture()?;
    let previous = sim.linear.allocations.range(..end).next_back();
    ensure(previous.is_none_or(|(base, other)| base + other.size <= address), HOST_MEMORY_ALREADY_REGISTERED)?;
    ensure(flags & READ_ONLY == 0 || sim.features.read_only_registration, NOT_SUPPORTED)?;
    if flags & READ_ONLY != 0 && maps_a_file_privately(address..end) {
        return Err(sim.violation(NOT_SUPPORTED, "locking a private mapping of a file read-only never returns"));
    }
    let limit = sim.features.max_registered_bytes;
    ensure(limit == usize::MAX || sim.registered_bytes().saturating_add(size) <= limit, OUT_OF_MEMORY)?;
    let device = sim.contexts[&context].device;
    let allocation = Allocation::new(size, device, Some(context), Origin::HostRegistered, Backing::Process(address));
    sim.linear.allocations.insert(address, allocation);
    Ok(())
}

pub fn unregister(call: &mut Call, address: usize) -> Result {
    match call.linear.allocations.get(&address) {
        Some(Allocation { origin: Origin::HostRegistered, .. }) => call.free_when_idle(address),
        _ => Err(HOST_MEMORY_NOT_REGISTERED),
    }
}

pub fn device_pointer(sim: &mut Sim, out: Ptr<usize>, address: usize, flags: u32) -> Result {
    sim.current_context()?;
    ensure(flags == 0 && sim.linear.is_page_locked(address), INVALID_VALUE)?;
    out.write(address)
}
