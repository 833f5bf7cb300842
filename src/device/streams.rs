//! From a stream handle to its device and queue, with no driver call when warm.

use std::cell::Cell;

use super::captures::OpenCapture;
use super::list::Devices;
use super::setup::Device;
use super::tables::Locked;
use crate::driver::{CaptureStatus, Context, Stream, StreamKey, twice};
use crate::error::{ErrorKind, Result};
use crate::sync;
use crate::timeline::Lane;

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
pub struct OnStream<'a> {
    pub state: Locked<'a>,
    pub lane: Lane,
}

/// A stream that the calling thread has used before. What it remembers of the stream may no longer hold.
pub struct Warm<'a> {
    device: &'a Device,
    closings: u64,
    lane: Lane,
}

impl<'a> Warm<'a> {
    #[inline(always)]
    pub fn allocate_from_stash(&self, size: usize) -> Option<usize> {
        let stashes = &self.device.stashes;
        if stashes.are_in_use() { stashes.allocate(self.lane.queue, self.closings, size) } else { None }
    }

    /// Says whether the block was the stream's stash's.
    #[inline(always)]
    pub fn free_to_stash(&self, address: usize) -> bool {
        self.device.stashes.are_in_use() && self.device.stashes.free(self.lane.queue, self.closings, address)
    }

    /// Call `gather` on the lock before anything but a warm allocation or free.
    #[inline(always)]
    pub fn enter_without_gathering(&self) -> Option<OnStream<'a>> {
        let state = self.device.tables.lock_without_gathering();
        (state.residency.timeline.closings() == self.closings).then_some(OnStream { state, lane: self.lane })
    }
}

impl Devices {
    /// The null handle must already have been replaced by the stream that it stands for.
    pub fn key_of(&self, stream: Stream) -> Result<StreamKey> {
        let context = if stream.is_default() {
            let no_context = || ErrorKind::NoContext.because("a default stream needs a current CUDA context");
            self.driver.current_context().ok_or_else(no_context)?
        } else {
            self.driver.stream_context(stream)?
        };
        Ok(StreamKey::new(context, stream))
    }

    pub fn enter(&self, stream: Stream) -> Option<OnStream<'_>> {
        let mut on = self.warm(stream).and_then(|warm| warm.enter_without_gathering());
        on.iter_mut().for_each(|on| on.state.gather());
        on.or_else(|| self.enter_afresh(stream))
    }

    #[inline(always)]
    pub fn warm(&self, stream: Stream) -> Option<Warm<'_>> {
        let recent = RECENT.with(|recent| recent[recent_slot(stream)].get())?;
        if recent.stream != stream || (stream.is_default() && self.driver.current_context() != Some(recent.context)) {
            return None;
        }
        Some(Warm { device: self.at(recent.device)?, closings: recent.closings, lane: recent.lane })
    }

    #[cold]
    fn enter_afresh(&self, stream: Stream) -> Option<OnStream<'_>> {
        // A free of vramp's memory cannot be left to the driver, so one failure is not taken as final.
        let find = || self.key_of(stream).and_then(|key| Ok((key, self.of_context(key.context)?)));
        let (key, device) = twice(find).ok()?;
        let mut state = device.lock();
        let is_unaccounted = state.residency.timeline.find(key).is_none() && !state.residency.timeline.is_capturing();
        if is_unaccounted && self.driver.capture_status(stream) == CaptureStatus::Active {
            state.unlocked(|| self.change_captures(|captures| captures.push(OpenCapture { key, is_adopted: true })));
        }
        let timeline = &mut state.residency.timeline;
        let lane = timeline.lane(key);
        let recent =
            Recent { stream, context: key.context, device: device.profile.index, closings: timeline.closings(), lane };
        RECENT.with(|all| all[recent_slot(stream)].set(Some(recent)));
        Some(OnStream { state, lane })
    }

    /// Call before a stream is destroyed. Its handle may come back as another stream.
    pub fn forget_stream(&self, stream: Stream) {
        if !stream.is_default() {
            self.in_use().for_each(|device| device.lock().residency.timeline.close(stream));
            self.drop_captures(|capture| capture.key.stream == stream);
        }
    }
}
