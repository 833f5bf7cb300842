//! Where HIP differs from CUDA. It has devices where CUDA has contexts, so each device gets one context of vramp's
//! naming. Every layout and number that the two share is used under CUDA's name, and `headers` checks them all.

#[cfg(test)]
mod headers;

use std::mem::MaybeUninit;

pub use super::layouts::{DeviceProperties, Extent, PitchedPointer, PointerDescription};
use super::table::{call, invoke};
use super::{Context, Driver, DriverResult, Ordinal, Stream, twice};

pub(super) const INTEGRATED: u32 = 16;
pub(super) const SUPPORTS_MAPPING: u32 = 89;

impl Context {
    pub fn of_hip_device(device: Ordinal) -> Self {
        Self(device.0.cast_unsigned() as usize + 1)
    }

    fn hip_device(self) -> Ordinal {
        Ordinal(i32::try_from(self.0).unwrap_or(0) - 1)
    }
}

impl Driver {
    pub(super) fn hip_set_context(&self, context: Context) -> DriverResult {
        // SAFETY: the call takes no pointers.
        unsafe { call!(self.table.set_device, context.hip_device()) }
    }

    pub(super) fn hip_within<T>(&self, context: Context, work: impl FnOnce() -> DriverResult<T>) -> DriverResult<T> {
        let earlier = Context::of_hip_device(self.current_device()?);
        self.hip_set_context(context)?;
        let result = work();
        // The host's device must come back, so one failure is not taken as final.
        twice(|| self.hip_set_context(earlier))?;
        result
    }

    pub(super) fn hip_stream_context(&self, stream: Stream) -> DriverResult<Context> {
        let mut device = Ordinal::default();
        // SAFETY: the program vouches for its stream handle, and the output is a live local.
        unsafe { call!(self.table.stream_device, self.native(stream), &mut device) }?;
        Ok(Context::of_hip_device(device))
    }

    pub(super) fn hip_luid(&self, device: Ordinal) -> DriverResult<[u8; 8]> {
        let mut properties = MaybeUninit::<DeviceProperties>::zeroed();
        // SAFETY: the output is a live local of plain numbers.
        unsafe {
            call!(self.table.device_properties, properties.as_mut_ptr(), device).map(|()| properties.assume_init().luid)
        }
    }

    /// Makes `hipGetLastError` tell of a refusal of vramp's, as it would of the runtime's own. On CUDA it does nothing.
    pub fn note_out_of_memory(&self) {
        if self.is_hip() {
            // SAFETY: the output is a live temporary, and no device has that much.
            let fail = || Ok(unsafe { invoke!(self.table.alloc, &mut 0, usize::MAX / 2) });
            // In any other mode it would destroy a capture.
            let _ = self.relaxed(fail);
        }
    }
}
