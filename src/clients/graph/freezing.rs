//! A capture may bake in the address of any block that is live when it begins. Such a block stays mapped and is never
//! given to another step, and its own step gets the same address from then on.

use super::Graphs;
use super::backing::Place;
use super::plane::Order;
use super::serving::{GraphBlock, Ticket};
use crate::index::Index;
use crate::sync::ThreadToken;
use crate::timeline::QueueId;

impl<Lent: Copy> Graphs<Lent> {
    pub fn has_pass_here(&self) -> bool {
        self.open_on(ThreadToken::current()).is_some()
    }

    /// Whether the allocation was made in the graph that this thread has open, in this pass or an earlier one.
    pub fn is_from_pass_here(&self, ticket: Ticket) -> bool {
        let open = self.open_on(ThreadToken::current()).filter(|slot| *slot == ticket.graph.get());
        open.is_some_and(|slot| ticket.origin.visit >= self.graphs[slot].first_visit)
    }

    /// Takes over a block that the heap served in one of the graph's scopes.
    pub fn borrow(&mut self, ticket: Ticket, block: Lent, queue: QueueId) -> GraphBlock {
        let backing = self.graphs[ticket.graph.get()].backing;
        let spot = self.backings[backing].borrow(block);
        GraphBlock { spot, backing: Index::new(backing), order: Order { queue, capture: None } }
    }

    pub fn freeze(&mut self, ticket: Ticket, block: GraphBlock, address: usize) {
        self.backings[block.backing.get()].freeze(block.spot);
        let tree = &mut self.graphs[ticket.graph.get()].recorder.tree;
        if let Some(step) = ticket.origin.step
            && let Some(habit) = tree.habit_from(step, ticket.origin.visit).filter(|habit| !habit.frozen)
        {
            (habit.frozen, habit.probation, habit.place) = (true, 0, Some(Place { address, spot: block.spot }));
            tree.keep(step);
        }
    }
}
