//! Devices and their contexts.

use cudarc::driver::sys::CUdevice_attribute;

use super::table::call;
use super::{Context, Driver, DriverResult, Ordinal};

impl Driver {
    pub fn device_count(&self) -> DriverResult<usize> {
        let mut count = 0;
        // SAFETY: the output is a live local.
        unsafe { call!(self.table.device_count, &mut count) }?;
        Ok(usize::try_from(count).unwrap_or(0))
    }

    pub fn supports_mapping(&self, device: Ordinal) -> DriverResult<bool> {
        let attribute = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED;
        let mut value = 0;
        // SAFETY: the output is a live local.
        unsafe { call!(self.table.device_attribute, &mut value, attribute as u32, device) }?;
        Ok(value != 0)
    }

    #[inline]
    pub fn current_context(&self) -> Option<Context> {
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

    /// The device's primary context, if the program has already started it.
    pub fn active_primary_context(&self, device: Ordinal) -> Option<Context> {
        let (mut flags, mut active, mut context) = (0, 0, Context::default());
        // SAFETY: the outputs are live locals, and the release only undoes the retain.
        unsafe {
            call!(self.table.primary_state, device, &mut flags, &mut active).ok().filter(|()| active != 0)?;
            call!(self.table.primary_retain, &mut context, device).ok()?;
            let _ = call!(self.table.primary_release, device);
        }
        Some(context)
    }

    /// Runs `work` with `context` current, and leaves the thread's context as it was.
    pub fn within<T>(&self, context: Context, work: impl FnOnce() -> DriverResult<T>) -> DriverResult<T> {
        if self.current_context() == Some(context) {
            return work();
        }
        // SAFETY: the handle came from the driver.
        unsafe { call!(self.table.context_push, context) }?;
        let result = work();
        // SAFETY: the output is a live temporary.
        let pop = || unsafe { call!(self.table.context_pop, &mut Context::default()) };
        // The host's context must come back, so one failure is not taken as final.
        pop().or_else(|_| pop())?;
        result
    }

    /// Waits for the current context. It destroys any capture under way there.
    pub fn synchronize(&self) -> DriverResult {
        // SAFETY: the call takes no arguments.
        unsafe { call!(self.table.context_synchronize) }
    }
}
