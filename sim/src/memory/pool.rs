//! Memory pools and stream-ordered allocation. A pool is only books: its blocks are ordinary allocations.

use crate::error::{INVALID_DEVICE, INVALID_VALUE, NOT_SUPPORTED, OUT_OF_MEMORY, Result, ensure};
use crate::state::{Call, GROWTH, Id, Origin, Pool, Sim, footprint, new_id};
use crate::types::*;

const FIRST_REUSE_POLICY: u32 = 1;
const LAST_REUSE_POLICY: u32 = 3;
const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_CURRENT: u32 = 5;
const RESERVED_HIGH: u32 = 6;
const USED_CURRENT: u32 = 7;
const USED_HIGH: u32 = 8;

impl Sim {
    pub fn pool_mut(&mut self, pool: Id) -> &mut Pool {
        self.pools.get_mut(&pool).expect("a pool outlives its blocks")
    }

    fn checked_pool(&mut self, pool: Id) -> Result<&mut Pool> {
        self.pools.get_mut(&pool).filter(|pool| !pool.destroyed).ok_or(INVALID_VALUE)
    }

    pub fn trim_pools(&mut self, keep: impl Fn(&Pool) -> usize) {
        for pool in self.pools.values_mut() {
            let released = pool.trim(keep(pool));
            self.devices[pool.device].refund(released);
        }
    }

    pub fn return_to_pool(&mut self, id: Id, size: usize, bytes: usize, was_draining: bool) {
        let pool = self.pool_mut(id);
        if !was_draining {
            pool.note_queued_free(size, bytes);
        }
        pool.draining -= bytes;
        self.drop_pool_if_finished(id);
    }

    fn drop_pool_if_finished(&mut self, id: Id) {
        let pool = &self.pools[&id];
        if pool.destroyed && pool.used + pool.draining == 0 {
            self.devices[pool.device].refund(pool.reserved);
            self.pools.remove(&id);
        }
    }

    fn grow_pool(&mut self, id: Id, bytes: usize) -> Result {
        let Pool { device, used, reserved, max_size, .. } = self.pools[&id];
        let needed = (used + bytes).next_multiple_of(GROWTH);
        if needed > reserved {
            ensure(max_size.is_none_or(|max_size| needed <= max_size), OUT_OF_MEMORY)?;
            if needed - reserved > self.devices[device].free() {
                self.trim_pools(|pool| if pool.device == device { 0 } else { usize::MAX });
            }
            self.devices[device].charge(needed - self.pools[&id].reserved, self.features.overcommits)?;
            let pool = self.pool_mut(id);
            pool.reserved = needed;
            pool.peak_reserved = pool.peak_reserved.max(needed);
        }
        Ok(())
    }

    fn allocate_in_queue(&mut self, queue: Id, id: Id, size: usize) -> Result<usize> {
        let device = self.checked_pool(id)?.device;
        if size == 0 {
            return Ok(0);
        }
        if self.capture_of(queue)?.is_some() {
            return self.add_allocation_node(queue, device, size);
        }
        self.refuse_if_unsafe_for_capture()?;
        let bytes = footprint(size)?;
        self.grow_pool(id, bytes)?;
        let address = match self.linear.reuse(queue, id, size) {
            Some(address) => {
                self.pool_mut(id).draining -= bytes;
                address
            }
            None => self.new_allocation(size, device, None, Origin::Pool(id))?,
        };
        let pool = self.pool_mut(id);
        pool.used += bytes;
        pool.requested += size;
        pool.peak_requested = pool.peak_requested.max(pool.requested);
        Ok(address)
    }

    fn pool_location(&self, location: Location) -> Result<usize> {
        ensure(location.kind == LOCATION_DEVICE, INVALID_VALUE)?;
        self.ordinal(location.id)
    }
}

pub fn allocate(call: &mut Call, out: Ptr<usize>, size: usize, stream: Id) -> Result {
    let queue = call.queue_of(stream)?;
    let pool = call.devices[call.queue_device(queue)].current_pool;
    allocate_from(call, out, size, pool, stream)
}

pub fn allocate_from(call: &mut Call, out: Ptr<usize>, size: usize, pool: Id, stream: Id) -> Result {
    let queue = call.queue_of(stream)?;
    out.check()?;
    out.write(call.allocate_in_queue(queue, pool, size)?)
}

pub fn get_default(sim: &mut Sim, out: Ptr<Id>, device: i32) -> Result {
    out.write(sim.devices[sim.ordinal(device)?].default_pool)
}

pub fn get_current(sim: &mut Sim, out: Ptr<Id>, device: i32) -> Result {
    out.write(sim.devices[sim.ordinal(device)?].current_pool)
}

pub fn set_current(sim: &mut Sim, device: i32, pool: Id) -> Result {
    let device = sim.ordinal(device)?;
    ensure(sim.checked_pool(pool)?.device == device, INVALID_VALUE)?;
    sim.devices[device].current_pool = pool;
    Ok(())
}

pub fn create(sim: &mut Sim, out: Ptr<Id>, properties: Ptr<PoolProperties>) -> Result {
    let PoolProperties { kind, location, max_size, .. } = properties.read()?;
    ensure(kind == ALLOCATION_PINNED, INVALID_VALUE)?;
    ensure(!matches!(location.kind, LOCATION_HOST | LOCATION_HOST_NUMA), NOT_SUPPORTED)?;
    let pool = Pool { max_size: (max_size > 0).then_some(max_size), ..Pool::new(sim.pool_location(location)?) };
    let id = new_id();
    out.write(id)?;
    sim.pools.insert(id, pool);
    Ok(())
}

pub fn destroy(sim: &mut Sim, pool: Id) -> Result {
    let ordinal = sim.checked_pool(pool)?.device;
    let device = &mut sim.devices[ordinal];
    ensure(pool != device.default_pool, INVALID_VALUE)?;
    if device.current_pool == pool {
        device.current_pool = device.default_pool;
    }
    sim.pool_mut(pool).destroyed = true;
    sim.drop_pool_if_finished(pool);
    Ok(())
}

pub fn get_attribute(sim: &mut Sim, pool: Id, attribute: u32, out: Untyped) -> Result {
    let pool = sim.checked_pool(pool)?;
    let bytes = match attribute {
        FIRST_REUSE_POLICY..=LAST_REUSE_POLICY => {
            return out.cast().write(i32::from(!pool.reuse_forbidden[(attribute - FIRST_REUSE_POLICY) as usize]));
        }
        RELEASE_THRESHOLD => pool.release_threshold,
        RESERVED_CURRENT => pool.reserved,
        RESERVED_HIGH => pool.peak_reserved,
        USED_CURRENT => pool.requested,
        USED_HIGH => pool.peak_requested,
        _ => return Err(INVALID_VALUE),
    };
    out.cast().write(bytes)
}

pub fn set_attribute(sim: &mut Sim, pool: Id, attribute: u32, value: Untyped) -> Result {
    let pool = sim.checked_pool(pool)?;
    let bytes = || value.cast::<usize>().read();
    match attribute {
        FIRST_REUSE_POLICY..=LAST_REUSE_POLICY => {
            pool.reuse_forbidden[(attribute - FIRST_REUSE_POLICY) as usize] = value.cast::<i32>().read()? == 0;
        }
        RELEASE_THRESHOLD => pool.release_threshold = bytes()?,
        RESERVED_HIGH if bytes()? == 0 => pool.peak_reserved = pool.reserved,
        USED_HIGH if bytes()? == 0 => pool.peak_requested = pool.requested,
        _ => return Err(INVALID_VALUE),
    }
    Ok(())
}

pub fn trim(sim: &mut Sim, pool: Id, keep: usize) -> Result {
    let pool = sim.checked_pool(pool)?;
    let (device, released) = (pool.device, pool.trim(keep));
    sim.devices[device].refund(released);
    Ok(())
}

pub fn set_access(sim: &mut Sim, pool: Id, grants: Ptr<AccessDescriptor>, count: usize) -> Result {
    let owner = sim.checked_pool(pool)?.device;
    let mut checked = Vec::new();
    for grant in grants.read_array(count)? {
        let (device, flags) = (sim.pool_location(grant.location)?, grant.checked_flags()?);
        ensure(device != owner || flags == ACCESS_READ_WRITE, INVALID_DEVICE)?;
        checked.push((device, flags));
    }
    sim.pool_mut(pool).peer_access.extend(checked);
    Ok(())
}

pub fn get_access(sim: &mut Sim, out: Ptr<u32>, pool: Id, location: Ptr<Location>) -> Result {
    let device = sim.pool_location(location.read()?)?;
    out.write(sim.checked_pool(pool)?.access(device))
}
