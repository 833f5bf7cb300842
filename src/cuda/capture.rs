//! The beginning and the end of a CUDA graph capture.

use std::time::Duration;

use crate::device::{Allocation, Blocks, Devices, Locked, OpenCapture, Source};
use crate::driver::{CaptureStatus, Code, Stream, StreamKey};

/// By then a thread that is synchronising is inside the driver's wait, which a new capture does not disturb. The work
/// that it waits for may itself be waiting for the capturing thread.
const LONGEST_WAIT_FOR_SYNCHRONISERS: Duration = Duration::from_millis(500);

fn key_in_use(devices: &Devices, stream: Stream) -> Option<StreamKey> {
    devices.enter(stream).map(|on| *on.state.residency.timeline.key(on.lane.queue))
}

/// Shuts out context-wide calls and records the events still owed, then lets `begin` start the capture.
pub fn begin(devices: &Devices, stream: Stream, begin: impl FnOnce() -> Code) -> Code {
    let Some(key) = key_in_use(devices, stream) else { return begin() };
    let capture = OpenCapture { key, is_adopted: false };
    let pass = match devices.pass() {
        Ok(pass) => pass,
        Err(error) => return error.code,
    };
    devices.change_captures(|captures| captures.push(capture));
    drop(pass);
    for mut state in devices.locked() {
        state.wait_until(LONGEST_WAIT_FOR_SYNCHRONISERS, |state| !state.residency.timeline.synchronisers().are_any());
    }
    devices.host.transfers.wait_for_unlocks(LONGEST_WAIT_FOR_SYNCHRONISERS);
    let code = begin();
    if code.succeeded() {
        devices.locked().for_each(|mut state| freeze_live_blocks(&mut state.clients.blocks));
    } else {
        devices.change_captures(|captures| {
            _ = captures.iter().position(|open| *open == capture).map(|at| captures.remove(at))
        });
    }
    code
}

pub fn end(devices: &Devices, stream: Stream, end: impl FnOnce() -> Code) -> Code {
    let (code, is_over) = (end(), |stream| devices.driver.capture_status(stream) == CaptureStatus::None);
    // A failure can still have ended the capture, as when it had been invalidated.
    if (code.succeeded() || is_over(stream))
        && let Some(key) = key_in_use(devices, stream)
    {
        let has_ended = |open: &OpenCapture| open.key == key || (open.is_adopted && is_over(open.key.stream));
        devices.change_captures(|captures| captures.retain(|open| !has_ended(open)));
    }
    code
}

fn freeze_live_blocks(Blocks { allocations, graphs, .. }: &mut Blocks) {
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
pub(super) fn make_way_for_node(state: &mut Locked, size: usize) {
    let captured = state.clients.blocks.captured_bytes.saturating_add(size);
    state.clients.blocks.captured_bytes = captured;
    if captured.saturating_add_signed(-state.residency.arena.ledger.spare_on_device()) > 0 {
        state.shed_idle_memory();
    }
}
