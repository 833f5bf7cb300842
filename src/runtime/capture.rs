//! Keeps track of CUDA graph captures, during which most ways of waiting would destroy them.

use super::Runtime;
use super::streams::OnStream;
use crate::driver::{CaptureStatus, Code, Stream};

impl Runtime {
    /// Shuts out context-wide calls and records the events still owed, then lets `begin` start the capture.
    pub fn begin_capture(&self, stream: Stream, begin: impl FnOnce() -> Code) -> Code {
        let Some((device, key)) =
            self.enter(stream).map(|on| (on.state.device, *on.state.arena.timeline.key(on.lane.queue)))
        else {
            return begin();
        };
        {
            let _no_thread_is_synchronising = device.capture_gate.write();
            device.lock().arena.timeline.begin_capture(key);
        }
        let code = begin();
        let mut state = device.lock();
        if code.succeeded() {
            state.graphs.freeze_live_steps();
        } else {
            state.arena.timeline.cancel_capture(key);
        }
        code
    }

    pub fn end_capture(&self, stream: Stream, end: impl FnOnce() -> Code) -> Code {
        let code = end();
        // A failure can still have ended the capture, as when it had been invalidated.
        if (code.succeeded() || self.driver.capture_status(stream) == CaptureStatus::None)
            && let Some(OnStream { mut state, lane }) = self.enter(stream)
        {
            let key = *state.arena.timeline.key(lane.queue);
            state.arena.timeline.end_capture(key);
        }
        code
    }
}
