//! Allocations and frees on their way through a graph.

use super::backing::Spot;
use super::loans::GiveBack;
use super::plane::{Order, Vacancy};
use super::recorder::Origin;
use super::{Graph, Graphs};
use crate::index::Index;
use crate::residency::{Claim, Need, Residency};
use crate::timeline::{CaptureId, Lane, Timeline};

/// An allocation made inside a scope, whoever provides its memory. Pass it to `Graphs::end` when it is freed.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    pub(super) graph: Index,
    pub(super) origin: Origin,
}

impl Ticket {
    /// Its graph's number among those of the device.
    pub fn graph(self) -> usize {
        self.graph.get()
    }
}

/// Memory that a graph provided.
#[derive(Clone, Copy, Debug)]
pub struct GraphBlock {
    pub(super) spot: Spot,
    pub(super) backing: Index,
    pub order: Order,
}

pub enum Plan {
    /// With the block's address.
    Replay(GraphBlock, usize),
    /// Ask `Graphs::place`.
    Place,
    Heap,
    Refuse,
}

impl Graph {
    /// Only a step that is known to stay inside its scope may share, since a result has to outlast other launches.
    fn order_for_scratch(&mut self, ticket: Ticket, order: Order) -> Order {
        let may_share = self.options.serial_captures && order.capture.is_some();
        let habit = ticket.origin.step.filter(|_| may_share).map(|step| self.recorder.tree.habit(step));
        let stays = habit.is_some_and(|habit| habit.place.is_some() && habit.probation == 0 && !habit.frozen);
        if stays { Order { capture: Some(CaptureId::EVERY), ..order } } else { order }
    }

    #[inline(always)]
    fn watches(&self, timeline: &Timeline, lane: Lane) -> bool {
        let key = timeline.key(lane.queue);
        self.thread == Some(lane.thread) && !self.paused && self.stream == (key.context, key.stream)
    }
}

impl<Lent: Copy> Graphs<Lent> {
    /// Takes the step for an allocation, if a graph is watching.
    #[inline(always)]
    pub fn begin(&mut self, timeline: &Timeline, lane: Lane, size: usize, order: Order) -> Option<(Ticket, Plan)> {
        let slot = self.open_on(lane.thread)?;
        let graph = self.graphs.get_mut(slot)?;
        if !graph.watches(timeline, lane) {
            return None;
        }
        let Graph { recorder, backing, stats, options, .. } = graph;
        let breaks = recorder.breaks;
        let ticket = Ticket { graph: Index::new(slot), origin: recorder.allocate(size) };
        stats.used_bytes += size;
        stats.peak_used_bytes = stats.peak_used_bytes.max(stats.used_bytes);
        if options.refuses_breaks && recorder.breaks > breaks {
            return Some((ticket, Plan::Refuse));
        }
        if order.capture.is_some() {
            return Some((ticket, Plan::Place));
        }
        let habit = ticket.origin.step.map(|step| recorder.tree.habit(step)).filter(|habit| habit.probation == 0);
        let Some(habit) = habit else {
            stats.heap_served += 1;
            return Some((ticket, Plan::Heap));
        };
        let memory = &mut self.backings[*backing];
        match habit.place {
            Some(place) if memory.vacancy(place, order, habit.frozen) == Vacancy::Free => {
                memory.take(place.spot);
                stats.replayed += 1;
                let block = GraphBlock { spot: place.spot, backing: Index::new(*backing), order };
                Some((ticket, Plan::Replay(block, place.address)))
            }
            _ => Some((ticket, Plan::Place)),
        }
    }

    /// Finds memory for a step that could not be replayed at once. `None` leaves it to the heap.
    pub fn place(
        &mut self,
        residency: &mut Residency,
        ticket: Ticket,
        size: usize,
        order: Order,
        claim: Claim,
    ) -> Result<Option<(GraphBlock, usize)>, Need> {
        // Another thread may have aborted the pass while this one waited.
        let Some(graph) = self.graphs.get_mut(ticket.graph.get()).filter(|graph| graph.recorder.is_open(ticket.origin))
        else {
            return Ok(None);
        };
        let (memory, order) = (&mut self.backings[graph.backing], graph.order_for_scratch(ticket, order));
        // A capture's scratch is never remembered: the CUDA graph keeps it.
        let habit = ticket.origin.step.filter(|_| order.capture.is_none()).map(|step| graph.recorder.tree.habit(step));
        let (remembered, frozen) = habit.as_ref().map_or((None, false), |habit| (habit.place, habit.frozen));
        let vacancy = remembered.map(|place| {
            memory.settle(residency, order);
            memory.vacancy(place, order, frozen)
        });
        let place = match vacancy {
            Some(Vacancy::Free) => remembered.inspect(|_| graph.stats.replayed += 1),
            Some(Vacancy::Contested) if frozen => {
                return Err(Need::Completion(memory.pending_frees(Some(order)).collect()));
            }
            Some(Vacancy::Contested) => None,
            Some(Vacancy::Unavailable) if frozen => None,
            Some(Vacancy::Unavailable) | None => {
                memory.place(residency, size, order, claim)?.inspect(|_| graph.stats.placed += 1)
            }
        };
        let Some(place) = place else { return Ok(None) };
        memory.take(place.spot);
        if let Some(habit) = habit {
            habit.place = Some(place);
        }
        Ok(Some((GraphBlock { spot: place.spot, backing: Index::new(graph.backing), order }, place.address)))
    }

    #[inline(always)]
    pub(super) fn issuer(&mut self, ticket: Ticket) -> Option<&mut Graph> {
        self.graphs.get_mut(ticket.graph.get()).filter(|graph| ticket.origin.visit >= graph.first_visit)
    }

    pub fn note_heap_served(&mut self, ticket: Ticket) {
        if let Some(graph) = self.issuer(ticket) {
            graph.stats.heap_served += 1;
        }
    }

    /// Notes the free of an allocation made in a scope, in `lane` if it was stream-ordered.
    #[inline(always)]
    pub fn end(&mut self, timeline: &Timeline, ticket: Ticket, size: usize, lane: Option<Lane>) {
        if let Some(graph) = self.issuer(ticket) {
            graph.stats.used_bytes -= size;
            graph.recorder.free(ticket.origin, lane.is_some_and(|lane| graph.watches(timeline, lane)));
        }
    }

    /// Takes back a graph's memory, which was freed at `epoch` of `order`.
    #[inline(always)]
    pub fn put(
        &mut self,
        residency: &mut Residency,
        give_back: GiveBack<Lent>,
        ticket: Ticket,
        block: GraphBlock,
        order: Order,
        epoch: u64,
    ) {
        let orphaned = self.issuer(ticket).is_none();
        if orphaned || order != block.order {
            return self.put_out_of_order(residency, orphaned.then_some(give_back), block, order, epoch);
        }
        self.backings[block.backing.get()].put(block.spot, order, epoch);
    }

    /// `give_back` is given if the block's graph is gone.
    #[cold]
    fn put_out_of_order(
        &mut self,
        residency: &mut Residency,
        give_back: Option<GiveBack<Lent>>,
        block: GraphBlock,
        order: Order,
        epoch: u64,
    ) {
        let memory = &mut self.backings[block.backing.get()];
        let in_shared_order = Order { capture: order.capture.map(|_| CaptureId::EVERY), ..order };
        if give_back.is_none() && in_shared_order == block.order {
            return memory.put(block.spot, block.order, epoch);
        }
        // Only the capture that made a block may reuse it. Otherwise a launch could write it at any time.
        if give_back.is_none() && (order.capture.is_some() || block.order.capture.is_some()) {
            memory.freeze(block.spot);
        }
        memory.put(block.spot, Order { capture: None, ..order }, epoch);
        if let Some(give_back) = give_back.filter(|_| memory.is_worth_shrinking()) {
            self.shrink_orphan(residency, give_back, block.backing.get());
            residency.release_pool();
        }
    }
}
