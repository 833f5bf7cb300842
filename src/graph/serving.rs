//! Allocations and frees on their way through a graph.

use super::backing::{Place, Vacancy};
use super::plane::Order;
use super::recorder::Origin;
use super::{Graph, Graphs};
use crate::arena::{Arena, Claim, Need, StreamKey};

/// An allocation made inside a scope, whoever provides its memory. Pass it to `Graphs::end` when it is freed.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    pub(super) graph: usize,
    origin: Origin,
}

/// Memory that a graph provided.
#[derive(Clone, Copy, Debug)]
pub struct GraphBlock {
    place: Place,
    backing: usize,
    order: Order,
}

impl GraphBlock {
    pub fn address(&self) -> usize {
        self.place.address
    }
}

pub enum Plan {
    Replay(GraphBlock),
    /// Ask `Graphs::place`.
    Place,
    Heap,
}

impl Graphs {
    /// The graph that is watching this thread's work on a stream.
    #[inline]
    fn watching(&self, stream: StreamKey) -> Option<usize> {
        let watches = |graph: &Graph| !graph.paused && graph.stream == (stream.context, stream.stream);
        self.open_here().filter(|slot| watches(&self.graphs[*slot]))
    }

    /// Takes the step for an allocation, if a graph is watching.
    #[inline]
    pub fn begin(&mut self, stream: StreamKey, size: usize, order: Order) -> Option<(Ticket, Plan)> {
        let slot = self.watching(stream)?;
        let Graph { recorder, backing, stats, .. } = &mut self.graphs[slot];
        let ticket = Ticket { graph: slot, origin: recorder.allocate(size) };
        stats.used_bytes += size;
        stats.peak_used_bytes = stats.peak_used_bytes.max(stats.used_bytes);
        if order.capture.is_some() {
            return Some((ticket, Plan::Place));
        }
        let habit = ticket.origin.step.map(|step| recorder.tree.habit(step)).filter(|habit| habit.probation == 0);
        let Some(habit) = habit else {
            stats.heap_served += 1;
            return Some((ticket, Plan::Heap));
        };
        let memory = &mut self.backings[*backing];
        let Some(place) = habit.place.filter(|place| memory.vacancy(place, order, habit.frozen) == Vacancy::Free)
        else {
            return Some((ticket, Plan::Place));
        };
        memory.take(&place);
        habit.live_at_place = true;
        stats.replayed += 1;
        Some((ticket, Plan::Replay(GraphBlock { place, backing: *backing, order })))
    }

    /// Finds memory for a step that could not be replayed at once. `None` leaves it to the heap.
    pub fn place(
        &mut self,
        arena: &mut Arena,
        ticket: Ticket,
        size: usize,
        order: Order,
        claim: Claim,
    ) -> Result<Option<GraphBlock>, Need> {
        // Another thread may have aborted the pass while this one waited.
        let Some(graph) = self.graphs.get_mut(ticket.graph).filter(|graph| graph.recorder.is_open(ticket.origin))
        else {
            return Ok(None);
        };
        let memory = &mut self.backings[graph.backing];
        // A capture's scratch is never remembered: the CUDA graph keeps it.
        let habit = ticket.origin.step.filter(|_| order.capture.is_none()).map(|step| graph.recorder.tree.habit(step));
        let (remembered, frozen) = habit.as_ref().map_or((None, false), |habit| (habit.place, habit.frozen));
        let vacancy = remembered.map(|place| {
            memory.settle(arena, order);
            memory.vacancy(&place, order, frozen)
        });
        let place = match vacancy {
            Some(Vacancy::Free) => remembered.inspect(|_| graph.stats.replayed += 1),
            Some(Vacancy::Contested) if frozen => {
                return Err(Need::Completion(memory.pending_frees(Some(order)).collect()));
            }
            Some(Vacancy::Contested) => None,
            Some(Vacancy::Unavailable) if frozen => None,
            Some(Vacancy::Unavailable) | None => {
                memory.place(arena, size, order, claim)?.inspect(|_| graph.stats.placed += 1)
            }
        };
        let Some(place) = place else { return Ok(None) };
        memory.take(&place);
        if let Some(habit) = habit {
            (habit.place, habit.live_at_place) = (Some(place), true);
        }
        Ok(Some(GraphBlock { place, backing: graph.backing, order }))
    }

    #[inline]
    fn issuer(&mut self, ticket: Ticket) -> Option<&mut Graph> {
        self.graphs.get_mut(ticket.graph).filter(|graph| ticket.origin.visit >= graph.first_visit)
    }

    pub fn note_heap_served(&mut self, ticket: Ticket) {
        if let Some(graph) = self.issuer(ticket) {
            graph.stats.heap_served += 1;
        }
    }

    /// Notes the free of an allocation made in a scope, on `stream` if it was stream-ordered.
    #[inline]
    pub fn end(&mut self, ticket: Ticket, size: usize, stream: Option<StreamKey>) {
        let watched = stream.and_then(|stream| self.watching(stream)) == Some(ticket.graph);
        if let Some(graph) = self.issuer(ticket) {
            graph.stats.used_bytes -= size;
            graph.recorder.free(ticket.origin, watched);
        }
    }

    /// Takes back a graph's memory, which was freed at `epoch` of `order`.
    #[inline]
    pub fn put(&mut self, arena: &mut Arena, ticket: Ticket, block: GraphBlock, order: Order, epoch: u64) {
        let orphaned = self.issuer(ticket).is_none();
        let memory = &mut self.backings[block.backing];
        // Only the capture that made a block may reuse it. Otherwise a launch could write it at any time.
        let stays_in_order = !orphaned && order == block.order;
        if !stays_in_order && !orphaned && (order.capture.is_some() || block.order.capture.is_some()) {
            memory.freeze(&block.place);
        }
        memory.put(&block.place, Some((if stays_in_order { order } else { Order { capture: None, ..order } }, epoch)));
        if orphaned {
            self.shrink_orphan(arena, block.backing);
            arena.release_pool();
        }
    }
}
