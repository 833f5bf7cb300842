//! Regions, as a program uses them.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::limits::{check_reservation, checked_name};
use super::spreading;
use super::unified::make_way_for;
use crate::clients::region::{PageState, Region, RegionOptions, RegionStats, Signature};
use crate::device::{Devices, Locked};
use crate::driver::{CaptureStatus, Ordinal, Stream, StreamKey};
use crate::error::{Error, ErrorKind, Result};
use crate::report::{explain, trace_span};
use crate::residency::{
    Callbacks, Failure, LONG_WAIT, Patience, Reach, Requester, Residency, State, Step, Terms, in_callback,
};
use crate::size::Bytes;
use crate::timeline::{Marks, Timeline};

const TIME_BETWEEN_LOOKS: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionHandle(pub u64);

pub struct Regions {
    devices: Arc<Devices>,
}

impl Regions {
    pub fn new(devices: &Arc<Devices>) -> Self {
        Self { devices: devices.clone() }
    }

    pub fn create(&self, device: Ordinal, options: &RegionOptions) -> Result<RegionHandle> {
        check_reservation(options.size)?;
        if options.spreads_misses && options.page_out.is_some() {
            return Err(
                ErrorKind::InvalidArgument.because("a region with a page-out callback cannot spread its misses")
            );
        }
        options.page_size.map(check_reservation).transpose()?;
        let device = self.devices.numbered(device)?.require_mapping()?;
        let (mut state, id) = (device.lock(), self.devices.new_handle(device));
        let region = state.persist(Requester::Api, |state, _| Region::new(&mut state.residency, id, options));
        let what = format_args!("reserve a region of {}", Bytes(options.size));
        let region = region.map_err(|failure| explain(&state, failure, what))?;
        state.clients.regions.by_id.insert(id, region);
        Ok(RegionHandle(id))
    }

    /// Drops every page, pinned or not, with no callback, once the work that uses them has ended.
    pub fn destroy(&self, handle: RegionHandle) -> Result<()> {
        let mut state = lock_for_change(&self.devices, handle)?;
        let is_paging_out = |table: &Residency| table.owners.get(handle.0).is_some() && table.is_paging_out(handle.0);
        // Python destroys a region wherever it collects one, perhaps with a lock held that the callback needs.
        if !state.wait_until(LONG_WAIT, |state| !is_paging_out(&state.residency)) {
            return Err(explain(&state, Failure::StuckCallback, "destroy a region"));
        }
        if find(&mut state, handle).map(|(residency, region)| region.is_lent(residency))? {
            return Err(ErrorKind::InvalidArgument.because("the region holds a model; destroy that first"));
        }
        if let Some(region) = state.clients.regions.by_id.remove(&handle.0) {
            let last_use = region.destroy(&mut state.residency);
            state.return_memory(&last_use);
        }
        Ok(())
    }

    /// Backs and pins a range. `None` is a miss: nothing is pinned, and the caller uses a temporary buffer.
    pub fn fault(&self, handle: RegionHandle, offset: usize, size: usize) -> Result<Option<Signature>> {
        let mut state = lock_for_change(&self.devices, handle)?;
        // A pass over resident weights allocates nothing, so it would never notice that the headroom has gone.
        let (limits, (last_look, limits_then)) = (state.residency.arena.ledger.limits, state.clients.regions.last_look);
        if last_look.elapsed() > TIME_BETWEEN_LOOKS || limits != limits_then {
            if let Err(failure @ Failure::Callback { .. }) = look_for_room(&mut state, Requester::Api) {
                return Err(explain(&state, failure, "make room for a fault"));
            }
            state.clients.regions.last_look = (Instant::now(), limits);
        }
        let range = checked_range(find(&mut state, handle)?.1, offset, size)?;
        spreading::review(&mut state, handle.0, &range);
        let (residency, region) = find(&mut state, handle)?;
        let resident = if residency.is_asleep() { None } else { region.pin_if_resident(residency, &range) };
        let signature = if resident.is_some() { resident } else { bring_in(&mut state, handle, &range)? };
        let (residency, region) = find(&mut state, handle)?;
        let is_timed = region.note_fault(residency, &range, signature.is_none());
        state.clients.regions.awaiting_allocation = is_timed.then_some(handle.0);
        state.clients.regions.faults += 1;
        state.clients.regions.misses += u64::from(signature.is_none());
        Ok(signature)
    }

    /// Drops the pin of one fault. `streams` are those with queued work on the range; none means that any may have.
    pub fn unpin(&self, handle: RegionHandle, offset: usize, size: usize, streams: &[Stream]) -> Result<()> {
        let keys: Result<SmallVec<[StreamKey; 4]>> =
            streams.iter().map(|stream| self.devices.key_of(stream.or(Stream::LEGACY))).collect();
        if streams.is_empty() {
            // The caller's context may be one that has never allocated.
            self.devices.current();
        }
        let (keys, mut state) = (keys?, lock_for_change(&self.devices, handle)?);
        let (residency, region) = find(&mut state, handle)?;
        let range = checked_range(region, offset, size)?;
        if !region.is_pinned(&range) {
            return Err(
                ErrorKind::NotPinned.because(format!("no fault of {} at offset {offset} is pinned", Bytes(size)))
            );
        }
        let (last_use, is_captured) = mark_streams(&mut residency.timeline, &keys);
        region.unpin(residency, &range, &last_use, is_captured);
        if region.end_of(&range) > region.watermark_address() {
            let reach = Reach::Above { owner: handle.0, from: region.watermark_address() };
            evict_now(&mut state, reach, usize::MAX, false)?;
        }
        Ok(())
    }

    /// Changes the signature of a range, as after an upload that failed half-way.
    pub fn invalidate(&self, handle: RegionHandle, offset: usize, size: usize) -> Result<()> {
        self.with(handle, |residency, region| {
            checked_range(region, offset, size).map(|range| region.invalidate(residency, &range))
        })?
    }

    /// Makes the region the last to be evicted, and lifts its watermark.
    pub fn prioritize(&self, handle: RegionHandle) -> Result<()> {
        let mut state = lock_for_change(&self.devices, handle)?;
        let has_room = spreading::has_room_for_holes(&mut state, handle.0);
        let (residency, region) = find(&mut state, handle)?;
        region.begin_turn(residency, has_room);
        residency.owners.prioritize(handle.0, true);
        make_way_for(&mut state, handle.0);
        Ok(())
    }

    /// Makes the region the first to be evicted.
    pub fn deprioritize(&self, handle: RegionHandle) -> Result<()> {
        find(&mut lock_for_change(&self.devices, handle)?, handle)
            .map(|(table, _)| table.owners.prioritize(handle.0, false))
    }

    /// Sets the watermark whatever the floor, and evicts the unpinned pages above it. If one cannot be saved, the
    /// watermark stays where it was.
    pub fn set_watermark(&self, handle: RegionHandle, bytes: usize) -> Result<()> {
        let mut state = lock_for_change(&self.devices, handle)?;
        let (residency, region) = find(&mut state, handle)?;
        let earlier = region.stats(residency).watermark;
        region.set_watermark(residency, bytes);
        let reach = Reach::Above { owner: handle.0, from: region.watermark_address() };
        evict_now(&mut state, reach, usize::MAX, true).map(drop).inspect_err(|_| {
            let _ = find(&mut state, handle).map(|(residency, region)| region.set_watermark(residency, earlier));
        })
    }

    pub fn set_floor(&self, handle: RegionHandle, bytes: usize) -> Result<()> {
        find(&mut lock_for_change(&self.devices, handle)?, handle).map(|(table, region)| region.set_floor(table, bytes))
    }

    /// Evicts at least `bytes` from the top of the region if pins and the floor allow, and says how much went.
    pub fn evict(&self, handle: RegionHandle, bytes: usize) -> Result<usize> {
        let mut state = lock_for_change(&self.devices, handle)?;
        find(&mut state, handle)?.1.note_steering();
        evict_now(&mut state, Reach::Within(handle.0), bytes, true)
    }

    pub fn stats(&self, handle: RegionHandle) -> Result<RegionStats> {
        self.with(handle, |residency, region| region.stats(residency))
    }

    /// The states of the first `most` pages.
    pub fn page_states(&self, handle: RegionHandle, most: usize) -> Result<Vec<PageState>> {
        self.with(handle, |residency, region| region.page_states(residency, most))
    }

    pub fn set_name(&self, handle: RegionHandle, name: &str) -> Result<()> {
        self.with(handle, |residency, _| checked_name(name).map(|name| residency.owners[handle.0].name = name))?
    }

    fn with<T>(&self, handle: RegionHandle, call: impl FnOnce(&mut Residency, &mut Region) -> T) -> Result<T> {
        find(&mut self.devices.of_handle(handle.0)?.lock(), handle).map(|(residency, region)| call(residency, region))
    }
}

/// Locks a region's device for a call that may evict, which a page-out callback must not make.
pub(super) fn lock_for_change(devices: &Devices, region: RegionHandle) -> Result<Locked<'_>> {
    if in_callback() {
        return Err(ErrorKind::InCallback.because("a page-out callback may not change a region"));
    }
    Ok(devices.of_handle(region.0)?.lock())
}

pub(super) fn find<'a>(state: &'a mut Locked, handle: RegionHandle) -> Result<(&'a mut Residency, &'a mut Region)> {
    let State { residency, clients } = &mut **state;
    let not_a_region = || -> Error { ErrorKind::InvalidHandle.because("the handle is not a live region") };
    Ok((residency, clients.regions.by_id.get_mut(&handle.0).ok_or_else(not_a_region)?))
}

fn checked_range(region: &Region, offset: usize, size: usize) -> Result<Range<usize>> {
    let limit = region.size();
    let outside = || format!("{size} bytes at offset {offset} is not a range within the region's {limit} bytes");
    let end = offset.checked_add(size).filter(|end| size > 0 && *end <= limit);
    end.map(|end| offset..end).ok_or_else(|| ErrorKind::InvalidArgument.because(outside()))
}

#[cold]
fn bring_in(state: &mut Locked, handle: RegionHandle, range: &Range<usize>) -> Result<Option<Signature>> {
    let requester = Requester::Fault { owner: handle.0, end: find(state, handle)?.1.end_of(range) };
    let (start, fits) = (Instant::now(), range.len() <= state.residency.budget());
    let outcome = if spreading::would_be_evicted(state, handle.0, range) {
        Err(Failure::NoRoom)
    } else {
        state.persist(requester, |state, claim| match find(state, handle) {
            Ok((residency, region)) if fits => region.fault(residency, range, claim),
            _ => Ok(None),
        })
    };
    let (residency, region) = find(state, handle)?;
    let signature = match outcome {
        Ok(signature) => signature,
        Err(Failure::NoRoom) => {
            region.give_up_from(residency, range);
            None
        }
        Err(Failure::Busy | Failure::NotReady(_)) => None,
        Err(failure) => {
            return Err(explain(
                state,
                failure,
                format_args!("fault {} at offset {}", Bytes(range.len()), range.start),
            ));
        }
    };
    trace_span(residency, ("fault", if signature.is_some() { "fault" } else { "miss" }), start, handle.0, range.len());
    Ok(signature)
}

/// Also says whether a CUDA graph may have seen the memory. With no stream named, any capture may have.
fn mark_streams(timeline: &mut Timeline, keys: &[StreamKey]) -> (Marks, bool) {
    if keys.is_empty() {
        return (timeline.mark_device(), timeline.is_capturing());
    }
    let (mut marks, mut is_captured) = (Marks::default(), false);
    for key in keys {
        let (queue, is_capturing) = (timeline.queue(*key), timeline.capture_status(key.stream) != CaptureStatus::None);
        marks.add(if is_capturing { timeline.mark_unsealed(queue) } else { timeline.mark(queue, true) });
        is_captured |= is_capturing;
    }
    (marks, is_captured)
}

/// Evicts at the program's request. If it `waits`, the memory is back with the driver when it returns.
fn evict_now(state: &mut Locked, reach: Reach, bytes: usize, waits: bool) -> Result<usize> {
    let terms = Terms { callbacks: [Callbacks::All; 2], patience: Patience::Endless, ..Terms::quietly(reach) };
    let victims = state.victims(Step::Weights, terms);
    let last_use = if waits { state.residency.last_use_of(victims, bytes) } else { Marks::default() };
    let evicted = state.take(&[Step::Weights], terms, bytes);
    state.return_memory(&last_use);
    evicted.map_err(|failure| explain(state, failure, "evict"))
}

/// Gives way to another program that has taken memory, or lets the regions have back what it has returned.
pub fn look_for_room(state: &mut Locked, requester: Requester) -> Result<(), Failure> {
    let Ok(mut room) = usize::try_from(state.residency.room().soft) else {
        return state.reclaim_within(requester, false, 0);
    };
    let State { residency, clients } = &mut **state;
    let regions = &mut clients.regions.by_id;
    let ranked = residency.owners.iter().map(|(id, _)| id);
    let yielded: Vec<_> = ranked.filter(|id| regions.get(id).is_some_and(Region::has_yielded)).collect();
    for id in yielded.iter().rev() {
        room = room.saturating_sub(regions.get_mut(id).map_or(0, |region| region.regain(residency, room)));
    }
    Ok(())
}
