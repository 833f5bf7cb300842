//! Every live allocation of one device, by address. Ownership is kept here so that it outlives any graph.

use rustc_hash::FxHashMap;

use crate::arena::QueueId;
use crate::driver::Context;
use crate::graph::{GraphBlock, Ticket};
use crate::heap::{OrderedBlock, PlainBlock};

const YOUNG_SLOTS: usize = 256;

/// Who provided an allocation's memory.
#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    Plain(PlainBlock, Context),
    /// With the queue that it was allocated on.
    Ordered(OrderedBlock, QueueId),
    Graph(GraphBlock),
    /// With the bytes charged to the ledger.
    Driver(usize),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Allocation {
    pub size: usize,
    pub source: Source,
    pub ticket: Option<Ticket>,
}

/// Most allocations die young. They stay in a small table, which is always in the cache, until another needs the slot.
pub(super) struct Allocations {
    /// Zero marks an empty slot.
    young_addresses: [usize; YOUNG_SLOTS],
    young: [Allocation; YOUNG_SLOTS],
    old: FxHashMap<usize, Allocation>,
}

#[inline(always)]
fn slot_of(address: usize) -> usize {
    address.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (usize::BITS - YOUNG_SLOTS.ilog2())
}

impl Allocations {
    pub fn new() -> Self {
        let filler = Allocation { size: 0, source: Source::Driver(0), ticket: None };
        Self { young_addresses: [0; YOUNG_SLOTS], young: [filler; YOUNG_SLOTS], old: FxHashMap::default() }
    }

    pub fn count(&self) -> usize {
        self.old.len() + self.young_addresses.iter().filter(|address| **address != 0).count()
    }

    #[inline(always)]
    pub fn insert(&mut self, address: usize, allocation: Allocation) {
        let slot = slot_of(address);
        if self.young_addresses[slot] != 0 {
            self.age(slot);
        }
        (self.young_addresses[slot], self.young[slot]) = (address, allocation);
    }

    #[inline(never)]
    fn age(&mut self, slot: usize) {
        self.old.insert(self.young_addresses[slot], self.young[slot]);
    }

    #[inline(always)]
    pub fn remove(&mut self, address: usize) -> Option<&Allocation> {
        let slot = slot_of(address);
        if address == 0 || (self.young_addresses[slot] != address && !self.recall(address)) {
            return None;
        }
        self.young_addresses[slot] = 0;
        Some(&self.young[slot])
    }

    /// Brings an old allocation back to its slot, so that `remove` has one place to read from.
    #[inline(never)]
    fn recall(&mut self, address: usize) -> bool {
        let Some(allocation) = self.old.remove(&address) else { return false };
        self.insert(address, allocation);
        true
    }
}
