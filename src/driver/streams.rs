//! Streams, events and capture state.

use cudarc::driver::sys::{CUevent_flags, CUstreamCaptureMode};

use super::table::call;
use super::{Code, Context, Driver, DriverResult, Event, GreenContext, Stream, twice};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CaptureStatus {
    None,
    Active,
    /// The capture is lost, or the driver will not say. Either way the stream must be left alone.
    Unusable,
}

impl Driver {
    pub fn stream_context(&self, stream: Stream) -> DriverResult<Context> {
        if self.is_hip() {
            return self.hip_stream_context(stream);
        }
        let mut context = Context::default();
        // SAFETY: the program vouches for its stream handle, and the output is a live local.
        match unsafe { call!(self.table.stream_context, stream, &mut context) } {
            // Some drivers refuse the stream of a green context here.
            Err(error) if error.code == Code::NOT_SUPPORTED => self.context_of_green(self.stream_contexts(stream)?.1),
            result => result.map(|()| context),
        }
    }

    /// The second is null unless the stream is a green context's. The first is then the primary context.
    pub(super) fn stream_contexts(&self, stream: Stream) -> DriverResult<(Context, GreenContext)> {
        let (mut context, mut green) = (Context::default(), GreenContext::default());
        // SAFETY: the program vouches for its stream handle, and the outputs are live locals.
        unsafe { call!(self.table.stream_contexts, stream, &mut context, &mut green) }.map(|()| (context, green))
    }

    pub fn capture_status(&self, stream: Stream) -> CaptureStatus {
        let mut status = 0;
        // SAFETY: the program vouches for its stream handle, and the output is a live local.
        match (unsafe { call!(self.table.is_capturing, self.native(stream), &mut status) }, status) {
            (Ok(()), 0) => CaptureStatus::None,
            (Ok(()), 1) => CaptureStatus::Active,
            _ => CaptureStatus::Unusable,
        }
    }

    /// Runs `work` in the capture mode that lets this thread query events while any thread captures.
    pub fn relaxed<T>(&self, work: impl FnOnce() -> DriverResult<T>) -> DriverResult<T> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32;
        // SAFETY: the pointer is to a live local.
        let mut exchange = || unsafe { call!(self.table.exchange_capture_mode, &mut mode) };
        exchange()?;
        let result = work();
        // The host's mode must come back, so one failure is not taken as final.
        twice(exchange)?;
        result
    }

    /// Creates an event in the current context.
    pub fn create_event(&self) -> DriverResult<Event> {
        let mut event = Event::default();
        // SAFETY: the output is a live local.
        unsafe { call!(self.table.event_create, &mut event, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32) }?;
        Ok(event)
    }

    pub fn destroy_event(&self, event: Event) -> DriverResult {
        // SAFETY: the event came from `create_event`, and its one owner destroys it once.
        unsafe { call!(self.table.event_destroy, event) }
    }

    pub fn record_event(&self, event: Event, stream: Stream) -> DriverResult {
        // SAFETY: both handles came from the driver and are live.
        unsafe { call!(self.table.event_record, event, self.native(stream)) }
    }

    pub fn can_record_context(&self) -> bool {
        self.table.context_record.function().is_some()
    }

    /// Records all the work queued in a context. It destroys any capture under way there.
    pub fn record_context(&self, event: Event, context: Context) -> DriverResult {
        // SAFETY: both handles came from the driver and are live.
        unsafe { call!(self.table.context_record, context, event) }
    }

    pub fn event_is_complete(&self, event: Event) -> DriverResult<bool> {
        // SAFETY: the event came from `create_event` and is live.
        match unsafe { call!(self.table.event_query, event) } {
            Err(error) if error.code == Code::NOT_READY => Ok(false),
            result => result.map(|()| true),
        }
    }
}
