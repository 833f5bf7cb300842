//! Address reservations and physical allocations.

use std::collections::BTreeSet;

use crate::bytes::{AddressRange, page_size};
use crate::error::{INVALID_VALUE, NOT_SUPPORTED, OUT_OF_MEMORY, Result, ensure};
use crate::state::{Id, Physical, Rdma, Sim};
use crate::types::*;

impl Sim {
    /// The device that a location names, or `None` for the host.
    pub fn locate(&self, location: Location) -> Result<Option<usize>> {
        match location.kind {
            LOCATION_DEVICE => self.ordinal(location.id).map(Some),
            LOCATION_LOCALITY_DOMAIN => self.ordinal(location.id & 0xff).map(Some),
            LOCATION_HOST | LOCATION_HOST_NUMA => Ok(None),
            _ => Err(INVALID_VALUE),
        }
    }

    pub fn held_physical(&mut self, handle: Id) -> Result<&mut Physical> {
        if self.vmm.physical.get(&handle).is_none_or(|physical| physical.references == 0) {
            return Err(self.violation(INVALID_VALUE, format_args!("use of released handle {handle:#x}")));
        }
        Ok(self.vmm.physical_mut(handle))
    }

    pub fn drop_physical_if_unused(&mut self, handle: Id) {
        let Physical { references, ref mapped_at, size, offset, has_own_file, charged_to, last_home, .. } =
            self.vmm.physical[&handle];
        if references > 0 || !mapped_at.is_empty() {
            return;
        }
        self.vmm.physical.remove(&handle);
        if !has_own_file {
            self.vmm.return_to_slab(offset, size);
        }
        let home = last_home.filter(|home| self.features.keeps_memory && self.vmm.reservations.contains_key(home));
        match (charged_to, home) {
            (Some(device), Some(home)) => self.vmm.kept.push((home, device, size)),
            (Some(device), None) => self.devices[device].refund(size),
            (None, _) => {}
        }
    }

    fn check_properties(&self, properties: &AllocationProperties) -> Result<Option<usize>> {
        ensure(self.features.vmm_supported, NOT_SUPPORTED)?;
        ensure(properties.kind == ALLOCATION_PINNED, INVALID_VALUE)?;
        self.locate(properties.location)
    }
}

pub fn granularity(sim: &mut Sim, out: Ptr<usize>, properties: Ptr<AllocationProperties>, option: u32) -> Result {
    sim.check_properties(&properties.read()?)?;
    ensure(option <= 1, INVALID_VALUE)?;
    out.write(sim.features.granularity)
}

pub fn reserve(sim: &mut Sim, out: Ptr<usize>, size: usize, alignment: usize, hint: usize, flags: u64) -> Result {
    let Sim { features, vmm, .. } = sim;
    ensure(features.vmm_supported, NOT_SUPPORTED)?;
    out.check()?;
    ensure(size > 0 && size.is_multiple_of(page_size()) && hint.is_multiple_of(page_size()), INVALID_VALUE)?;
    ensure(flags == 0 && (alignment == 0 || alignment.is_power_of_two()), INVALID_VALUE)?;
    ensure(vmm.reservations_granted < features.max_reservations, OUT_OF_MEMORY)?;
    ensure(size <= features.max_reserved_bytes.saturating_sub(vmm.reserved_bytes), OUT_OF_MEMORY)?;
    let range = AddressRange::reserve(size, alignment.max(features.granularity), hint).or(Err(OUT_OF_MEMORY))?;
    out.write(range.start)?;
    vmm.reserved_bytes += size;
    vmm.reservations_granted += 1;
    vmm.reservations.insert(range.start, range);
    Ok(())
}

pub fn free_reservation(sim: &mut Sim, address: usize, size: usize) -> Result {
    ensure(sim.vmm.reservations.get(&address).is_some_and(|range| range.size == size), INVALID_VALUE)?;
    if sim.vmm.mappings.range(address..address + size).next().is_some() {
        return Err(sim.violation(INVALID_VALUE, format_args!("reservation {address:#x} freed while mapped")));
    }
    sim.vmm.reservations.remove(&address);
    sim.vmm.reserved_bytes -= size;
    for (_, device, bytes) in sim.vmm.kept.extract_if(.., |(home, ..)| *home == address) {
        sim.devices[device].refund(bytes);
    }
    Ok(())
}

pub fn create(sim: &mut Sim, out: Ptr<Id>, size: usize, properties: Ptr<AllocationProperties>, flags: u64) -> Result {
    let properties = properties.read()?;
    let device = sim.check_properties(&properties)?;
    out.check()?;
    ensure(flags == 0 && size > 0 && size.is_multiple_of(sim.features.granularity), INVALID_VALUE)?;
    ensure(properties.handle_types <= HANDLE_FILE_DESCRIPTOR, NOT_SUPPORTED)?;
    ensure(properties.location.kind != LOCATION_HOST || properties.handle_types == 0, INVALID_VALUE)?;
    ensure(properties.location.kind != LOCATION_HOST || sim.features.has_plain_host_location, INVALID_VALUE)?;
    ensure(properties.location.kind != LOCATION_HOST_NUMA || sim.features.may_name_nodes, INVALID_VALUE)?;
    ensure(properties.rdma_capable == 0 || sim.features.rdma != Rdma::Absent, INVALID_VALUE)?;

    let (store, offset) = sim.vmm.take_from_slab(size)?;
    // An integrated GPU and its host draw on the same memory.
    let charged_to = device.or(sim.features.integrated.then_some(0));
    if let Some(device) = charged_to {
        sim.charge(device, size).inspect_err(|_| sim.vmm.return_to_slab(offset, size))?;
    }
    out.write(sim.vmm.add_physical(Physical {
        size,
        properties,
        device,
        charged_to,
        store,
        offset,
        has_own_file: false,
        references: 1,
        mapped_at: BTreeSet::new(),
        last_home: None,
    }))
}

pub fn release(sim: &mut Sim, handle: Id) -> Result {
    let physical = sim.held_physical(handle)?;
    physical.references -= 1;
    if physical.references == 0 {
        sim.vmm.held_handles -= 1;
        sim.drop_physical_if_unused(handle);
    }
    Ok(())
}

pub fn retain(sim: &mut Sim, out: Ptr<Id>, address: usize) -> Result {
    let handle = sim.vmm.mapping_containing(address).ok_or(INVALID_VALUE)?.1.handle;
    out.write(handle)?;
    let physical = sim.vmm.physical_mut(handle);
    physical.references += 1;
    if physical.references == 1 {
        sim.vmm.held_handles += 1;
    }
    Ok(())
}

pub fn properties(sim: &mut Sim, out: Ptr<AllocationProperties>, handle: Id) -> Result {
    out.write(sim.held_physical(handle)?.properties)
}
