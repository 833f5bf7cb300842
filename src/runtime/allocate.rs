//! `cuMemAlloc` and `cuMemAllocAsync`: from a graph, else from a heap, else from the driver.

use super::allocations::{Allocation, Source};
use super::counted::DriverHeap;
use super::device::{Locked, State};
use super::reclaim::{Failure, Requester};
use super::spill::Owner;
use super::streams::OnStream;
use super::{Answer, Runtime};
use crate::arena::{CaptureId, Lane, QueueId};
use crate::driver::{CaptureStatus, Code, DriverResult, Stream};
use crate::graph::{Order, Plan, Ticket};
use crate::size::Bytes;
use crate::weights::HeapUse;

/// Asks the driver's own allocator for the memory that the caller wanted.
pub type FromDriver<'a> = &'a dyn Fn() -> DriverResult<usize>;

pub(super) type Provided = Result<(usize, Source), Failure>;

impl Runtime {
    pub fn allocate(&self, size: usize, from_driver: FromDriver) -> Answer<usize> {
        let Some((context, device)) = self.current_device().filter(|_| size > 0) else { return Answer::Forward };
        let mut state = device.lock();
        if !device.serves {
            let provided = state.provide_from_driver(size, DriverHeap::Plain(context), from_driver);
            return state.conclude(provided, size, None);
        }
        let provided = self.or_spill(&mut state, (size, Owner::Context(context)), |state, spares_headroom| {
            state.provide(size, DriverHeap::Plain(context), from_driver, |state| {
                let attempt = |state: &mut State, claim| state.plain.provide(&mut state.arena, size, claim);
                let (block, address) =
                    state.persist_within(Requester::Hook { queue: None, graph: None }, spares_headroom, attempt)?;
                Ok((address, Source::Plain(block, context)))
            })
        });
        state.conclude(provided, size, None)
    }

    /// The warm paths stay apart from each other and hand the lock on by value, so that their values stay in registers.
    #[inline(always)]
    pub fn allocate_async(&self, size: usize, stream: Stream, from_driver: FromDriver) -> Answer<usize> {
        let Some(OnStream { state, lane }) = self.enter_recent(stream).filter(|on| on.state.is_ordinary_request(size))
        else {
            return self.allocate_with_care(size, stream, from_driver);
        };
        if state.graphs.is_any_open() {
            return self.allocate_beside_graphs(state, lane, size, None, from_driver);
        }
        self.allocate_from_heap(state, None, size, Order { queue: lane.queue, capture: None }, from_driver)
    }

    #[cold]
    fn allocate_with_care(&self, size: usize, stream: Stream, from_driver: FromDriver) -> Answer<usize> {
        if size == 0 {
            return Answer::Forward;
        }
        let Some(OnStream { mut state, lane }) = self.enter(stream) else { return Answer::Forward };
        if state.arena.is_asleep() {
            return state.conclude(Err(Failure::Asleep), size, None);
        }
        if let Some(pool) = state.chosen_pool {
            drop(state);
            return self.allocate_from_pool(size, pool, stream, from_driver);
        }
        let capture = match state.arena.timeline.capture_status(stream) {
            CaptureStatus::None => None,
            CaptureStatus::Active => Some(state.arena.timeline.latest_capture()),
            CaptureStatus::Unusable => return Answer::Forward,
        };
        if size <= state.arena.ledger.budget() {
            self.allocate_beside_graphs(state, lane, size, capture, from_driver)
        } else if capture.is_some() {
            state.make_way_for_node(size);
            Answer::Forward
        } else {
            let heap = DriverHeap::Pool(state.device.default_pool());
            let beyond = |state: &mut Locked, _| state.provide(size, heap, from_driver, |_| Err(Failure::NoRoom));
            let provided = self.or_spill(&mut state, (size, Owner::Queue(lane.queue)), beyond);
            state.conclude(provided, size, None)
        }
    }

    #[inline(always)]
    fn allocate_beside_graphs(
        &self,
        mut state: Locked,
        lane: Lane,
        size: usize,
        capture: Option<CaptureId>,
        from_driver: FromDriver,
    ) -> Answer<usize> {
        let (State { arena, graphs, .. }, order) = (&mut *state, Order { queue: lane.queue, capture });
        let ticket = match graphs.begin(&arena.timeline, lane, size, order) {
            Some((ticket, Plan::Replay(block, address))) => {
                return state
                    .register(address, Allocation { size, source: Source::Graph(block), ticket: Some(ticket) });
            }
            Some((ticket, Plan::Place)) => return state.place_in_graph(self, ticket, size, order, from_driver),
            Some((ticket, Plan::Heap)) => Some(ticket),
            None => None,
        };
        self.allocate_from_heap(state, ticket, size, order, from_driver)
    }

    #[inline(always)]
    fn allocate_from_heap(
        &self,
        mut state: Locked,
        ticket: Option<Ticket>,
        size: usize,
        order: Order,
        from_driver: FromDriver,
    ) -> Answer<usize> {
        if order.capture.is_none()
            && let Some((block, address)) = state.ordered.take(size, order.queue)
        {
            return state.register(address, Allocation { size, source: Source::Ordered(block, order.queue), ticket });
        }
        state.allocate_outside_graph(self, ticket, size, order, from_driver)
    }
}

impl Locked<'_> {
    #[inline(always)]
    fn is_ordinary_request(&self, size: usize) -> bool {
        let is_calm = !self.arena.is_asleep() && !self.arena.timeline.is_capturing() && self.chosen_pool.is_none();
        is_calm && (1..=self.arena.ledger.budget()).contains(&size)
    }

    #[cold]
    fn place_in_graph(
        mut self,
        runtime: &Runtime,
        ticket: Ticket,
        size: usize,
        order: Order,
        from_driver: FromDriver,
    ) -> Answer<usize> {
        // Captured work does not run in the stream's order, so that order protects nothing for it.
        let requester = Requester::Hook { queue: order.capture.is_none().then_some(order.queue), graph: Some(ticket) };
        let attempt = |state: &mut State, claim| state.graphs.place(&mut state.arena, ticket, size, order, claim);
        let placed = self.device.mapping.as_ref().ok().and_then(|()| {
            self.keeping_queue(Some(order.queue), |state| state.persist(requester, attempt)).ok().flatten()
        });
        let Some((block, address)) = placed else {
            self.graphs.note_heap_served(ticket);
            return self.allocate_outside_graph(runtime, Some(ticket), size, order, from_driver);
        };
        self.note_pool_growth();
        self.conclude(Ok((address, Source::Graph(block))), size, Some(ticket))
    }

    #[cold]
    fn allocate_outside_graph(
        mut self,
        runtime: &Runtime,
        ticket: Option<Ticket>,
        size: usize,
        order: Order,
        from_driver: FromDriver,
    ) -> Answer<usize> {
        if order.capture.is_some() {
            // The driver makes it a node, and the CUDA graph owns the memory.
            self.void(ticket, size);
            self.make_way_for_node(size);
            return Answer::Forward;
        }
        // What a scope allocates must be vramp's in any mode, so that a capture can freeze it.
        let serves = self.device.serves || (ticket.is_some() && self.device.mapping.is_ok());
        let (queue, heap) = (order.queue, DriverHeap::Pool(self.device.default_pool()));
        let from_device = |state: &mut Locked, spares_headroom| match state.ordered.take(size, queue) {
            Some((block, address)) => Ok((address, Source::Ordered(block, queue))),
            None if serves => {
                state.provide(size, heap, from_driver, |state| state.grow_heap(size, queue, spares_headroom))
            }
            None => state.provide_from_driver(size, heap, from_driver),
        };
        let provided =
            self.keeping_queue(Some(queue), |state| runtime.or_spill(state, (size, Owner::Queue(queue)), from_device));
        self.conclude(provided, size, ticket)
    }

    /// Closes the step of an allocation that vramp did not make after all.
    fn void(&mut self, ticket: Option<Ticket>, size: usize) {
        let State { arena, graphs, .. } = &mut **self;
        ticket.into_iter().for_each(|ticket| graphs.end(&arena.timeline, ticket, size, None));
    }

    #[cold]
    fn grow_heap(&mut self, size: usize, queue: QueueId, spares_headroom: bool) -> Provided {
        let mut grow = |frugal| {
            let attempt = |State { arena, ordered, models, pool, .. }: &mut State, claim| {
                let heap = HeapUse { used: pool.recent_peak.max(pool.used + size), reserved: ordered.reserved() };
                ordered.provide(arena, size, claim, frugal, |arena, bytes| models.yield_to_heap(arena, heap, bytes))
            };
            self.persist_within(Requester::Hook { queue: Some(queue), graph: None }, spares_headroom, attempt)
        };
        let (block, address) = match grow(false) {
            Err(Failure::NoRoom) => grow(true),
            result => result,
        }?;
        self.note_pool_growth();
        Ok((address, Source::Ordered(block, queue)))
    }

    pub fn note_pool_growth(&mut self) {
        self.pool.reserved_peak = self.pool.reserved_peak.max(self.pool_reserved());
    }

    /// Tries the arena, and the driver if mapping fails.
    fn provide(
        &mut self,
        size: usize,
        heap: DriverHeap,
        from_driver: FromDriver,
        from_arena: impl FnOnce(&mut Self) -> Provided,
    ) -> Provided {
        match if size > self.arena.ledger.budget() { Err(Failure::NoRoom) } else { from_arena(self) } {
            Err(Failure::Addresses(error) | Failure::NotReady(error) | Failure::Driver(error)) => {
                tracing::warn!(size = %Bytes(size), %error, "falling back to the driver's allocator");
                self.counters.driver_fallbacks += 1;
                self.provide_from_driver(size, heap, from_driver)
            }
            Err(Failure::NoRoom) => {
                self.overcommit(size, heap, from_driver).inspect(|_| self.counters.driver_fallbacks += 1)
            }
            provided => provided,
        }
    }

    #[inline(never)]
    pub fn conclude(&mut self, provided: Provided, size: usize, ticket: Option<Ticket>) -> Answer<usize> {
        match provided {
            Ok((address, source)) => self.register(address, Allocation { size, source, ticket }),
            Err(failure) => Answer::Refused(self.refuse(failure, size, ticket)),
        }
    }

    #[inline(always)]
    fn register(&mut self, address: usize, allocation: Allocation) -> Answer<usize> {
        let State { allocations, counters, pool, refusals, .. } = &mut **self;
        refusals.note_success(allocation.size);
        *match allocation.source {
            Source::Plain(..) => &mut counters.plain_allocations,
            Source::Ordered(..) => &mut counters.ordered_allocations,
            Source::Graph(..) => &mut counters.graph_allocations,
            Source::Driver(..) => &mut counters.driver_allocations,
        } += 1;
        if matches!(allocation.source, Source::Ordered(..) | Source::Graph(..)) {
            pool.used += allocation.size;
            (pool.used_peak, pool.recent_peak) = (pool.used_peak.max(pool.used), pool.recent_peak.max(pool.used));
        }
        allocations.insert(address, allocation);
        Answer::Served(address)
    }

    #[cold]
    pub fn refuse(&mut self, failure: Failure, size: usize, ticket: Option<Ticket>) -> Code {
        self.void(ticket, size);
        self.counters.refusals += 1;
        let message = self.explain_allocation(failure, size).message;
        tracing::warn!("{message}");
        if self.device.explains {
            self.refusals.note(size, message);
        }
        match failure {
            Failure::Driver(error) => error.code,
            // A program that hears "out of memory" tries again, and would hide the failure.
            Failure::Callback { .. } => Code::UNKNOWN,
            _ => Code::OUT_OF_MEMORY,
        }
    }
}
