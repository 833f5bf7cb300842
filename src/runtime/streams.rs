//! From a stream handle to its device and queue, with no driver call when warm.

use std::cell::Cell;

use super::Runtime;
use super::device::Locked;
use crate::arena::{Lane, StreamKey};
use crate::driver::{CaptureStatus, Context, Stream, twice};
use crate::error::{ErrorKind, Result};
use crate::sync;

const RECENT_STREAMS: usize = 8;

/// What a handle meant when this thread last used it. It holds for as long as no queue has closed.
#[derive(Clone, Copy)]
struct Recent {
    stream: Stream,
    context: Context,
    device: usize,
    closings: u64,
    lane: Lane,
}

sync::per_thread!(static RECENT: [Cell<Option<Recent>>; RECENT_STREAMS] = const { [const { Cell::new(None) }; RECENT_STREAMS] });

#[inline]
fn recent_slot(stream: Stream) -> usize {
    stream.0.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (usize::BITS - RECENT_STREAMS.ilog2())
}

/// A stream that the calling thread is using, with its device locked.
pub(super) struct OnStream<'a> {
    pub state: Locked<'a>,
    pub lane: Lane,
}

impl Runtime {
    /// The null handle must already have been replaced by the stream that it stands for.
    pub(super) fn key_of(&self, stream: Stream) -> Result<StreamKey> {
        let context = if stream.is_default() {
            let no_context = || ErrorKind::NoContext.because("a default stream needs a current CUDA context");
            self.driver.current_context().ok_or_else(no_context)?
        } else {
            self.driver.stream_context(stream)?
        };
        Ok(StreamKey::new(context, stream))
    }

    pub(super) fn enter(&self, stream: Stream) -> Option<OnStream<'_>> {
        self.enter_recent(stream).or_else(|| self.enter_afresh(stream))
    }

    #[inline(always)]
    pub(super) fn enter_recent(&self, stream: Stream) -> Option<OnStream<'_>> {
        let recent = RECENT.with(|recent| recent[recent_slot(stream)].get())?;
        if recent.stream != stream || (stream.is_default() && self.driver.current_context() != Some(recent.context)) {
            return None;
        }
        let state = self.device_at(recent.device)?.lock();
        (state.arena.timeline.closings() == recent.closings).then_some(OnStream { state, lane: recent.lane })
    }

    #[cold]
    fn enter_afresh(&self, stream: Stream) -> Option<OnStream<'_>> {
        // A free of vramp's memory cannot be left to the driver, so one failure is not taken as final.
        let find = || self.key_of(stream).and_then(|key| Ok((key, self.device_of(key.context)?)));
        let (key, device) = twice(find).ok()?;
        let mut state = device.lock();
        let is_unaccounted = state.arena.timeline.find(key).is_none() && !state.arena.timeline.is_capturing();
        if is_unaccounted && self.driver.capture_status(stream) == CaptureStatus::Active {
            state.unlocked(|| self.adopt_capture(key));
        }
        let timeline = &mut state.arena.timeline;
        let lane = timeline.lane(key);
        let recent = Recent { stream, context: key.context, device: device.index, closings: timeline.closings(), lane };
        RECENT.with(|all| all[recent_slot(stream)].set(Some(recent)));
        Some(OnStream { state, lane })
    }

    /// Call before a stream is destroyed. Its handle may come back as another stream.
    pub fn forget_stream(&self, stream: Stream) {
        if !stream.is_default() {
            self.devices_in_use().for_each(|device| device.lock().arena.timeline.close(stream));
            self.drop_captures(|capture| capture.stream == stream);
        }
    }
}
