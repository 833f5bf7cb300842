//! From a stream handle to its device and queue, with no driver call when warm.

use std::cell::Cell;

use super::Runtime;
use super::device::Locked;
use crate::arena::{QueueId, StreamKey};
use crate::driver::{CaptureStatus, Stream};
use crate::error::{ErrorKind, Result};

const RECENT_STREAMS: usize = 8;

/// A guess, which is checked under the device's lock.
#[derive(Clone, Copy)]
struct Recent {
    key: StreamKey,
    device: usize,
    queue: QueueId,
}

thread_local!(static RECENT: [Cell<Option<Recent>>; RECENT_STREAMS] = const { [const { Cell::new(None) }; RECENT_STREAMS] });

#[inline]
fn recent_slot(stream: Stream) -> usize {
    stream.0.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (usize::BITS - RECENT_STREAMS.ilog2())
}

/// A stream that the calling thread is using, with its device locked.
pub(super) struct OnStream<'a> {
    pub state: Locked<'a>,
    pub key: StreamKey,
    pub queue: QueueId,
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

    #[inline]
    pub(super) fn enter(&self, stream: Stream) -> Option<OnStream<'_>> {
        if let Some(Recent { key, device, queue }) = RECENT.with(|recent| recent[recent_slot(stream)].get())
            && key.stream == stream
            && (!stream.is_default() || self.driver.current_context() == Some(key.context))
        {
            let state = self.device_at(device)?.lock();
            if state.arena.timeline.is_queue_of(queue, key) {
                return Some(OnStream { state, key, queue });
            }
        }
        self.enter_afresh(stream)
    }

    #[cold]
    fn enter_afresh(&self, stream: Stream) -> Option<OnStream<'_>> {
        // A free of vramp's memory cannot be left to the driver, so one failure is not taken as final.
        let find = || self.key_of(stream).and_then(|key| Ok((key, self.device_of(key.context)?)));
        let (key, device) = find().or_else(|_| find()).ok()?;
        let mut state = device.lock();
        let timeline = &mut state.arena.timeline;
        let is_new = timeline.find(key).is_none();
        if is_new && !timeline.is_capturing() && self.driver.capture_status(stream) == CaptureStatus::Active {
            timeline.adopt_capture();
        }
        let queue = timeline.queue(key);
        RECENT.with(|recent| recent[recent_slot(stream)].set(Some(Recent { key, device: device.index, queue })));
        Some(OnStream { state, key, queue })
    }

    /// Call before a stream is destroyed. Its handle may come back as another stream.
    pub fn forget_stream(&self, stream: Stream) {
        if !stream.is_default() {
            self.devices_in_use().for_each(|device| device.lock().arena.timeline.close(stream));
        }
    }
}
