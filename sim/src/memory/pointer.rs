//! Questions about a pointer.

use crate::error::{INVALID_VALUE, NOT_FOUND, NOT_SUPPORTED, Result, ensure};
use crate::state::{Id, Origin, Sim};
use crate::types::{ACCESS_NONE, ACCESS_READ_WRITE, Ptr, Untyped};

const CONTEXT: u32 = 1;
const MEMORY_TYPE: u32 = 2;
const DEVICE_POINTER: u32 = 3;
const HOST_POINTER: u32 = 4;
const SYNC_MEMOPS: u32 = 6;
const BUFFER_ID: u32 = 7;
const IS_MANAGED: u32 = 8;
const DEVICE_ORDINAL: u32 = 9;
const IS_LEGACY_IPC_CAPABLE: u32 = 10;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;
const MAPPED: u32 = 13;
const ALLOWED_HANDLE_TYPES: u32 = 14;
const IS_RDMA_CAPABLE: u32 = 15;
const ACCESS_FLAGS: u32 = 16;
const POOL: u32 = 17;
const MAPPING_SIZE: u32 = 18;
const MAPPING_BASE: u32 = 19;
const BLOCK_ID: u32 = 20;

const HOST_MEMORY: u32 = 1;
const DEVICE_MEMORY: u32 = 2;
const NO_DEVICE_ORDINAL: i32 = -2;

/// The default holds the answers for an unknown pointer.
#[derive(Default)]
struct Facts {
    context: Id,
    memory_type: u32,
    device_pointer: usize,
    host_pointer: usize,
    buffer_id: Id,
    is_managed: bool,
    sync_memops: bool,
    device: Option<usize>,
    is_legacy_ipc_capable: bool,
    /// Start and size. For VMM memory this is the whole reservation.
    range: (usize, usize),
    mapping: (usize, usize),
    handle_types: u32,
    is_rdma_capable: bool,
    access: u32,
    pool: Id,
}

impl Facts {
    fn write(&self, attribute: u32, out: Untyped) -> Result {
        let wide = |value: usize| out.cast().write(value);
        let narrow = |value: u32| out.cast().write(value);
        match attribute {
            CONTEXT => wide(self.context),
            MEMORY_TYPE => narrow(self.memory_type),
            DEVICE_POINTER => wide(self.device_pointer),
            HOST_POINTER => wide(self.host_pointer),
            BUFFER_ID | BLOCK_ID => wide(self.buffer_id),
            IS_MANAGED => narrow(self.is_managed.into()),
            DEVICE_ORDINAL => match self.device {
                Some(device) => out.cast().write_int(device),
                None => out.cast().write(NO_DEVICE_ORDINAL),
            },
            IS_LEGACY_IPC_CAPABLE => narrow(self.is_legacy_ipc_capable.into()),
            RANGE_START => wide(self.range.0),
            RANGE_SIZE => wide(self.range.1),
            MAPPED => narrow((self.memory_type != 0).into()),
            SYNC_MEMOPS => narrow(self.sync_memops.into()),
            ALLOWED_HANDLE_TYPES => wide(self.handle_types as usize),
            IS_RDMA_CAPABLE => narrow(self.is_rdma_capable.into()),
            ACCESS_FLAGS => narrow(self.access),
            POOL => wide(self.pool),
            MAPPING_BASE => wide(self.mapping.0),
            MAPPING_SIZE => wide(self.mapping.1),
            _ => Err(INVALID_VALUE),
        }
    }
}

impl Sim {
    fn facts(&mut self, address: usize) -> Option<Facts> {
        let context = self.current_context().ok();
        self.linear_facts(address, context).or_else(|| self.vmm_facts(address, context))
    }

    fn linear_facts(&self, address: usize, context: Option<Id>) -> Option<Facts> {
        let (base, allocation) = self.linear.containing(address)?;
        let (on_host, is_managed) = (allocation.origin.is_host(), matches!(allocation.origin, Origin::Managed));
        Some(Facts {
            context: allocation.context.unwrap_or(0),
            memory_type: if on_host { HOST_MEMORY } else { DEVICE_MEMORY },
            device_pointer: address,
            host_pointer: if on_host || is_managed { address } else { 0 },
            buffer_id: allocation.buffer_id,
            is_managed,
            sync_memops: allocation.sync_memops,
            device: Some(allocation.device),
            is_legacy_ipc_capable: matches!(allocation.origin, Origin::Plain),
            range: (base, allocation.size),
            mapping: (base, allocation.size),
            access: context.map_or(ACCESS_READ_WRITE, |context| self.access_to(allocation, context)),
            pool: if let Origin::Pool(pool) = allocation.origin { pool } else { 0 },
            ..Facts::default()
        })
    }

    fn vmm_facts(&self, address: usize, context: Option<Id>) -> Option<Facts> {
        let (base, mapping) = self.vmm.mapping_containing(address)?;
        let reservation = self.vmm.reservation_containing(address)?;
        let physical = &self.vmm.physical[&mapping.handle];
        Some(Facts {
            memory_type: if physical.device.is_some() { DEVICE_MEMORY } else { HOST_MEMORY },
            device_pointer: address,
            buffer_id: mapping.handle,
            device: physical.device.or(Some(0)),
            range: (reservation.start, reservation.size),
            mapping: (base, mapping.size),
            handle_types: physical.properties.handle_types,
            is_rdma_capable: physical.properties.rdma_capable != 0,
            access: context.map_or(ACCESS_NONE, |context| mapping.access(Some(self.contexts[&context].device))),
            ..Facts::default()
        })
    }
}

pub fn address_range(sim: &mut Sim, base: Ptr<usize>, size: Ptr<usize>, address: usize) -> Result {
    sim.current_context()?;
    let facts = sim.facts(address).ok_or(NOT_FOUND)?;
    base.write_unless_null(facts.mapping.0);
    size.write_unless_null(facts.mapping.1);
    Ok(())
}

pub fn get_attribute(sim: &mut Sim, out: Untyped, attribute: u32, address: usize) -> Result {
    let facts = sim.facts(address).ok_or(INVALID_VALUE)?;
    ensure(attribute != HOST_POINTER || facts.host_pointer != 0, INVALID_VALUE)?;
    facts.write(attribute, out)
}

pub fn get_attributes(sim: &mut Sim, count: u32, attributes: Ptr<u32>, outs: Ptr<Untyped>, address: usize) -> Result {
    let facts = sim.facts(address).unwrap_or_default();
    (0..count as usize).try_for_each(|index| facts.write(attributes.at(index).read()?, outs.at(index).read()?))
}

pub fn set_attribute(sim: &mut Sim, value: Ptr<u32>, attribute: u32, address: usize) -> Result {
    ensure(attribute == SYNC_MEMOPS, INVALID_VALUE)?;
    ensure(sim.vmm.mapping_containing(address).is_none(), NOT_SUPPORTED)?;
    let (base, _) = sim.linear.containing(address).ok_or(INVALID_VALUE)?;
    sim.linear.allocations.get_mut(&base).ok_or(INVALID_VALUE)?.sync_memops = value.read()? != 0;
    Ok(())
}
