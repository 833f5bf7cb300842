//! The driver's own memory pools.

use cudarc::driver::sys::CUmemPool_attribute;

use super::table::call;
use super::{Driver, DriverResult, Grant, Location, Ordinal, Pool, Stream, twice};

/// The pool attributes that count bytes. Each is a 64-bit integer.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolAttribute {
    Reserved = CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT as u32,
    ReservedPeak = CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH as u32,
    Used = CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT as u32,
    UsedPeak = CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH as u32,
}

impl PoolAttribute {
    pub fn from_number(number: u32) -> Option<Self> {
        [Self::Reserved, Self::ReservedPeak, Self::Used, Self::UsedPeak].into_iter().find(|a| *a as u32 == number)
    }
}

/// What the program has asked of a pool.
#[derive(Clone, Copy, Default)]
pub struct PoolPolicy {
    /// Freed memory beyond this much goes back to the device.
    pub release_threshold: usize,
    /// A stream may be made to wait for another's free.
    pub allows_waits: bool,
}

impl Driver {
    pub fn pool_policy(&self, pool: Pool) -> DriverResult<PoolPolicy> {
        use CUmemPool_attribute::{
            CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES,
        };
        let read = |attribute: CUmemPool_attribute| {
            let mut value = 0usize;
            // SAFETY: no attribute is wider than the live local. A narrower one fills its low bytes.
            unsafe { call!(self.table.pool_get, pool, attribute as u32, (&raw mut value).cast()) }.map(|()| value)
        };
        Ok(PoolPolicy {
            release_threshold: read(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)?,
            allows_waits: read(CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES)? != 0,
        })
    }

    pub fn current_pool(&self, device: Ordinal) -> DriverResult<Pool> {
        let mut pool = Pool::default();
        // SAFETY: the output is a live local.
        unsafe { call!(self.table.current_pool, &mut pool, device) }?;
        Ok(pool)
    }

    pub fn pool_access(&self, pool: Pool, device: Ordinal) -> DriverResult<Grant> {
        let mut grant = Grant::none(device);
        // SAFETY: both pointers are to live values.
        unsafe { call!(self.table.pool_get_access, &mut grant.flags, pool, &Location::of(device)) }?;
        Ok(grant)
    }

    /// The device whose memory a pool holds, or `None` for host and managed memory. Only a block can tell.
    pub fn pool_device(&self, pool: Pool, stream: Stream) -> DriverResult<Option<Ordinal>> {
        let mut address = 0;
        // SAFETY: the output is a live local, and the program vouches for both handles.
        unsafe { call!(self.table.alloc_from_pool, &mut address, 1, pool, self.native(stream)) }?;
        let device = self.device_holding(address);
        // SAFETY: the block was made above.
        let free = || unsafe { call!(self.table.free_async, address, self.native(stream)) };
        twice(free).and(device)
    }

    pub fn default_pool(&self, device: Ordinal) -> DriverResult<Pool> {
        let mut pool = Pool::default();
        // SAFETY: the output is a live local.
        unsafe { call!(self.table.default_pool, &mut pool, device) }?;
        Ok(pool)
    }

    pub fn pool_attribute(&self, pool: Pool, attribute: PoolAttribute) -> DriverResult<usize> {
        let mut bytes = 0usize;
        // SAFETY: every `PoolAttribute` is written as 64 bits, and the output is a live local of that size.
        unsafe { call!(self.table.pool_get, pool, attribute as u32, (&raw mut bytes).cast()) }?;
        Ok(bytes)
    }

    pub fn trim_pool(&self, pool: Pool, keep: usize) -> DriverResult {
        // SAFETY: the handle came from the driver.
        unsafe { call!(self.table.pool_trim, pool, keep) }
    }
}
