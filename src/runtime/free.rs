//! `cuMemFree` and `cuMemFreeAsync`. Either accepts any pointer, from any thread, with any device current.

use super::allocations::{Allocation, Source};
use super::device::{Locked, State};
use super::streams::OnStream;
use super::{Answer, Runtime};
use crate::arena::{CaptureId, Lane, Mark, StreamKey};
use crate::driver::{CaptureStatus, Code, Context, DriverResult, Stream};
use crate::graph::{GraphBlock, Order};
use crate::sync;

/// Passes the caller's free to the driver.
pub type ToDriver<'a> = &'a dyn Fn() -> Code;

impl Runtime {
    /// Takes an allocation off its device's books. The error is the answer for an address that is not one.
    fn withdraw(&self, address: usize) -> Result<(Locked<'_>, Allocation), Answer<()>> {
        for device in self.devices_in_use() {
            let mut state = device.lock();
            if let Some(&allocation) = state.allocations.remove(address) {
                return Ok((state, allocation));
            }
            if state.arena.owns_address(address) {
                return Err(Answer::Refused(Code::INVALID_VALUE));
            }
        }
        Err(Answer::Forward)
    }

    pub fn free(&self, address: usize, to_driver: ToDriver) -> Answer<()> {
        let (mut state, allocation) = match self.withdraw(address) {
            Ok(found) => found,
            Err(answer) => return answer,
        };
        let freed = match allocation.source {
            Source::Driver(..) => return state.free_in_driver(address, allocation, None, to_driver),
            Source::Plain(_, context) => match state.synchronize(context) {
                Ok(freed) => freed,
                Err(error) => return state.restore(address, allocation, error.code),
            },
            // The caller vouches for its own work, but the block's last owner may still have some queued.
            Source::Ordered(_, queue) | Source::Graph(GraphBlock { order: Order { queue, .. }, .. }) => {
                Some(state.arena.timeline.mark_unsealed(queue))
            }
        };
        state.put(address, allocation, freed, None, None);
        Answer::Served(())
    }

    /// The warm cases read the record where it lies: copying it would cost as much as all the rest.
    #[inline(always)]
    pub fn free_async(&self, address: usize, stream: Stream, to_driver: ToDriver) -> Answer<()> {
        let Some(OnStream { mut state, lane }) =
            self.enter_recent(stream).filter(|on| !on.state.arena.timeline.is_capturing())
        else {
            return self.free_with_care(address, stream, to_driver);
        };
        let State { allocations, arena, ordered, graphs, pool, counters, .. } = &mut *state;
        let Some(allocation) = allocations.remove(address) else {
            drop(state);
            return self.free_with_care(address, stream, to_driver);
        };
        match allocation {
            Allocation { source: Source::Ordered(block, _), .. } => {
                ordered.put(*block, Some(arena.timeline.mark(lane.queue, arena.is_short())));
            }
            // A graph reuses its memory on the same stream, and gets its event at the end of the pass.
            Allocation { source: Source::Graph(block), ticket: Some(ticket), .. } => {
                let epoch = arena.timeline.mark(lane.queue, false).epoch;
                graphs.put(arena, ordered, *ticket, *block, Order { queue: lane.queue, capture: None }, epoch);
            }
            // The braces move the lock, so that the warm cases need not keep it in memory.
            &allocation => return { state }.free_on(address, allocation, stream, lane, to_driver),
        }
        if let Some(ticket) = allocation.ticket {
            graphs.end(&arena.timeline, ticket, allocation.size, Some(lane));
        }
        pool.used -= allocation.size;
        counters.frees += 1;
        Answer::Served(())
    }

    #[cold]
    fn free_with_care(&self, address: usize, stream: Stream, to_driver: ToDriver) -> Answer<()> {
        let Some(OnStream { mut state, lane }) = self.enter(stream) else { return Answer::Forward };
        if let Some(&allocation) = state.allocations.remove(address) {
            return state.free_on(address, allocation, stream, lane, to_driver);
        }
        let key = *state.arena.timeline.key(lane.queue);
        drop(state);
        self.free_from_afar(address, key, to_driver)
    }

    /// The stream's device does not own the address.
    #[cold]
    fn free_from_afar(&self, address: usize, key: StreamKey, to_driver: ToDriver) -> Answer<()> {
        match self.withdraw(address) {
            Ok((mut state, allocation)) if self.driver.capture_status(key.stream) == CaptureStatus::None => {
                let lane = state.arena.timeline.lane(key);
                let answer = state.free_on(address, allocation, key.stream, lane, to_driver);
                // This device is not told of the other's captures, so it must never record on that stream later.
                let marks = [state.arena.timeline.mark_unsealed(lane.queue)].into_iter().collect();
                state.arena.timeline.seal_now(&marks);
                answer
            }
            Ok((mut state, allocation)) => state.restore(address, allocation, Code::INVALID_VALUE),
            Err(answer) => answer,
        }
    }
}

impl Locked<'_> {
    #[cold]
    fn free_on(
        &mut self,
        address: usize,
        allocation: Allocation,
        stream: Stream,
        lane: Lane,
        to_driver: ToDriver,
    ) -> Answer<()> {
        let (short, queue) = (self.arena.is_short(), lane.queue);
        let timeline = &mut self.arena.timeline;
        let (freed, capture) = match (allocation.source, timeline.capture_status(stream)) {
            (Source::Driver(..), _) => return self.free_in_driver(address, allocation, Some(lane), to_driver),
            (_, CaptureStatus::None) => (timeline.mark(queue, short), None),
            (Source::Graph(..), _) => (timeline.mark_unsealed(queue), Some(timeline.latest_capture())),
            // A capture can free only what a capture allocated.
            _ => return self.restore(address, allocation, Code::INVALID_VALUE),
        };
        self.put(address, allocation, Some(freed), Some(lane), capture);
        Answer::Served(())
    }

    #[inline(never)]
    pub fn put(
        &mut self,
        address: usize,
        allocation: Allocation,
        freed: Option<Mark>,
        lane: Option<Lane>,
        capture: Option<CaptureId>,
    ) {
        let State { arena, plain, ordered, graphs, pool, sharing, .. } = &mut **self;
        let Allocation { size, source, ticket } = allocation;
        match source {
            Source::Plain(block, _) => {
                sharing.withdraw(address);
                plain.put(arena, block, address, size, freed);
            }
            Source::Ordered(block, _) => {
                ordered.put(block, freed);
                pool.used -= size;
            }
            Source::Graph(block) => {
                let (ticket, Mark { queue, epoch }) =
                    ticket.zip(freed).expect("a graph's block has a ticket and a mark");
                graphs.put(arena, ordered, ticket, block, Order { queue, capture }, epoch);
                pool.used -= size;
            }
            Source::Driver(charge, _) => self.refund(charge),
        }
        if let Some(ticket) = ticket {
            let State { arena, graphs, .. } = &mut **self;
            graphs.end(&arena.timeline, ticket, size, lane);
        }
        self.counters.frees += 1;
    }

    #[cold]
    fn free_in_driver(
        &mut self,
        address: usize,
        allocation: Allocation,
        lane: Option<Lane>,
        to_driver: ToDriver,
    ) -> Answer<()> {
        let code = self.keeping_queue(lane.map(|lane| lane.queue), |state| state.unlocked(to_driver));
        if !code.succeeded() {
            return self.restore(address, allocation, code);
        }
        if let Some(Lane { queue, .. }) = lane {
            let State { arena, .. } = &mut **self;
            let freed = arena.timeline.mark(queue, arena.is_short());
            arena.note_driver_free(freed);
        }
        self.put(address, allocation, None, lane, None);
        Answer::Served(())
    }

    #[cold]
    fn restore(&mut self, address: usize, allocation: Allocation, code: Code) -> Answer<()> {
        self.allocations.insert(address, allocation);
        Answer::Refused(code)
    }

    /// The wait that programs rely on `cuMemFree` for. If a capture leaves no way to wait, it gives a mark instead.
    pub fn synchronize(&mut self, context: Context) -> DriverResult<Option<Mark>> {
        let (device, driver) = (self.device, self.device.driver);
        self.unlocked(|| {
            let no_capture_begins = device.capture_gate.read();
            let is_capturing = device.lock().arena.timeline.is_capturing();
            sync::allow_any_delay();
            if !is_capturing {
                return driver.within(context, || driver.relaxed(|| driver.synchronize())).map(|()| None);
            }
            drop(no_capture_begins);
            let waited = driver.within(context, || driver.relaxed(|| driver.synchronize_beside_captures()));
            Ok(waited.is_err().then(|| device.lock().arena.timeline.mark_context(context)))
        })
    }
}
