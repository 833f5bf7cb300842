//! The malloc graph: it remembers the allocations of each scope and replays them at the same addresses.
//!
//! Matching a sequence (`recorder`) and finding memory (`backing`) are independent. Every replay checks that its
//! memory is free, so a wrong memory of the past can cost time but never bytes.

mod backing;
mod bits;
mod control;
mod freezing;
mod loans;
mod plane;
mod recorder;
mod serving;
mod tree;
mod views;

use slab::Slab;

pub use loans::GiveBack;
pub use plane::Order;
pub use serving::{GraphBlock, Plan, Ticket};

use crate::driver::{Context, Stream};
use crate::residency::Residency;
use crate::sync::ThreadToken;
use crate::timeline::Mark;
use backing::Backing;
use recorder::Recorder;

/// A graph's figures since it was made or reset.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GraphStats {
    /// Set this to the size of the struct before the call.
    pub struct_size: usize,
    pub passes: u64,
    /// Allocations that got their remembered address.
    pub replayed: u64,
    /// Allocations for which the graph chose a new address.
    pub placed: u64,
    /// Allocations inside a scope that the graph left to the heap.
    pub heap_served: u64,
    /// Visits that departed from every remembered sequence.
    pub breaks: u64,
    /// Allocations that outlived their scope.
    pub rogues: u64,
    /// Rogues that have not been freed yet.
    pub live_rogues: u64,
    /// Steps remembered now.
    pub steps: usize,
    /// Bytes live now among those allocated inside its scopes.
    pub used_bytes: usize,
    pub peak_used_bytes: usize,
    /// Device memory that the graph holds.
    pub held_bytes: usize,
    /// Addresses mapped onto that memory.
    pub address_bytes: usize,
    /// Open scopes, counting the root.
    pub depth: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct GraphOptions {
    /// A break is reported as an error.
    pub strict: bool,
    /// The program never runs two of the CUDA graphs that it captures here at once, so they can share scratch.
    pub serial_captures: bool,
    /// An allocation that is a break fails.
    pub refuses_breaks: bool,
}

struct Graph {
    id: u64,
    recorder: Recorder,
    backing: usize,
    /// Visits before this one belong to an earlier graph in the same slot, or to before a reset.
    first_visit: u64,
    /// The thread on which a pass is open.
    thread: Option<ThreadToken>,
    stream: (Context, Stream),
    paused: bool,
    options: GraphOptions,
    stats: GraphStats,
    views_after_clean_up: usize,
}

/// One device's graphs.
///
/// A `Lent` is a block that something else served inside a scope. A graph keeps one if a capture has seen it.
///
/// cbindgen:ignore
pub struct Graphs<Lent> {
    graphs: Slab<Graph>,
    backings: Slab<Backing<Lent>>,
    /// The graphs with a pass open.
    open: Vec<(ThreadToken, usize)>,
    visits: u64,
}

impl<Lent> Default for Graphs<Lent> {
    fn default() -> Self {
        Self { graphs: Slab::new(), backings: Slab::new(), open: Vec::new(), visits: 0 }
    }
}

impl<Lent: Copy> Graphs<Lent> {
    pub fn held_bytes(&self) -> usize {
        self.backings.iter().map(|(_, backing)| backing.held_bytes()).sum()
    }

    /// The memory of the graphs that are in a pass, or of those that are not, leaving out the graph that `asks`.
    fn backings_where(&self, in_pass: bool, asks: Option<usize>) -> Vec<usize> {
        let user =
            |backing: usize| self.open.iter().map(|(_, slot)| *slot).find(|slot| self.graphs[*slot].backing == backing);
        let wanted = |user: Option<usize>| user.is_some() == in_pass && (user.is_none() || user != asks);
        self.backings.iter().map(|(slot, _)| slot).filter(|slot| wanted(user(*slot))).collect()
    }

    /// The bytes that `shed` could give up.
    pub fn idle(&self, in_pass: bool, asks: Option<usize>) -> usize {
        self.backings_where(in_pass, asks).into_iter().map(|slot| self.backings[slot].idle_bytes()).sum()
    }

    /// Moves at least `bytes` of idle pages to the pool if it can, and says how many it moved.
    pub fn shed(&mut self, residency: &mut Residency, bytes: usize, in_pass: bool, asks: Option<usize>) -> usize {
        let slots = self.backings_where(in_pass, asks);
        slots.into_iter().fold(0, |shed, slot| shed + self.backings[slot].shed(residency, bytes.saturating_sub(shed)))
    }

    fn pending_frees(&self, slot: usize) -> impl Iterator<Item = Mark> + '_ {
        self.backings[slot].pending_frees(None)
    }
}
