//! Devices and their contexts.

use cudarc::driver::sys::{CUctx_flags, CUdevice_attribute};

use super::table::call;
use super::{Context, Driver, DriverResult, GreenContext, Ordinal, PageFeatures, Stream, hip, twice};
use crate::os;

impl Driver {
    pub fn device_count(&self) -> DriverResult<usize> {
        let mut count = 0;
        // SAFETY: the output is a live local.
        unsafe { call!(self.table.device_count, &mut count) }?;
        Ok(usize::try_from(count).unwrap_or(0))
    }

    /// The newest CUDA that the driver supports, or HIP's own version.
    pub fn version(&self) -> DriverResult<(i32, i32)> {
        let (mut number, [major, minor]) = (0, if self.is_hip() { [10_000_000, 100_000] } else { [1000, 10] });
        // SAFETY: the output is a live local.
        unsafe { call!(self.table.version, &mut number) }?;
        Ok((number / major, number % major / minor))
    }

    fn attribute(&self, device: Ordinal, attribute: u32) -> DriverResult<i32> {
        let mut value = 0;
        // SAFETY: the output is a live local.
        unsafe { call!(self.table.device_attribute, &mut value, attribute, device) }.map(|()| value)
    }

    fn has(&self, device: Ordinal, attribute: u32) -> DriverResult<bool> {
        self.attribute(device, attribute).map(|value| value != 0)
    }

    /// The NUMA node of the host that is nearest to the device, if the system has nodes.
    pub(super) fn nearest_node(&self, device: Ordinal) -> Option<i32> {
        let attribute = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID as u32;
        (!self.is_hip()).then(|| self.attribute(device, attribute).ok())?.filter(|node| *node >= 0)
    }

    pub fn supports_mapping(&self, device: Ordinal) -> DriverResult<bool> {
        let in_cuda = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED as u32;
        self.has(device, if self.is_hip() { hip::SUPPORTS_MAPPING } else { in_cuda })
    }

    /// Whether the device's memory is the host's.
    pub fn is_integrated(&self, device: Ordinal) -> bool {
        let in_cuda = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED as u32;
        twice(|| self.has(device, if self.is_hip() { hip::INTEGRATED } else { in_cuda })).unwrap_or(false)
    }

    pub fn uuid(&self, device: Ordinal) -> DriverResult<[u8; 16]> {
        let mut uuid = [0; 16];
        // SAFETY: the output is a live local.
        unsafe { call!(self.table.device_uuid, &mut uuid, device) }.map(|()| uuid)
    }

    /// How Windows knows the device.
    pub fn luid(&self, device: Ordinal) -> DriverResult<[u8; 8]> {
        if self.is_hip() {
            return self.hip_luid(device);
        }
        let mut luid = [0; 8];
        // SAFETY: the outputs are a live local and a live temporary.
        unsafe { call!(self.table.device_luid, &mut luid, &mut 0, device) }.map(|()| luid)
    }

    /// What the device claims. Only a trial shows what works.
    pub fn advertised_features(&self, device: Ordinal) -> PageFeatures {
        let [exportable, rdma] = [
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
        ]
        .map(|attribute| !self.is_hip() && twice(|| self.has(device, attribute as u32)).unwrap_or(false));
        PageFeatures { exportable: exportable && os::channel::IS_AVAILABLE, rdma, on_host: false }
    }

    pub fn devices(&self) -> impl Iterator<Item = Ordinal> + use<> {
        (0..).map(Ordinal).take(self.device_count().or_else(|_| self.device_count()).unwrap_or(0))
    }

    #[inline]
    pub fn current_context(&self) -> Option<Context> {
        if self.is_hip() {
            return self.current_device().ok().map(Context::of_hip_device);
        }
        let mut context = Context::default();
        // SAFETY: the output is a live local.
        unsafe { call!(self.table.context_current, &mut context) }.ok()?;
        (context != Context::default()).then_some(context)
    }

    pub fn current_device(&self) -> DriverResult<Ordinal> {
        let mut device = Ordinal::default();
        // SAFETY: the output is a live local.
        unsafe { call!(self.table.context_device, &mut device) }?;
        Ok(device)
    }

    pub fn primary_is_active(&self, device: Ordinal) -> DriverResult<bool> {
        if self.is_hip() {
            return Ok(true);
        }
        let (mut flags, mut active) = (0, 0);
        // SAFETY: the outputs are live locals.
        let ask = || unsafe { call!(self.table.primary_state, device, &mut flags, &mut active) };
        twice(ask)?;
        Ok(active != 0)
    }

    /// The device's primary context, if the program has already started it.
    pub fn active_primary_context(&self, device: Ordinal) -> Option<Context> {
        if self.is_hip() {
            return Some(Context::of_hip_device(device));
        }
        let mut context = Context::default();
        self.primary_is_active(device).ok().filter(|active| *active)?;
        // SAFETY: the output is a live local.
        let retain = || unsafe { call!(self.table.primary_retain, &mut context, device) };
        twice(retain).ok()?;
        // SAFETY: it only undoes the retain.
        let release = || unsafe { call!(self.table.primary_release, device) };
        let _ = twice(release);
        Some(context)
    }

    /// Runs `work` with `context` current, and leaves the thread's context as it was.
    pub fn within<T>(&self, context: Context, work: impl FnOnce() -> DriverResult<T>) -> DriverResult<T> {
        if self.current_context() == Some(context) {
            return work();
        }
        if self.is_hip() {
            return self.hip_within(context, work);
        }
        // SAFETY: the handle came from the driver.
        unsafe { call!(self.table.context_push, context) }?;
        let result = work();
        // SAFETY: the output is a live temporary.
        let pop = || unsafe { call!(self.table.context_pop, &mut Context::default()) };
        // The host's context must come back, so one failure is not taken as final.
        twice(pop)?;
        result
    }

    /// Makes the context's copies that take no stream always wait, as `SYNC_MEMOPS` does for one allocation.
    pub fn synchronise_copies_in(&self, context: Context) -> DriverResult {
        const SYNC_MEMOPS: u32 = CUctx_flags::CU_CTX_SYNC_MEMOPS as u32;
        let mut flags = 0;
        // SAFETY: the output is a live local.
        self.within(self.owner_behind(context), || unsafe {
            call!(self.table.context_flags, &mut flags)?;
            if flags & SYNC_MEMOPS != 0 { Ok(()) } else { call!(self.table.set_context_flags, flags | SYNC_MEMOPS) }
        })
    }

    /// The context that owns what is allocated in this one: the primary context for a green one, and otherwise itself.
    pub fn owner_behind(&self, context: Context) -> Context {
        if self.table.green_context.function().is_none() {
            return context;
        }
        let contexts = twice(|| self.within(context, || self.stream_contexts(Stream::LEGACY)));
        contexts.map_or(context, |(owner, _)| owner)
    }

    pub fn context_of_green(&self, green: GreenContext) -> DriverResult<Context> {
        let mut context = Context::default();
        // SAFETY: the program vouches for its handle, and the output is a live local.
        unsafe { call!(self.table.green_context, &mut context, green) }.map(|()| context)
    }

    /// Waits for the current context as `cuMemFree` does, which leaves a capture alone in relaxed mode.
    pub fn synchronize_beside_captures(&self) -> DriverResult {
        // Smaller blocks share a page, and their free may have nothing to wait for.
        const WHOLE_PAGE: usize = 2 << 20;
        let mut address = 0;
        // SAFETY: the output is a live local.
        unsafe { call!(self.table.alloc, &mut address, WHOLE_PAGE) }?;
        // SAFETY: the block was made above.
        let free = || unsafe { call!(self.table.free, address) };
        twice(free)
    }

    /// Waits for the current context. It destroys any capture under way there.
    pub fn synchronize(&self) -> DriverResult {
        // SAFETY: the call takes no arguments.
        unsafe { call!(self.table.context_synchronize) }
    }
}
