//! The program's own blocks on one device: who provided each, and the books on them.

use std::sync::Arc;

use super::allocations::{Allocation, Allocations, Source};
use super::exports::Exports;
use super::pool::DefaultPool;
use super::stash::{Stashed, Stashes};
use crate::clients::graph::{Graphs, Order};
use crate::clients::heap::{OrderedBlock, OrderedHeap, PlainHeap};
use crate::clients::imports::Imports;
use crate::clients::stand_ins::StandIns;
use crate::driver::Context;
use crate::report::{DeviceStats, Refusals};
use crate::residency::Residency;
use crate::timeline::{CaptureId, Lane, Mark, QueueId};

pub struct Blocks {
    pub plain: PlainHeap,
    pub ordered: OrderedHeap,
    pub graphs: Graphs<OrderedBlock>,
    pub imports: Imports,
    pub stand_ins: StandIns,
    pub exports: Exports,
    pub allocations: Allocations,
    pub pool: DefaultPool,
    /// Only the counts of calls are kept up.
    pub counters: DeviceStats,
    pub refusals: Refusals,
    /// The allocation nodes of the captures that are open.
    pub captured_bytes: usize,
    stashes: Arc<Stashes>,
    /// They do not count as used, whether they are live or not.
    stashed_bytes: usize,
    latest_to_free: Option<Lane>,
    /// Since the watch last looked, two threads have taken turns, each on its own stream.
    is_contended: bool,
    /// The queue of `latest_to_free`, while there is no contention. Its frees need not look at the two fields above.
    sole_queue: Option<QueueId>,
}

impl Blocks {
    pub(super) fn new(residency: &Residency, stashes: Arc<Stashes>) -> Self {
        Self {
            plain: PlainHeap::new(residency),
            ordered: OrderedHeap::new(residency),
            graphs: Graphs::default(),
            imports: Imports::default(),
            stand_ins: StandIns::default(),
            exports: Exports::default(),
            allocations: Allocations::new(),
            pool: DefaultPool::default(),
            counters: DeviceStats::default(),
            refusals: Refusals::default(),
            captured_bytes: 0,
            stashes,
            stashed_bytes: 0,
            latest_to_free: None,
            is_contended: false,
            sole_queue: None,
        }
    }

    #[inline(always)]
    pub fn register(&mut self, residency: &mut Residency, address: usize, allocation: Allocation) {
        self.refusals.note_success(allocation.size);
        *match allocation.source {
            Source::Plain(..) => &mut self.counters.plain_allocations,
            Source::Ordered(..) => &mut self.counters.ordered_allocations,
            Source::Graph(..) => &mut self.counters.graph_allocations,
            Source::Driver(..) => &mut self.counters.driver_allocations,
        } += 1;
        self.allocations.insert(address, allocation);
        if matches!(allocation.source, Source::Ordered(..) | Source::Graph(..)) {
            self.pool.used += allocation.size;
            self.pool.note_use(self.pool.used);
            if self.pool.used + self.stashed_bytes > self.pool.used_peak {
                self.raise_peak(residency);
            }
        }
    }

    /// The stashes never hold enough to make a new peak unseen, so the figure is exact.
    #[cold]
    fn raise_peak(&mut self, residency: &mut Residency) {
        self.empty_stashes(residency);
        self.pool.used_peak = self.pool.used_peak.max(self.pool.used);
    }

    /// The warm free, on a stream of this device with no capture open. It reads the record where it lies, since
    /// copying it would cost as much as all the rest. It says no to a block that needs more care.
    #[inline(always)]
    pub fn free_warm(&mut self, residency: &mut Residency, address: usize, lane: Lane) -> bool {
        let Self { allocations, ordered, graphs, pool, counters, .. } = self;
        let Some(allocation) = allocations.remove(address) else { return false };
        match allocation {
            &Allocation { source: Source::Ordered(block, queue), size, ticket } => {
                if self.sole_queue != Some(lane.queue) && ticket.is_none() && queue == lane.queue {
                    self.free_among_threads(residency, Stashed { address, size, block, is_live: false }, lane);
                    return true;
                }
                ordered.put(block, Some(residency.timeline.mark(lane.queue, residency.wants_exact_mark(size))));
            }
            // A graph reuses its memory on the same stream, and gets its event at the end of the pass.
            Allocation { source: Source::Graph(block), ticket: Some(ticket), .. } => {
                let (epoch, order) =
                    (residency.timeline.mark(lane.queue, false).epoch, Order { queue: lane.queue, capture: None });
                graphs.put(residency, &mut |lent, freed| ordered.put(lent, freed), *ticket, *block, order, epoch);
            }
            &allocation => {
                self.put_back(address, allocation);
                return false;
            }
        }
        if let Some(ticket) = allocation.ticket {
            graphs.end(&residency.timeline, ticket, allocation.size, Some(lane));
        }
        pool.used -= allocation.size;
        counters.frees += 1;
        true
    }

    #[cold]
    fn put_back(&mut self, address: usize, allocation: Allocation) {
        self.allocations.insert(address, allocation);
    }

    #[inline(never)]
    fn free_among_threads(&mut self, residency: &mut Residency, freed: Stashed, lane: Lane) {
        let earlier = self.latest_to_free.replace(lane);
        self.is_contended |= earlier.is_some_and(|other| other.thread != lane.thread && other.queue != lane.queue);
        self.sole_queue = (!self.is_contended).then_some(lane.queue);
        self.pool.used -= freed.size;
        self.counters.frees += 1;
        let is_exact = residency.wants_exact_mark(freed.size) || residency.timeline.key(lane.queue).is_per_thread();
        let is_ordinary = !self.graphs.is_any_open() && self.pool.stand_in.is_none() && !residency.is_asleep();
        let mut left_over = Some(freed);
        if self.is_contended && is_ordinary && !is_exact {
            left_over = self.stashes.keep(lane.queue, residency.timeline.closings(), freed);
            self.stashed_bytes = self.stashed_bytes + freed.size - left_over.map_or(0, |block| block.size);
        }
        if let Some(Stashed { block, .. }) = left_over {
            self.ordered.put(block, Some(residency.timeline.mark(lane.queue, is_exact)));
        }
    }

    #[inline]
    pub(super) fn empty_stashes(&mut self, residency: &mut Residency) {
        if self.stashed_bytes == 0 {
            return;
        }
        self.pool.note_use(self.pool.used + std::mem::take(&mut self.stashed_bytes));
        for (queue, stash) in self.stashes.empty() {
            self.counters.ordered_allocations += stash.allocations;
            self.counters.frees += stash.frees;
            for Stashed { address, size, block, is_live } in stash.blocks {
                if is_live {
                    self.allocations
                        .insert(address, Allocation { size, source: Source::Ordered(block, queue), ticket: None });
                    self.pool.used += size;
                } else {
                    self.ordered.put(block, Some(residency.timeline.mark_unsealed(queue)));
                }
            }
        }
    }

    pub fn forget_contention(&mut self) {
        self.is_contended = false;
    }

    /// Gives a block that is off the books back to whoever provided it.
    #[inline(never)]
    pub fn put(
        &mut self,
        residency: &mut Residency,
        (address, Allocation { size, source, ticket }): (usize, Allocation),
        freed: Option<Mark>,
        lane: Option<Lane>,
        capture: Option<CaptureId>,
    ) {
        let Self { plain, ordered, graphs, pool, exports, .. } = self;
        match source {
            Source::Plain(block, _) => {
                exports.withdraw(address);
                plain.put(residency, block, address, size, freed);
            }
            Source::Ordered(block, _) => {
                ordered.put(block, freed);
                pool.used -= size;
            }
            Source::Graph(block) => {
                let (ticket, Mark { queue, epoch }) =
                    ticket.zip(freed).expect("a graph's block has a ticket and a mark");
                graphs.put(
                    residency,
                    &mut |lent, freed| ordered.put(lent, freed),
                    ticket,
                    block,
                    Order { queue, capture },
                    epoch,
                );
                pool.used -= size;
            }
            Source::Driver(charge, _) => residency.refund_for_driver(charge),
        }
        ticket.into_iter().for_each(|ticket| graphs.end(&residency.timeline, ticket, size, lane));
        self.counters.frees += 1;
    }

    /// Frees what dies with a context.
    pub(super) fn forget_context(&mut self, residency: &mut Residency, context: Context) {
        let dies =
            |source| matches!(source, Source::Plain(_, owner) | Source::Driver(_, Some(owner)) if owner == context);
        let doomed = self.allocations.iter().filter(|(_, allocation)| dies(allocation.source));
        for (address, allocation) in doomed.map(|(address, allocation)| (address, *allocation)).collect::<Vec<_>>() {
            self.allocations.remove(address);
            self.put(residency, (address, allocation), None, None, None);
        }
        self.imports.close_all_of(residency, context);
        self.plain.shed(residency, usize::MAX);
        if residency.timeline.any_context().is_none() {
            self.ordered.shed(residency, usize::MAX, None);
        }
    }

    /// What the default pool reports as reserved.
    pub fn pool_reserved(&self) -> usize {
        self.ordered.reserved() + self.graphs.held_bytes()
    }

    pub fn note_pool_growth(&mut self) {
        self.pool.reserved_peak = self.pool.reserved_peak.max(self.pool_reserved());
    }

    /// Gives back the host's pages that no live block uses.
    pub fn shed_spilled(&mut self, residency: &mut Residency) {
        self.plain.shed_spilled(residency);
        self.ordered.shed_spilled(residency);
    }

    pub fn idle_on_host(&self, residency: &Residency) -> usize {
        if residency.paging.spilled() == 0 {
            return 0;
        }
        self.plain.idle_on_host(residency) + self.ordered.idle_on_host(residency)
    }

    /// The host's pages under live blocks.
    pub fn spilled_bytes(&self, residency: &Residency) -> usize {
        residency.paging.spilled() - self.idle_on_host(residency)
    }
}
