//! `cuMemFree` and `cuMemFreeAsync`. Either accepts any pointer, from any thread, with any device current.

use super::answer::Answer;
use crate::clients::graph::{GraphBlock, Order};
use crate::device::{Allocation, Devices, Locked, OnStream, Source};
use crate::driver::{CaptureStatus, Code, Context, DriverResult, Stream, StreamKey};
use crate::residency::State;
use crate::sync;
use crate::timeline::{CaptureId, Lane, Mark};

/// Passes the caller's free to the driver.
pub type ToDriver<'a> = &'a dyn Fn() -> Code;
/// A block that has been taken off its device's books, after its address.
type Withdrawn = (usize, Allocation);

/// The error is the answer for an address that is not an allocation's.
fn withdraw(devices: &Devices, address: usize) -> Result<(Locked<'_>, Withdrawn), Answer<()>> {
    for mut state in devices.locked() {
        if let Some(&allocation) = state.clients.blocks.allocations.remove(address) {
            return Ok((state, (address, allocation)));
        }
        if state.residency.arena.addresses.contains(address) {
            return Err(Answer::Refused(Code::INVALID_VALUE));
        }
    }
    Err(Answer::Forward)
}

pub fn plain(devices: &Devices, address: usize, to_driver: ToDriver) -> Answer<()> {
    let (mut state, block) = match withdraw(devices, address) {
        Ok(found) => found,
        Err(answer) => return answer,
    };
    let freed = match block.1.source {
        Source::Driver(..) => return in_driver(&mut state, block, None, to_driver),
        Source::Plain(_, context) => match synchronize(&mut state, context) {
            Ok(freed) => freed,
            Err(error) => return restore(&mut state, block, error.code),
        },
        // The caller vouches for its own work, but the block's last owner may still have some queued.
        Source::Ordered(_, queue) | Source::Graph(GraphBlock { order: Order { queue, .. }, .. }) => {
            Some(state.residency.timeline.mark_unsealed(queue))
        }
    };
    put(&mut state, block, freed, None, None)
}

/// Frees a block of the heap or of a graph on a stream that needs no care. If it says no, nothing has changed.
#[inline(always)]
pub fn warmly(devices: &Devices, address: usize, stream: Stream) -> bool {
    let Some(warm) = devices.warm(stream) else { return false };
    if warm.free_to_stash(address) {
        return true;
    }
    let Some(OnStream { mut state, lane }) = warm.enter_without_gathering() else { return false };
    let State { residency, clients } = &mut *state;
    !residency.timeline.is_capturing() && clients.blocks.free_warm(residency, address, lane)
}

#[cold]
pub fn ordered(devices: &Devices, address: usize, stream: Stream, to_driver: ToDriver) -> Answer<()> {
    let Some(OnStream { mut state, lane }) = devices.enter(stream) else { return Answer::Forward };
    if let Some(&allocation) = state.clients.blocks.allocations.remove(address) {
        return on_stream(state, (address, allocation), (stream, lane), false, to_driver);
    }
    let key = *state.residency.timeline.key(lane.queue);
    drop(state);
    from_afar(devices, address, key, to_driver)
}

/// The stream's device does not own the address.
#[cold]
fn from_afar(devices: &Devices, address: usize, key: StreamKey, to_driver: ToDriver) -> Answer<()> {
    match withdraw(devices, address) {
        Ok((mut state, block)) if devices.driver.capture_status(key.stream) == CaptureStatus::None => {
            let lane = state.residency.timeline.lane(key);
            // This device is not told of the other's captures, so it must never record on that stream later.
            on_stream(state, block, (key.stream, lane), true, to_driver)
        }
        Ok((mut state, block)) => restore(&mut state, block, Code::INVALID_VALUE),
        Err(answer) => answer,
    }
}

#[cold]
fn on_stream(
    mut state: Locked,
    block: Withdrawn,
    (stream, lane): (Stream, Lane),
    must_be_exact: bool,
    to_driver: ToDriver,
) -> Answer<()> {
    state.gather();
    let is_exact = must_be_exact || state.residency.wants_exact_mark(block.1.size);
    let timeline = &mut state.residency.timeline;
    let (freed, capture) = match (block.1.source, timeline.capture_status(stream)) {
        (Source::Driver(..), _) => return in_driver(&mut state, block, Some((lane, is_exact)), to_driver),
        (_, CaptureStatus::None) => (timeline.mark(lane.queue, is_exact), None),
        (Source::Graph(..), _) => (timeline.mark_unsealed(lane.queue), Some(timeline.latest_capture())),
        // A capture can free only what a capture allocated.
        _ => return restore(&mut state, block, Code::INVALID_VALUE),
    };
    put(&mut state, block, Some(freed), Some(lane), capture)
}

fn put(
    state: &mut Locked,
    block: Withdrawn,
    freed: Option<Mark>,
    lane: Option<Lane>,
    capture: Option<CaptureId>,
) -> Answer<()> {
    let State { residency, clients } = &mut **state;
    clients.blocks.put(residency, block, freed, lane, capture);
    Answer::Served(())
}

/// A stream-ordered free comes with its lane, and with whether its mark must be exact.
#[cold]
fn in_driver(state: &mut Locked, block: Withdrawn, order: Option<(Lane, bool)>, to_driver: ToDriver) -> Answer<()> {
    let lane = order.map(|(lane, _)| lane);
    let code = state.keeping_queue(lane.map(|lane| lane.queue), |state| state.unlocked(to_driver));
    if !code.succeeded() {
        return restore(state, block, code);
    }
    if let Some((lane, is_exact)) = order {
        let freed = state.residency.timeline.mark(lane.queue, is_exact);
        state.residency.note_driver_free(freed);
    }
    put(state, block, None, lane, None)
}

#[cold]
fn restore(state: &mut Locked, (address, allocation): Withdrawn, code: Code) -> Answer<()> {
    state.clients.blocks.allocations.insert(address, allocation);
    Answer::Refused(code)
}

/// The wait that programs rely on `cuMemFree` for. If a capture leaves no way to wait, it gives a mark instead.
pub(super) fn synchronize(state: &mut Locked, context: Context) -> DriverResult<Option<Mark>> {
    let (driver, timeline) = (state.residency.arena.driver, &state.residency.timeline);
    if timeline.is_capturing() {
        let waited =
            state.unlocked(|| driver.within(context, || driver.relaxed(|| driver.synchronize_beside_captures())));
        return Ok(waited.is_err().then(|| state.residency.timeline.mark_context(context)));
    }
    let counted = timeline.synchronisers().clone();
    state.unlocked(move || {
        sync::allow_any_delay();
        let waited = driver.within(context, || driver.relaxed(|| driver.synchronize()));
        drop(counted);
        waited.map(|()| None)
    })
}
