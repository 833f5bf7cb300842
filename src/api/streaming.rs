//! Acquiring and releasing a model's weights, and the copies that run ahead of them. The caller has the model's turn.

use std::time::Instant;

use super::planning::{ModelHandle, find, model, review};
use super::unified::{make_way_for, trim_after_pass};
use crate::clients::model::{Piece, Urgency};
use crate::device::{Locked, OnStream};
use crate::driver::{CaptureStatus, Context, StreamKey};
use crate::error::{ErrorKind, Result};
use crate::report::{explain, trace_span};
use crate::residency::{Failure, Patience, Requester};
use crate::size::{Bytes, MIB};
use crate::timeline::Marks;
use crate::transfer::Transfers;

/// One call prefetches no more, so that the first kernels are not kept waiting for the whole resident set.
const MOST_PREFETCH_PER_CALL: usize = 256 * MIB;
/// A bulk load maps this much, and copies it while it maps the next.
const BULK_BATCH: usize = 64 * MIB;

/// How an acquire makes its weights readable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reading {
    AtOwnAddresses,
    /// For one weight.
    InPlace,
}

/// Gives the address of a weight that is to be read across the link.
pub(super) fn acquire(
    transfers: &Transfers,
    on: OnStream,
    handle: ModelHandle,
    ids: &[usize],
    reading: Reading,
) -> Result<Option<usize>> {
    let OnStream { mut state, lane } = on;
    if ids.is_empty() {
        return Ok(None);
    }
    if state.residency.is_asleep() {
        return Err(explain(&state, Failure::Asleep, "acquire a weight"));
    }
    let StreamKey { context, stream, .. } = *state.residency.timeline.key(lane.queue);
    let is_captured = state.residency.timeline.capture_status(stream) != CaptureStatus::None;
    state.keeping_queue(Some(lane.queue), |state| {
        if reading == Reading::AtOwnAddresses && !is_captured {
            let model = model(state, handle)?;
            ids.iter().try_for_each(|id| model.set_share(*id, None))?;
        }
        let stale = if is_captured { step_in_capture(state, handle, ids) } else { step(state, handle, ids) }?;
        hold(state, handle, ids)?;
        let mut make_ready = || {
            load(transfers, state, handle, &stale, Some(Urgency::Demand), context)?;
            let on_host = match reading {
                Reading::InPlace => find_on_host(transfers, state, handle, ids[0], context)?,
                _ => None,
            };
            let (residency, model) = find(state, handle)?;
            if let Some(copy) = model.pending_copy(residency, ids).filter(|_| on_host.is_none())
                && (is_captured || !model.follow(residency, stream, lane.queue, copy))
            {
                wait(state, &[copy].into_iter().collect())?;
            }
            // The prefetch comes first, so that the link has work while the host waits for a file's copy.
            if !is_captured {
                prefetch(transfers, state, handle, context)?;
            }
            verify_loads(state, handle, ids).map(|()| on_host)
        };
        make_ready().or_else(|error| let_go(state, handle, ids).and(Err(error)))
    })
}

/// Where kernels can read a held weight across the link. `None` once it has been loaded at its own address.
fn find_on_host(
    transfers: &Transfers,
    state: &mut Locked,
    handle: ModelHandle,
    id: usize,
    context: Context,
) -> Result<Option<usize>> {
    let holder = model(state, handle)?;
    if !holder.is_loaded(id) && holder.is_planned_whole(id) {
        load(transfers, state, handle, &[id], None, context)?;
    }
    if model(state, handle)?.is_loaded(id) {
        return Ok(None);
    }
    let source = model(state, handle)?.source_of(id);
    let address = state.unlocked(|| transfers.address_on_device(context, &source));
    if address.is_none() {
        // It cannot be page-locked, so it streams.
        model(state, handle)?.set_share(id, None)?;
        load(transfers, state, handle, &[id], Some(Urgency::Demand), context)?;
    }
    Ok(address)
}

pub(super) fn release(transfers: &Transfers, on: OnStream, handle: ModelHandle, ids: &[usize]) -> Result<()> {
    let OnStream { mut state, lane } = on;
    let (residency, model) = find(&mut state, handle)?;
    model.let_go(residency, ids)?;
    let StreamKey { context, stream, .. } = *residency.timeline.key(lane.queue);
    if residency.timeline.capture_status(stream) != CaptureStatus::None {
        // The stream may have work on them from before the capture.
        let mark = residency.timeline.mark_unsealed(lane.queue);
        model.note_use(residency, ids, mark);
        return Ok(());
    }
    let mark = residency.timeline.mark(lane.queue, residency.is_short() || model.ring_bytes() > 0);
    model.note_use(residency, ids, mark);
    prefetch(transfers, &mut state, handle, context)
}

pub(super) fn load_resident(
    transfers: &Transfers,
    state: &mut Locked,
    handle: ModelHandle,
    most: usize,
) -> Result<usize> {
    make_way_for(state, handle.0);
    review(state, handle, true)?;
    let no_context = || ErrorKind::NoContext.because("the device has no CUDA context");
    let context = state.residency.timeline.any_context().ok_or_else(no_context)?;
    let (loaded, mut batches, mut chosen) = (model(state, handle)?, Vec::<Vec<usize>>::new(), 0);
    for (id, bytes) in loaded.unloaded() {
        if chosen >= most {
            break;
        }
        batches.resize_with(chosen / BULK_BATCH + 1, Vec::new);
        batches[chosen / BULK_BATCH].push(id);
        chosen += bytes;
    }
    let ids = batches.concat();
    let sources: Vec<_> = ids.iter().map(|id| loaded.source_of(*id)).collect();
    state.unlocked(|| transfers.prepare(context, &sources));
    batches.iter().try_for_each(|batch| load(transfers, state, handle, batch, None, context).map(drop))?;
    wait_for_copies(state, handle, &ids)?;
    verify_loads(state, handle, &ids)?;
    Ok(model(state, handle)?.unloaded().map(|(_, bytes)| bytes).sum())
}

fn hold(state: &mut Locked, handle: ModelHandle, ids: &[usize]) -> Result<()> {
    find(state, handle).map(|(residency, model)| model.hold(residency, ids))
}

fn let_go(state: &mut Locked, handle: ModelHandle, ids: &[usize]) -> Result<()> {
    find(state, handle).and_then(|(residency, model)| model.let_go(residency, ids))
}

fn prefetch(transfers: &Transfers, state: &mut Locked, handle: ModelHandle, context: Context) -> Result<()> {
    let mut copied = 0;
    while copied < MOST_PREFETCH_PER_CALL
        && let Some(ids) = model(state, handle)?.next_prefetch()
    {
        // A failure belongs to the acquire that needs the weight, which will meet it again.
        copied +=
            load(transfers, state, handle, &ids, Some(Urgency::Prefetch), context).unwrap_or(MOST_PREFETCH_PER_CALL);
    }
    Ok(())
}

/// Queues the copies for stale weights, or with no urgency for their resident pages alone. Says how many bytes.
fn load(
    transfers: &Transfers,
    state: &mut Locked,
    handle: ModelHandle,
    ids: &[usize],
    urgency: Option<Urgency>,
    context: Context,
) -> Result<usize> {
    if ids.is_empty() {
        return Ok(0);
    }
    // The hold keeps their pages in place while the lock is let go.
    hold(state, handle, ids)?;
    let start = state.residency.trace.map(|_| Instant::now());
    let copied = prepare(state, handle, ids, urgency, context).and_then(|ids| {
        let with_streamed = urgency.is_some();
        let Some(load) = model(state, handle)?.begin_load(ids, with_streamed) else {
            return Err(ErrorKind::NoContext.because("the model's context was destroyed meanwhile"));
        };
        let StreamKey { context, stream, .. } = load.key;
        let upload = |piece: &Piece| transfers.upload(context, stream, piece.address, &piece.source, piece.streamed);
        let queued = state.unlocked(|| load.pieces.iter().try_for_each(upload));
        let (residency, model) = find(state, handle)?;
        model.end_load(residency, ids, &load, with_streamed, queued.is_ok());
        queued.map(|()| load.pieces.iter().map(|piece| piece.source.len()).sum())
    });
    if let (Some(start), Ok(bytes @ 1..)) = (start, &copied) {
        let name = if urgency == Some(Urgency::Prefetch) { "prefetch" } else { "load" };
        trace_span(&state.residency, ("transfer", name), start, handle.0, *bytes);
    }
    let_go(state, handle, ids).and(copied)
}

/// Gives the weights that must be loaded now.
fn step(state: &mut Locked, handle: ModelHandle, ids: &[usize]) -> Result<Vec<usize>> {
    let models = &mut state.clients.models;
    let after_another = models.latest_to_run.replace(handle.0) != Some(handle.0) && models.by_id.len() > 1;
    if after_another {
        state.residency.owners.note_running(handle.0);
    }
    if state.clients.in_charge != Some(handle.0) {
        make_way_for(state, handle.0);
    }
    if model(state, handle)?.is_between_passes() {
        trim_after_pass(state);
    }
    if model(state, handle)?.note_step(ids, after_another) {
        review(state, handle, false)?;
        state.note_change();
    }
    Ok(model(state, handle)?.advance(ids))
}

fn step_in_capture(state: &mut Locked, handle: ModelHandle, ids: &[usize]) -> Result<Vec<usize>> {
    let advice = "a CUDA graph cannot stream weights: acquire them before the capture, and hold them while it lives";
    let model = model(state, handle)?;
    (model.are_held(ids) && ids.iter().all(|id| model.is_loaded(*id)))
        .then(Vec::new)
        .ok_or_else(|| ErrorKind::Unsupported.because(advice))
}

/// A queued copy reads the page cache when it runs, so only a check after that shows that it read the right bytes.
fn verify_loads(state: &mut Locked, handle: ModelHandle, ids: &[usize]) -> Result<()> {
    let mut outcome = Ok(());
    for id in model(state, handle)?.unverified_among(ids) {
        wait_for_copies(state, handle, &[id])?;
        let source = model(state, handle)?.source_of(id);
        let verdict = state.unlocked(|| source.verify());
        model(state, handle)?.note_verified(id, verdict.is_ok());
        outcome = outcome.and(verdict);
    }
    outcome
}

fn wait_for_copies(state: &mut Locked, handle: ModelHandle, ids: &[usize]) -> Result<()> {
    let copy = find(state, handle).map(|(residency, model)| model.pending_copy(residency, ids))?;
    wait(state, &copy.into_iter().collect())
}

fn wait(state: &mut Locked, marks: &Marks) -> Result<()> {
    if state.wait(marks, Patience::Endless) { Ok(()) } else { Err(explain(state, Failure::Busy, "load a weight")) }
}

/// Gets memory and the link ready for held weights, and gives those that got it: for a prefetch, perhaps not all.
fn prepare<'a>(
    state: &mut Locked,
    handle: ModelHandle,
    ids: &'a [usize],
    urgency: Option<Urgency>,
    context: Context,
) -> Result<&'a [usize]> {
    let mut ready = 0;
    // The model's turn is a lock too, so only the callbacks that may run in a hook are allowed.
    let prepared = state.persist(Requester::UNORDERED_HOOK, |state, claim| {
        while let Some(((residency, model), id)) = find(state, handle).ok().zip(ids.get(ready))
            && model.prepare(residency, *id, urgency, claim)?
        {
            ready += 1;
        }
        Ok(())
    });
    if let Err(failure) = prepared {
        let (id, size) = (ids[ready], Bytes(model(state, handle)?.size_of(ids[ready])));
        return Err(explain(state, failure, format_args!("make room for weight {id} of {size}")));
    }
    loop {
        let (residency, model) = find(state, handle)?;
        model.open_link(residency, context)?;
        let hazards = model.clear_hazards(residency, &ids[..ready]);
        if hazards.is_empty() {
            return Ok(&ids[..ready]);
        }
        wait(state, &hazards)?;
    }
}
