//! Every live allocation of one device, by address. Ownership is kept here so that it outlives any graph.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustc_hash::FxHashMap;

use crate::clients::graph::{GraphBlock, Ticket};
use crate::clients::heap::{OrderedBlock, PlainBlock};
use crate::driver::Context;
use crate::timeline::QueueId;

const YOUNG_SLOTS: usize = 256;

/// Who provided an allocation's memory.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    Plain(PlainBlock, Context),
    /// With the queue that it was allocated on.
    Ordered(OrderedBlock, QueueId),
    Graph(GraphBlock),
    /// With the bytes charged to the ledger, and the context that it dies with unless it is stream-ordered.
    Driver(usize, Option<Context>),
}

#[derive(Clone, Copy, Debug)]
pub struct Allocation {
    pub size: usize,
    pub source: Source,
    pub ticket: Option<Ticket>,
}

/// Most allocations die young. They stay in a small table, which is always in the cache, until another needs the slot.
pub struct Allocations {
    /// Zero marks an empty slot.
    young_addresses: [usize; YOUNG_SLOTS],
    /// Boxed, since a device may be set up on a thread with a small stack.
    young: Box<[Allocation; YOUNG_SLOTS]>,
    old: FxHashMap<usize, Allocation>,
    /// Keeping order is slow, so it starts at the first question about a pointer.
    in_order: Option<BTreeMap<usize, Labels>>,
}

/// What only pointer queries need to know of an allocation.
pub struct Labels {
    pub buffer_id: usize,
    pub sync_memops: bool,
}

impl Labels {
    fn new() -> Self {
        Self { buffer_id: new_buffer_id(), sync_memops: false }
    }
}

/// Never repeated, and far above the driver's own.
pub fn new_buffer_id() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(1 << 56);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

#[inline(always)]
fn slot_of(address: usize) -> usize {
    address.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (usize::BITS - YOUNG_SLOTS.ilog2())
}

impl Allocations {
    pub fn new() -> Self {
        let filler = Allocation { size: 0, source: Source::Driver(0, None), ticket: None };
        Self {
            young_addresses: [0; YOUNG_SLOTS],
            young: Box::new([filler; YOUNG_SLOTS]),
            old: FxHashMap::default(),
            in_order: None,
        }
    }

    pub fn count(&self) -> usize {
        self.old.len() + self.young_addresses.iter().filter(|address| **address != 0).count()
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &Allocation)> {
        let young = self.young_addresses.iter().zip(self.young.iter()).filter(|(address, _)| **address != 0);
        young.chain(&self.old).map(|(address, allocation)| (*address, allocation))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (usize, &mut Allocation)> {
        let young = self.young_addresses.iter().zip(self.young.iter_mut()).filter(|(address, _)| **address != 0);
        young.chain(&mut self.old).map(|(address, allocation)| (*address, allocation))
    }

    pub fn get(&self, address: usize) -> Option<&Allocation> {
        let slot = slot_of(address);
        if address != 0 && self.young_addresses[slot] == address {
            Some(&self.young[slot])
        } else {
            self.old.get(&address)
        }
    }

    /// The allocation around an address, after its start and its labels.
    pub fn around(&mut self, address: usize) -> Option<(usize, &mut Labels, Allocation)> {
        if self.in_order.is_none() {
            self.in_order = Some(self.iter().map(|(start, _)| (start, Labels::new())).collect());
        }
        let start = *self.in_order.as_ref()?.range(..=address).next_back()?.0;
        let found = *self.get(start).filter(|found| address - start < found.size)?;
        Some((start, self.in_order.as_mut()?.get_mut(&start)?, found))
    }

    #[inline(always)]
    pub fn insert(&mut self, address: usize, allocation: Allocation) {
        if self.in_order.is_some() {
            self.keep_order(address, true);
        }
        self.occupy_slot(address, allocation);
    }

    #[inline(always)]
    pub fn remove(&mut self, address: usize) -> Option<&Allocation> {
        let slot = slot_of(address);
        if address == 0 || (self.young_addresses[slot] != address && !self.recall(address)) {
            return None;
        }
        if self.in_order.is_some() {
            self.keep_order(address, false);
        }
        self.young_addresses[slot] = 0;
        Some(&self.young[slot])
    }

    #[inline(never)]
    fn keep_order(&mut self, address: usize, live: bool) {
        if let Some(in_order) = &mut self.in_order {
            _ = if live { in_order.insert(address, Labels::new()) } else { in_order.remove(&address) };
        }
    }

    #[inline(always)]
    fn occupy_slot(&mut self, address: usize, allocation: Allocation) {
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

    /// Brings an old allocation back to its slot, so that `remove` has one place to read from.
    #[inline(never)]
    fn recall(&mut self, address: usize) -> bool {
        self.old.remove(&address).map(|allocation| self.occupy_slot(address, allocation)).is_some()
    }
}
