//! `cuMemAlloc` and `cuMemAllocAsync`: from a graph, else from a heap, else from the driver.

use super::answer::{Answer, FromDriver, Provided, conclude, serve, void};
use super::capture::make_way_for_node;
use super::counted::{DriverHeap, overcommit, provide_from_driver};
use super::spill::{Terms, or_spill};
use crate::arena::ALIGNMENT;
use crate::clients::graph::{Order, Plan, Ticket};
use crate::clients::model::Activations;
use crate::device::{Allocation, Devices, Locked, OnStream, Source};
use crate::driver::{CaptureStatus, Code, Pool, Stream};
use crate::os;
use crate::residency::{Asker, Claim, Failure, Need, Requester, State};
use crate::size::Bytes;
use crate::timeline::{CaptureId, Lane, QueueId};

pub fn plain(devices: &Devices, size: usize, from_driver: FromDriver) -> Answer<usize> {
    let Some((context, device)) = devices.current().filter(|_| size > 0) else { return Answer::Forward };
    let (mut state, heap) = (device.lock(), DriverHeap::Plain(context));
    let from_heap = |state: &mut Locked, terms: Terms| {
        terms.persist(state, Requester::UNORDERED_HOOK, |state, claim| {
            let State { residency, clients } = &mut **state;
            let (block, address) = clients.blocks.plain.provide(residency, size, claim)?;
            Ok((address, Source::Plain(block, context)))
        })
    };
    let provided = if device.profile.serves {
        or_spill(devices, &mut state, (size, None), |state, terms| {
            provide(state, (size, terms), heap, from_driver, |state| from_heap(state, terms))
        })
    } else {
        provide_from_driver(&mut state, size, heap, from_driver)
    };
    conclude(&mut state, provided, size, None)
}

/// The driver chooses the pitch, and rounds each row as it does a block.
pub fn pitched(devices: &Devices, width: usize, height: usize, from_driver: FromDriver) -> Answer<usize> {
    let size = width.checked_next_multiple_of(ALIGNMENT).and_then(|pitch| pitch.checked_mul(height));
    let Some((size, (context, device))) = size.zip(devices.current()) else { return Answer::Forward };
    let mut state = device.lock();
    if size == 0 || size > state.residency.arena.ledger.total {
        return Answer::Forward;
    }
    let provided = provide_from_driver(&mut state, size, DriverHeap::Plain(context), from_driver);
    conclude(&mut state, provided, size, None)
}

/// What became of a stream-ordered request on the warm path.
pub enum Warmly<'a> {
    Served(usize),
    /// A malloc graph may want it: call `in_graph`.
    BesideGraphs(OnStream<'a>),
    /// Nothing has changed: call `ordered`.
    Not,
}

/// Serves a stream-ordered block from memory that is at hand. It knows no way to the driver, so that its values stay in
/// registers.
#[inline(always)]
pub fn warmly(devices: &Devices, size: usize, stream: Stream) -> Warmly<'_> {
    let Some(warm) = devices.warm(stream) else { return Warmly::Not };
    if let Some(address) = warm.allocate_from_stash(size) {
        return Warmly::Served(address);
    }
    let Some(mut on) = warm.enter_without_gathering().filter(|on| is_ordinary(&on.state, size)) else {
        return Warmly::Not;
    };
    let (State { residency, clients }, queue) = (&mut *on.state, on.lane.queue);
    clients.regions.note_allocation(residency, queue);
    if clients.blocks.graphs.is_any_open() {
        return Warmly::BesideGraphs(on);
    }
    let Some((block, address)) = clients.blocks.ordered.take(size, queue) else { return Warmly::Not };
    let allocation = Allocation { size, source: Source::Ordered(block, queue), ticket: None };
    clients.blocks.register(residency, address, allocation);
    Warmly::Served(address)
}

#[inline(always)]
pub fn in_graph(devices: &Devices, on: OnStream, size: usize, from_driver: FromDriver) -> Answer<usize> {
    beside_graphs(devices, on.state, on.lane, size, None, from_driver)
}

#[inline(always)]
fn is_ordinary(state: &Locked, size: usize) -> bool {
    let State { residency, clients } = &**state;
    let is_calm =
        !residency.is_asleep() && !residency.timeline.is_capturing() && clients.blocks.pool.stand_in.is_none();
    is_calm && (1..=residency.budget()).contains(&size)
}

/// Serves a stream-ordered block in the default pool's place. While the program has put another pool there,
/// `from_stand_in` serves it.
#[cold]
pub(super) fn ordered(
    devices: &Devices,
    size: usize,
    stream: Stream,
    from_driver: FromDriver,
    from_stand_in: &dyn Fn(Pool) -> Answer<usize>,
) -> Answer<usize> {
    if size == 0 {
        return Answer::Forward;
    }
    let Some(OnStream { mut state, lane }) = devices.enter(stream) else { return Answer::Forward };
    if state.residency.is_asleep() {
        return conclude(&mut state, Err(Failure::Asleep), size, None);
    }
    if let Some(pool) = state.clients.blocks.pool.stand_in {
        drop(state);
        return from_stand_in(pool);
    }
    let capture = match state.residency.timeline.capture_status(stream) {
        CaptureStatus::None => None,
        CaptureStatus::Active => Some(state.residency.timeline.latest_capture()),
        CaptureStatus::Unusable => return Answer::Forward,
    };
    if size <= state.residency.budget() {
        beside_graphs(devices, state, lane, size, capture, from_driver)
    } else if capture.is_some() {
        make_way_for_node(&mut state, size);
        Answer::Forward
    } else {
        outside_graph(devices, state, None, size, Order { queue: lane.queue, capture }, from_driver)
    }
}

#[inline(always)]
fn beside_graphs(
    devices: &Devices,
    mut state: Locked,
    lane: Lane,
    size: usize,
    capture: Option<CaptureId>,
    from_driver: FromDriver,
) -> Answer<usize> {
    let (State { residency, clients }, order) = (&mut *state, Order { queue: lane.queue, capture });
    let ticket = match clients.blocks.graphs.begin(&residency.timeline, lane, size, order) {
        Some((ticket, Plan::Replay(block, address))) => {
            return serve(&mut state, address, Allocation { size, source: Source::Graph(block), ticket: Some(ticket) });
        }
        Some((ticket, Plan::Place)) => return place_in_graph(devices, state, ticket, size, order, from_driver),
        Some((ticket, Plan::Heap)) => Some(ticket),
        Some((ticket, Plan::Refuse)) => return refuse_break(&mut state, ticket, size),
        None => None,
    };
    from_heap(devices, state, ticket, size, order, from_driver)
}

#[cold]
fn refuse_break(state: &mut Locked, ticket: Ticket, size: usize) -> Answer<usize> {
    if state.clients.profile.explains {
        os::tell_user_once!("an allocation of {} was refused because it is a break in its malloc graph", Bytes(size));
    }
    void(state, Some(ticket), size);
    Answer::Refused(Code::OUT_OF_MEMORY)
}

#[inline(always)]
fn from_heap(
    devices: &Devices,
    mut state: Locked,
    ticket: Option<Ticket>,
    size: usize,
    order: Order,
    from_driver: FromDriver,
) -> Answer<usize> {
    if order.capture.is_none()
        && let Some((block, address)) = state.clients.blocks.ordered.take(size, order.queue)
    {
        return serve(&mut state, address, Allocation { size, source: Source::Ordered(block, order.queue), ticket });
    }
    outside_graph(devices, state, ticket, size, order, from_driver)
}

fn in_order(state: &Locked, queue: Option<QueueId>, graph: Option<Ticket>) -> Requester {
    let can_follow = queue.is_some() && state.clients.blocks.pool.policy.allows_waits;
    Requester::Hook { asker: Asker { queue, graph: graph.map(Ticket::graph) }, can_follow }
}

#[cold]
fn place_in_graph(
    devices: &Devices,
    mut state: Locked,
    ticket: Ticket,
    size: usize,
    order: Order,
    from_driver: FromDriver,
) -> Answer<usize> {
    // Captured work does not run in the stream's order, so that order protects nothing for it.
    let requester = in_order(&state, order.capture.is_none().then_some(order.queue), Some(ticket));
    let attempt = |state: &mut Locked, claim| {
        let State { residency, clients } = &mut **state;
        clients.blocks.graphs.place(residency, ticket, size, order, claim)
    };
    let place = |state: &mut Locked| state.persist(requester, attempt).ok().flatten();
    let placed = if state.clients.profile.can_map { state.keeping_queue(Some(order.queue), place) } else { None };
    let Some((block, address)) = placed else {
        state.clients.blocks.graphs.note_heap_served(ticket);
        return outside_graph(devices, state, Some(ticket), size, order, from_driver);
    };
    state.clients.blocks.note_pool_growth();
    conclude(&mut state, Ok((address, Source::Graph(block))), size, Some(ticket))
}

#[cold]
fn outside_graph(
    devices: &Devices,
    mut state: Locked,
    ticket: Option<Ticket>,
    size: usize,
    order: Order,
    from_driver: FromDriver,
) -> Answer<usize> {
    state.gather();
    if order.capture.is_some() {
        // The driver makes it a node, and the CUDA graph owns the memory.
        void(&mut state, ticket, size);
        make_way_for_node(&mut state, size);
        return Answer::Forward;
    }
    // What a scope allocates must be vramp's in any mode, so that a capture can freeze it.
    let serves = state.clients.profile.serves || (ticket.is_some() && state.clients.profile.can_map);
    let (queue, heap) = (order.queue, DriverHeap::Pool(state.clients.blocks.pool.handle));
    let take = |state: &mut Locked| {
        (size <= state.residency.budget()).then(|| state.clients.blocks.ordered.take(size, queue))?
    };
    let from_device = |state: &mut Locked, terms| match take(state) {
        Some((block, address)) => Ok((address, Source::Ordered(block, queue))),
        None if serves => {
            provide(state, (size, terms), heap, from_driver, |state| grow_heap(state, size, queue, terms))
        }
        None => provide_from_driver(state, size, heap, from_driver),
    };
    let provided = state.keeping_queue(Some(queue), |state| or_spill(devices, state, (size, Some(queue)), from_device));
    conclude(&mut state, provided, size, ticket)
}

#[cold]
fn grow_heap(state: &mut Locked, size: usize, queue: QueueId, terms: Terms) -> Provided {
    let mut grow = |frugal| {
        terms.persist(state, in_order(state, Some(queue), None), |state, claim: Claim| {
            let State { residency, clients } = &mut **state;
            let (heap, pool) = (&mut clients.blocks.ordered, &clients.blocks.pool);
            if residency.owners.iter().any(|(_, owner)| owner.streams_beside.is_some()) {
                let (used, reserved) = (pool.peak_since_review().max(pool.used + size), heap.reserved());
                let wanted = match heap.grow(residency, size, claim, frugal) {
                    Ok(grown) => return Ok(grown),
                    Err(Need::Memory(shortfall)) => shortfall.wanted,
                    Err(_) => 0,
                };
                state.take_from_streaming(wanted, |seen| {
                    wanted > 0 && reserved + wanted <= Activations::allowance(used.max(seen))
                });
            }
            let State { residency, clients } = &mut **state;
            clients.blocks.ordered.provide(residency, size, claim, frugal)
        })
    };
    let (block, address) = match grow(false) {
        Err(Failure::NoRoom) if terms == Terms::LastChance => grow(true),
        result => result,
    }?;
    state.clients.blocks.note_pool_growth();
    Ok((address, Source::Ordered(block, queue)))
}

/// Tries the arena, and the driver if mapping fails.
fn provide(
    state: &mut Locked,
    (size, terms): (usize, Terms),
    heap: DriverHeap,
    from_driver: FromDriver,
    from_arena: impl FnOnce(&mut Locked) -> Provided,
) -> Provided {
    if terms == Terms::Spill {
        return from_arena(state);
    }
    match if size > state.residency.budget() { Err(Failure::NoRoom) } else { from_arena(state) } {
        Err(Failure::Addresses(error) | Failure::NotReady(error) | Failure::Driver(error)) => {
            tracing::warn!(size = %Bytes(size), %error, "falling back to the driver's allocator");
            state.clients.blocks.counters.driver_fallbacks += 1;
            provide_from_driver(state, size, heap, from_driver)
        }
        Err(Failure::NoRoom) => {
            overcommit(state, size, heap, from_driver).inspect(|_| state.clients.blocks.counters.driver_fallbacks += 1)
        }
        provided => provided,
    }
}
