//! Keeps track of CUDA graph captures, during which most ways of waiting would destroy them.
//!
//! A stream of any device can join a capture, so every device is told of each one.

use std::time::Duration;

use super::Runtime;
use super::allocations::{Allocation, Source};
use super::device::{Locked, State};
use crate::arena::StreamKey;
use crate::driver::{CaptureStatus, Code, Stream};
use crate::sync;

/// By then a thread that is synchronising is inside the driver's wait, which a new capture does not disturb. The work
/// that it waits for may itself be waiting for the capturing thread.
const LONGEST_WAIT_FOR_SYNCHRONISERS: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub(super) struct OpenCapture {
    /// The stream that it began on, or any of its streams if it began before vramp was loaded.
    key: StreamKey,
    adopted: bool,
}

impl Runtime {
    pub(super) fn adopt_capture(&self, key: StreamKey) {
        self.change_captures(|captures| captures.push(OpenCapture { key, adopted: true }));
    }

    fn key_in_use(&self, stream: Stream) -> Option<StreamKey> {
        self.enter(stream).map(|on| *on.state.arena.timeline.key(on.lane.queue))
    }

    /// Shuts out context-wide calls and records the events still owed, then lets `begin` start the capture.
    pub fn begin_capture(&self, stream: Stream, begin: impl FnOnce() -> Code) -> Code {
        let Some(key) = self.key_in_use(stream) else { return begin() };
        let capture = OpenCapture { key, adopted: false };
        self.change_captures(|captures| captures.push(capture));
        for device in self.devices_in_use() {
            sync::wait_for_readers(&device.capture_gate, LONGEST_WAIT_FOR_SYNCHRONISERS);
        }
        self.transfers.wait_for_unlocks(LONGEST_WAIT_FOR_SYNCHRONISERS);
        let code = begin();
        if code.succeeded() {
            self.devices_in_use().for_each(|device| device.lock().freeze_live_blocks());
        } else {
            self.change_captures(|captures| {
                _ = captures.iter().position(|open| *open == capture).map(|at| captures.remove(at))
            });
        }
        code
    }

    pub fn end_capture(&self, stream: Stream, end: impl FnOnce() -> Code) -> Code {
        let code = end();
        // A failure can still have ended the capture, as when it had been invalidated.
        if (code.succeeded() || self.driver.capture_status(stream) == CaptureStatus::None)
            && let Some(key) = self.key_in_use(stream)
        {
            let has_ended = |open: &OpenCapture| {
                open.key == key || (open.adopted && self.driver.capture_status(open.key.stream) == CaptureStatus::None)
            };
            self.change_captures(|captures| captures.retain(|open| !has_ended(open)));
        }
        code
    }

    /// Edits the list of open captures, and tells every device.
    pub(super) fn change_captures(&self, change: impl FnOnce(&mut Vec<OpenCapture>)) {
        let mut captures = self.captures.lock();
        change(&mut captures);
        self.transfers.set_capturing(!captures.is_empty());
        for mut state in self.devices_in_use().map(|device| device.lock()) {
            state.arena.timeline.set_open_captures(captures.len());
            state.captured_bytes *= usize::from(!captures.is_empty());
        }
        drop(captures);
        self.transfers.unlock_deferred();
    }

    /// Ends the captures that die with a stream or a context.
    pub(super) fn drop_captures(&self, dies: impl Fn(&StreamKey) -> bool) {
        if self.captures.lock().iter().any(|open| dies(&open.key)) {
            self.change_captures(|captures| captures.retain(|open| !dies(&open.key)));
        }
    }
}

impl Locked<'_> {
    fn freeze_live_blocks(&mut self) {
        let State { allocations, graphs, .. } = &mut **self;
        if !graphs.has_pass_here() {
            return;
        }
        for (address, Allocation { source, ticket, .. }) in allocations.iter_mut() {
            let Some(ticket) = ticket.filter(|ticket| graphs.is_from_pass_here(*ticket)) else { continue };
            if let Source::Ordered(block, queue) = *source {
                *source = Source::Graph(graphs.borrow(ticket, block, queue));
            }
            if let Source::Graph(block) = *source {
                graphs.freeze(ticket, block, address);
            }
        }
    }

    /// The driver provides a CUDA graph's allocation nodes, perhaps only at its launch. Idle memory makes way now.
    pub fn make_way_for_node(&mut self, size: usize) {
        self.captured_bytes = self.captured_bytes.saturating_add(size);
        if self.captured_bytes.saturating_add_signed(-self.arena.ledger.spare_on_device()) > 0 {
            self.shed_idle_memory();
            self.arena.release_pool();
        }
    }
}
