//! Addresses, physical memory, and the driver's own pool.

use cudarc::driver::sys::{
    CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationHandleType, CUmemAllocationProp,
    CUmemAllocationProp_st__bindgen_ty_1, CUmemAllocationType, CUmemLocation, CUmemLocationType, CUmemPool_attribute,
};

use super::table::call;
use super::{Driver, DriverResult, MemoryHandle, Ordinal, Pool};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryInfo {
    pub free: usize,
    pub total: usize,
}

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

fn location(device: Ordinal) -> CUmemLocation {
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: device.0 }
}

fn page_properties(device: Ordinal) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
        location: location(device),
        win32HandleMetaData: std::ptr::null_mut(),
        allocFlags: CUmemAllocationProp_st__bindgen_ty_1 {
            compressionType: 0,
            gpuDirectRDMACapable: 0,
            usage: 0,
            reserved: [0; 4],
        },
    }
}

impl Driver {
    /// The figures for the current context's device.
    pub fn memory_info(&self) -> DriverResult<MemoryInfo> {
        let mut info = MemoryInfo::default();
        // SAFETY: the outputs are live locals.
        unsafe { call!(self.table.memory_info, &mut info.free, &mut info.total) }?;
        Ok(info)
    }

    pub fn granularity(&self, device: Ordinal) -> DriverResult<usize> {
        const MINIMUM: u32 = 0;
        let mut bytes = 0;
        // SAFETY: both pointers are to values that outlive the call.
        unsafe { call!(self.table.granularity, &mut bytes, &page_properties(device), MINIMUM) }?;
        Ok(bytes)
    }

    pub fn reserve_addresses(&self, size: usize, alignment: usize) -> DriverResult<usize> {
        let mut address = 0;
        // SAFETY: the output is a live local.
        unsafe { call!(self.table.address_reserve, &mut address, size, alignment, 0, 0) }?;
        Ok(address)
    }

    pub fn create_page(&self, device: Ordinal, size: usize) -> DriverResult<MemoryHandle> {
        let mut handle = MemoryHandle::default();
        // SAFETY: both pointers are to values that outlive the call.
        unsafe { call!(self.table.create, &mut handle, size, &page_properties(device), 0) }?;
        Ok(handle)
    }

    pub fn release_page(&self, handle: MemoryHandle) -> DriverResult {
        // SAFETY: the handle came from `create_page`, and its one owner releases it once.
        unsafe { call!(self.table.release, handle) }
    }

    pub fn map(&self, address: usize, size: usize, handle: MemoryHandle) -> DriverResult {
        // SAFETY: the driver checks the range, and the handle came from `create_page`.
        unsafe { call!(self.table.map, address, size, 0, handle, 0) }
    }

    /// Does not wait for work that uses the range.
    pub fn unmap(&self, address: usize, size: usize) -> DriverResult {
        // SAFETY: the driver checks the range, and no Rust reference points into it.
        unsafe { call!(self.table.unmap, address, size) }
    }

    pub fn grant_access(&self, address: usize, size: usize, device: Ordinal) -> DriverResult {
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = CUmemAccessDesc { location: location(device), flags };
        // SAFETY: the pointer is to exactly one live descriptor.
        unsafe { call!(self.table.set_access, address, size, &access, 1) }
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
