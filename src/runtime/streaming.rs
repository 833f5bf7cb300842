//! Acquiring and releasing a model's weights, and the copies that run ahead of them.

use super::Runtime;
use super::device::{Locked, State};
use super::models::{ModelHandle, not_a_model};
use super::reclaim::{Failure, Requester};
use super::streams::OnStream;
use crate::arena::Marks;
use crate::driver::{CaptureStatus, Context, Stream};
use crate::error::{ErrorKind, Result};
use crate::size::{Bytes, MIB};
use crate::weights::{Callbacks, HeapUse, Model, Piece, Reach, Supply, Urgency, Victims};

/// One call prefetches no more, so that the first kernels are not kept waiting for the whole resident set.
const MOST_PREFETCH_PER_CALL: usize = 256 * MIB;
/// A bulk load maps this much, and copies it while it maps the next.
const BULK_BATCH: usize = 64 * MIB;

/// The regions that a model in a region outranks.
fn lower_regions(model: &Model) -> Option<Victims> {
    model.region.map(|region| Victims { reach: Reach::Below { region, end: 0 }, callbacks: Callbacks::None })
}

impl Runtime {
    fn on_stream<T>(
        &self,
        handle: ModelHandle,
        ids: &[usize],
        stream: Stream,
        call: impl FnOnce(OnStream) -> Result<T>,
    ) -> Result<T> {
        self.in_turn(handle, || {
            let device = self.device_of_handle(handle.0)?;
            let entered = || self.enter(stream).filter(|on| on.state.device.index == device.index);
            let run = |mut on: OnStream| on.state.model(handle)?.check(ids).and_then(|()| call(on));
            let refusal = || {
                let elsewhere = ErrorKind::InvalidArgument.because("the stream is not on the model's device");
                self.key_of(stream).and(Err(elsewhere))
            };
            if let Some(on) = entered() {
                return run(on);
            }
            // PyTorch makes a device's context current only once its own kernel is about to run.
            let context = device.lock().arena.any_context().filter(|_| stream.is_default());
            let Some(context) = context else { return refusal() };
            self.driver.within(context, || Ok(entered().map_or_else(refusal, run)))?
        })
    }

    /// Makes the weights hold their bytes for the work that `stream` gets from now until they are released.
    pub fn acquire(&self, handle: ModelHandle, ids: &[usize], stream: Stream) -> Result<()> {
        let stream = stream.or(Stream::LEGACY);
        self.on_stream(handle, ids, stream, |OnStream { mut state, lane }| {
            if ids.is_empty() {
                return Ok(());
            }
            if state.arena.is_asleep() {
                return Err(state.explain(Failure::Asleep, "acquire a weight"));
            }
            let is_captured = state.arena.timeline.capture_status(stream) != CaptureStatus::None;
            let context = state.arena.timeline.key(lane.queue).context;
            state.keeping_queue(Some(lane.queue), |state| {
                let stale = if is_captured { state.step_in_capture(handle, ids) } else { state.step(handle, ids) }?;
                state.model(handle)?.hold(ids);
                let ready = self.load(state, handle, &stale, Some(Urgency::Demand), context).and_then(|_| {
                    let State { arena, models, .. } = &mut **state;
                    let model = models.get(handle.0).ok_or_else(not_a_model)?;
                    let copy = model.pending_copy(arena, ids);
                    let unordered: Marks = copy
                        .filter(|copy| is_captured || !model.follow(arena, stream, lane.queue, *copy))
                        .into_iter()
                        .collect();
                    state.wait_or_explain(&unordered)
                });
                // The prefetch comes first, so that the link has work while the host waits for a file's copy.
                ready
                    .and_then(|()| if is_captured { Ok(()) } else { self.prefetch(state, handle, context) })
                    .and_then(|()| state.verify_loads(handle, ids))
                    .or_else(|error| state.model(handle)?.let_go(ids).and(Err(error)))
            })
        })
    }

    /// The work on the weights need only be queued, on `stream`.
    pub fn release(&self, handle: ModelHandle, ids: &[usize], stream: Stream) -> Result<()> {
        let stream = stream.or(Stream::LEGACY);
        self.on_stream(handle, ids, stream, |OnStream { mut state, lane }| {
            let State { arena, models, .. } = &mut *state;
            let (model, is_short) = (models.get(handle.0).ok_or_else(not_a_model)?, arena.is_short());
            model.let_go(ids)?;
            if arena.timeline.capture_status(stream) != CaptureStatus::None {
                // The stream may have work on them from before the capture.
                model.note_use(ids, arena.timeline.mark_unsealed(lane.queue));
                return Ok(());
            }
            let mark = arena.timeline.mark(lane.queue, is_short || model.has_ring());
            model.note_use(ids, mark);
            let context = arena.timeline.key(lane.queue).context;
            self.prefetch(&mut state, handle, context)
        })
    }

    /// Loads about `most` bytes of the resident set, waits for them, and says how many are left.
    pub fn load_model(&self, handle: ModelHandle, most: usize) -> Result<usize> {
        self.with_model(handle, |state| {
            state.model(handle)?;
            state.make_way_for(handle.0);
            state.review(handle, true)?;
            let context = state
                .arena
                .any_context()
                .ok_or_else(|| ErrorKind::NoContext.because("the device has no CUDA context"))?;
            let (model, mut batches, mut chosen) = (state.model(handle)?, Vec::<Vec<usize>>::new(), 0);
            for (id, bytes) in model.unloaded() {
                if chosen >= most {
                    break;
                }
                batches.resize_with(chosen / BULK_BATCH + 1, Vec::new);
                batches[chosen / BULK_BATCH].push(id);
                chosen += bytes;
            }
            let ids = batches.concat();
            let sources: Vec<_> = ids.iter().map(|id| model.source_of(*id)).collect();
            state.unlocked(|| self.transfers.prepare(context, &sources));
            batches.iter().try_for_each(|batch| self.load(state, handle, batch, None, context).map(drop))?;
            let State { arena, models, .. } = &mut **state;
            let copy = models.get(handle.0).and_then(|model| model.pending_copy(arena, &ids));
            state.wait_or_explain(&copy.into_iter().collect())?;
            state.verify_loads(handle, &ids)?;
            Ok(state.model(handle)?.unloaded().map(|(_, bytes)| bytes).sum())
        })
    }

    fn prefetch(&self, state: &mut Locked, handle: ModelHandle, context: Context) -> Result<()> {
        let mut copied = 0;
        while copied < MOST_PREFETCH_PER_CALL
            && let Some(ids) = state.model(handle)?.next_prefetch()
        {
            // A failure belongs to the acquire that needs the weight, which will meet it again.
            copied +=
                self.load(state, handle, &ids, Some(Urgency::Prefetch), context).unwrap_or(MOST_PREFETCH_PER_CALL);
        }
        Ok(())
    }

    /// Queues the copies for stale weights, or with no urgency for their resident pages alone. Says how many bytes.
    fn load(
        &self,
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
        state.model(handle)?.hold(ids);
        let start = state.trace_clock();
        let copied = state.prepare(handle, ids, urgency, context).and_then(|ids| {
            let with_streamed = urgency.is_some();
            let Some(load) = state.model(handle)?.begin_load(ids, with_streamed) else {
                return Err(ErrorKind::NoContext.because("the model's context was destroyed meanwhile"));
            };
            let (context, stream) = (load.key.context, load.key.stream);
            let upload =
                |piece: &Piece| self.transfers.upload(context, stream, piece.address, &piece.source, piece.streamed);
            let queued = state.unlocked(|| load.pieces.iter().try_for_each(upload));
            let State { arena, models, .. } = &mut **state;
            models.get(handle.0).ok_or_else(not_a_model)?.end_load(arena, ids, &load, with_streamed, queued.is_ok());
            queued.map(|()| load.pieces.iter().map(|piece| piece.source.len()).sum())
        });
        if let (Some(start), Ok(bytes @ 1..)) = (start, &copied) {
            let name = if urgency == Some(Urgency::Prefetch) { "prefetch" } else { "load" };
            state.trace_span(("transfer", name), start, handle.0, *bytes);
        }
        state.model(handle)?.let_go(ids).and(copied)
    }
}

impl Locked<'_> {
    /// Gives the weights that must be loaded now.
    fn step(&mut self, handle: ModelHandle, ids: &[usize]) -> Result<Vec<usize>> {
        let after_another = self.models.note_running(handle.0);
        if self.in_charge != Some(handle.0) {
            self.make_way_for(handle.0);
        }
        if self.model(handle)?.is_between_passes() {
            self.trim_after_pass();
        }
        if self.model(handle)?.note_step(ids, after_another) {
            self.review(handle, false)?;
            self.trace_memory();
        }
        Ok(self.model(handle)?.advance(ids))
    }

    /// A queued copy reads the page cache when it runs, so only a check after that shows that it read the right bytes.
    fn verify_loads(&mut self, handle: ModelHandle, ids: &[usize]) -> Result<()> {
        let mut outcome = Ok(());
        for id in self.model(handle)?.unverified_among(ids) {
            let State { arena, models, .. } = &mut **self;
            let model = models.get(handle.0).ok_or_else(not_a_model)?;
            let (copy, source) = (model.pending_copy(arena, &[id]), model.source_of(id));
            self.wait_or_explain(&copy.into_iter().collect())?;
            let verdict = self.unlocked(|| source.verify());
            self.model(handle)?.note_verified(id, verdict.is_ok());
            outcome = outcome.and(verdict);
        }
        outcome
    }

    fn step_in_capture(&mut self, handle: ModelHandle, ids: &[usize]) -> Result<Vec<usize>> {
        let advice =
            "a CUDA graph cannot stream weights: acquire them before the capture, and hold them while it lives";
        self.model(handle)?.are_held(ids).then(Vec::new).ok_or_else(|| ErrorKind::Unsupported.because(advice))
    }

    fn wait_or_explain(&mut self, marks: &Marks) -> Result<()> {
        if marks.is_empty() || self.wait(marks, false) {
            Ok(())
        } else {
            Err(self.explain(Failure::Busy, "load a weight"))
        }
    }

    /// Gets memory and the link ready for held weights, and gives those that got it: for a prefetch, perhaps not all.
    fn prepare<'a>(
        &mut self,
        handle: ModelHandle,
        ids: &'a [usize],
        urgency: Option<Urgency>,
        context: Context,
    ) -> Result<&'a [usize]> {
        let mut ready = 0;
        // The model's turn is a lock too, so only the callbacks that may run in a hook are allowed.
        self.persist(Requester::Hook { queue: None, graph: None }, |State { arena, models, .. }, claim| {
            while let Some((model, id)) = models.get(handle.0).zip(ids.get(ready))
                && model.prepare(arena, *id, urgency, claim)?
            {
                ready += 1;
            }
            Ok(())
        })
        .map_err(|failure| {
            let (id, model) = (ids[ready], self.models.get(handle.0));
            let size = Bytes(model.map_or(0, |model| model.size_of(id)));
            self.explain(failure, format_args!("make room for weight {id} of {size}"))
        })?;
        loop {
            let (driver, State { arena, models, .. }) = (self.device.driver, &mut **self);
            let model = models.get(handle.0).ok_or_else(not_a_model)?;
            model.open_link(driver, arena, context)?;
            let hazards = model.clear_hazards(arena, &ids[..ready]);
            if hazards.is_empty() {
                return Ok(&ids[..ready]);
            }
            self.wait_or_explain(&hazards)?;
        }
    }

    pub fn supply(&mut self, handle: ModelHandle) -> Result<Supply> {
        let State { arena, models, regions, plain, ordered, pool, .. } = &mut **self;
        let model = models.get(handle.0).ok_or_else(not_a_model)?;
        let (used, reserved) = (std::mem::replace(&mut pool.recent_peak, pool.used), ordered.reserved());
        let heap_need = model.heap_need(HeapUse { used, reserved });
        // The need allows for the gaps between live blocks, so those that are there now count towards it.
        let for_activations = heap_need.max(model.activation_bytes()).saturating_sub(reserved - ordered.idle());
        let regrowth = heap_need.saturating_sub(reserved.max(model.activation_bytes()));
        // The plan sets this aside itself.
        let activations = model.activation_bytes().min(plain.reserved() + ordered.reserved());
        let in_regions = lower_regions(model).map_or(0, |victims| regions.evictable(victims, usize::MAX));
        Ok(Supply {
            plain: (model.held_bytes() + arena.pooled_bytes() + activations)
                .saturating_add_signed(arena.room().soft - regrowth.cast_signed()),
            idle: (plain.idle() + ordered.idle()).saturating_sub(for_activations),
            rivals: in_regions + models.evictable(usize::MAX, Some(handle.0)),
        })
    }

    /// Lets the model plan again if it should, and takes for it the memory that the plan counts on.
    pub fn review(&mut self, handle: ModelHandle, greedy: bool) -> Result<()> {
        let supply = self.supply(handle)?;
        let State { arena, models, regions, plain, ordered, .. } = &mut **self;
        let model = models.get(handle.0).ok_or_else(not_a_model)?;
        let resident = model.resident_bytes();
        let lacking = model.review(arena, supply, greedy)?;
        let (dropped, victims) = (resident.saturating_sub(model.resident_bytes()), lower_regions(model));
        models.note_dropped(handle.0, dropped);
        if lacking > 0 {
            let from_heaps = lacking.min(supply.idle);
            let mut taken = plain.shed(arena, from_heaps);
            taken += ordered.shed(arena, from_heaps.saturating_sub(taken), None);
            if let Some(victims) = victims {
                taken += regions.evict(arena, victims, lacking.saturating_sub(taken)).evicted;
            }
            models.evict(arena, lacking.saturating_sub(taken), Some(handle.0));
        }
        if arena.has_pooled_pages() {
            arena.release_pool();
        }
        Ok(())
    }
}
