//! Models: weights with sources, which vramp loads itself and streams through a ring when they do not all fit.

mod budget;
mod catalog;
mod link;
mod meter;
mod paging;
mod planning;
mod schedule;

use std::sync::Arc;

pub use budget::{HeapUse, Supply};
pub use catalog::MOST_WEIGHTS;
pub use link::Piece;
pub use paging::Urgency;

use crate::arena::{Arena, Claim, Mark, Marks, Need, QueueId};
use crate::driver::{Context, Driver};
use crate::error::{ErrorKind, Result};
use crate::plan::Order;
use crate::sync::Mutex;
use crate::transfer::Source;
use budget::Budget;
use catalog::{Catalog, Stale};
use link::Link;
use meter::Readings;
use paging::Paging;
use planning::Planning;
use schedule::Schedule;

#[derive(Clone, Copy, Debug, Default)]
pub struct ModelOptions {
    pub capacity: usize,
    pub budget: Option<usize>,
    pub activation_bytes: usize,
}

/// A model's figures since it was made.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ModelStats {
    /// Set this to the size of the struct before the call.
    pub struct_size: usize,
    /// The device address of offset zero. It never changes.
    pub base: usize,
    pub weights: usize,
    pub weight_bytes: usize,
    /// The memory that the present plan was made for. Zero before the first.
    pub budget: usize,
    pub resident_bytes: usize,
    pub ring_bytes: usize,
    /// What the present plan copies in each pass. Zero when everything fits.
    pub streamed_bytes: usize,
    pub acquires: u64,
    /// Acquires that found a weight not prefetched.
    pub demand_loads: u64,
    /// Plans computed. One that was found in the cache does not count.
    pub plans: u64,
    /// Pages that had to leave their planned slot, or had none.
    pub remaps: u64,
    /// Memory that was taken for other allocations.
    pub evicted_bytes: usize,
    /// Everything copied to the device, resident weights included.
    pub copied_bytes: usize,
    /// How long those copies took, as far as they have finished.
    pub link_busy_ns: u64,
    /// How long the acquiring streams stood waiting for them.
    pub compute_wait_ns: u64,
}

pub struct Model {
    /// Held for the length of each call on the model, since a copy lets the device's lock go.
    pub turn: Arc<Mutex<()>>,
    /// The region whose addresses and priority it has borrowed.
    pub region: Option<u64>,
    pub name: Option<Box<str>>,
    catalog: Catalog,
    paging: Paging,
    schedule: Schedule,
    budget: Budget,
    planning: Planning,
    link: Option<Link>,
    /// The latest copy that a queue was made to follow, with the timeline's count of closings at that time.
    followed: Option<(QueueId, u64, Mark)>,
    /// The first step of the segment that could not be prefetched, and the weight that stopped it.
    blocker: Option<(usize, usize)>,
    holds: usize,
    counters: ModelStats,
    readings: Readings,
}

impl Model {
    pub fn new(arena: &mut Arena, options: ModelOptions) -> Result<Self, Need> {
        let span = options.capacity.next_multiple_of(arena.small_page());
        let addresses = arena.take_addresses(span, span)?;
        Ok(Self::at(arena, addresses, None, options))
    }

    pub fn at(arena: &Arena, addresses: std::ops::Range<usize>, region: Option<u64>, options: ModelOptions) -> Self {
        let (page_size, mut budget) = (arena.small_page(), Budget::default());
        (budget.limit, budget.activation_bytes) = (options.budget, options.activation_bytes);
        Self {
            turn: Arc::default(),
            region,
            name: None,
            catalog: Catalog::new(options.capacity, page_size),
            paging: Paging::new(addresses, page_size),
            schedule: Schedule::new(),
            budget,
            planning: Planning::default(),
            link: None,
            followed: None,
            blocker: None,
            holds: 0,
            counters: ModelStats::default(),
            readings: Readings::default(),
        }
    }

    pub fn addresses(&self) -> std::ops::Range<usize> {
        self.paging.addresses.clone()
    }

    pub fn held_bytes(&self) -> usize {
        self.paging.resident_bytes() + self.paging.ring_bytes()
    }

    pub fn weight_bytes(&self) -> usize {
        self.catalog.bytes
    }

    /// Whether the latest step was the last of a pass.
    pub fn is_between_passes(&self) -> bool {
        self.schedule.position() == 0
    }

    pub fn check(&self, ids: &[usize]) -> Result<()> {
        self.catalog.check(ids)
    }

    pub fn size_of(&self, id: usize) -> usize {
        self.catalog.weights[id].source.len()
    }

    pub fn address_of(&self, id: usize) -> usize {
        self.paging.addresses.start + self.catalog.weights[id].offset
    }

    pub fn declare(&mut self, source: &Source, offset: Option<usize>) -> Result<usize> {
        self.catalog.add(source, offset).inspect(|_| self.planning.weights_changed())
    }

    /// The work that must end before a weight can be declared again or removed.
    pub fn work_on(&self, id: usize) -> Result<Marks> {
        self.check(&[id])?;
        let weight = Some(&self.catalog.weights[id]).filter(|weight| weight.holds == 0);
        let held = || ErrorKind::InvalidArgument.because(format!("weight {id} is acquired; release it first"));
        weight.map(|weight| weight.work().collect()).ok_or_else(held)
    }

    /// Returns the old source.
    pub fn redeclare(&mut self, id: usize, source: &Source, offset: Option<usize>) -> Result<Source> {
        let pages = self.catalog.pages_of(id);
        let old = self.catalog.replace(id, source, offset)?;
        self.schedule.restart();
        if self.catalog.pages_of(id) != pages {
            self.planning.weights_changed();
        }
        Ok(old)
    }

    /// Returns its source. Memory that held nothing else goes to the arena's pool.
    pub fn undeclare(&mut self, arena: &mut Arena, id: usize) -> Source {
        let pages = self.catalog.pages_of(id);
        let source = self.catalog.remove(id);
        self.paging.drop_vacant_extents(arena, &mut self.catalog, pages);
        if self.catalog.count() == 0 {
            self.paging.evict_ring(arena, &mut self.catalog);
        }
        self.schedule.restart();
        self.planning.weights_changed();
        source
    }

    pub fn set_order(&mut self, order: Order) -> Result<()> {
        order.steps().try_for_each(|step| self.check(step))?;
        self.schedule.declare(order);
        self.planning.order_changed();
        Ok(())
    }

    pub fn are_held(&self, ids: &[usize]) -> bool {
        ids.iter().all(|id| self.catalog.weights[*id].holds > 0)
    }

    pub fn hold(&mut self, ids: &[usize]) {
        self.holds += ids.len();
        ids.iter().for_each(|id| self.catalog.weights[*id].holds += 1);
    }

    /// Drops one hold on each weight, or on none if any has too few.
    pub fn let_go(&mut self, ids: &[usize]) -> Result<()> {
        for (done, &id) in ids.iter().enumerate() {
            let Some(holds) = self.catalog.weights[id].holds.checked_sub(1) else {
                self.hold(&ids[..done]);
                return Err(ErrorKind::NotPinned.because(format!("weight {id} is not acquired")));
            };
            (self.catalog.weights[id].holds, self.holds) = (holds, self.holds - 1);
        }
        Ok(())
    }

    pub fn note_use(&mut self, ids: &[usize], mark: Mark) {
        ids.iter().for_each(|id| self.catalog.weights[*id].last_use.add(mark));
    }

    pub fn has_ring(&self) -> bool {
        self.paging.ring_bytes() > 0
    }

    pub fn stale_among(&self, ids: impl Iterator<Item = usize>) -> Vec<usize> {
        let mut seen = rustc_hash::FxHashSet::default();
        ids.filter(|id| self.catalog.weights[*id].stale != Stale::None && seen.insert(*id)).collect()
    }

    /// Moves on in the order, and gives the weights that no prefetch has loaded.
    pub fn advance(&mut self, ids: &[usize]) -> Vec<usize> {
        ids.iter().take(1).for_each(|first| self.schedule.advance(*first));
        let stale = self.stale_among(ids.iter().copied());
        self.counters.acquires += 1;
        self.counters.demand_loads += u64::from(!stale.is_empty());
        stale
    }

    /// Claims the next segment if all its slots are open, and gives the weights to load for it.
    pub fn next_prefetch(&mut self) -> Option<Vec<usize>> {
        self.planning.plan.as_ref()?;
        let (segment, turn) = (self.schedule.next_segment()?, self.schedule.turn());
        let Self { schedule, paging, catalog, blocker, .. } = self;
        let is_blocked = |id: &usize| !paging.can_prefetch(catalog, *id, turn);
        if blocker.is_some_and(|(steps, id)| steps == segment.start && is_blocked(&id)) {
            return None;
        }
        // Neighbours on one page get the same answer.
        let mut checked = 0..0;
        let is_new = |id: &usize| {
            catalog.weights[*id].stale != Stale::None
                && std::mem::replace(&mut checked, catalog.pages_of(*id)) != checked
        };
        *blocker = schedule
            .dues(segment.clone())
            .map(|(id, _)| id)
            .filter(is_new)
            .find(is_blocked)
            .map(|id| (segment.start, id));
        if blocker.is_some() {
            return None;
        }
        self.schedule.dues(segment.clone()).for_each(|(id, due)| self.catalog.weights[id].due = due);
        let stale = self.stale_among(self.schedule.dues(segment.clone()).map(|(id, _)| id));
        self.schedule.pass_segment(segment);
        Some(stale)
    }

    /// The weights whose resident pages are still to be loaded, each with the bytes concerned.
    pub fn unloaded(&self) -> impl Iterator<Item = (usize, usize)> + '_ {
        let stale = self.catalog.weights.iter().enumerate().filter(|(_, weight)| weight.stale == Stale::All);
        let resident = |(id, weight): (usize, &catalog::Weight)| {
            let pages = self.catalog.pages_of(id).filter(|page| self.paging.is_wanted_resident(*page)).count();
            (id, weight.source.len().min(pages * self.catalog.page_size))
        };
        stale.map(resident).filter(|(_, bytes)| *bytes > 0)
    }

    pub fn source_of(&self, id: usize) -> Source {
        self.catalog.weights[id].source.clone()
    }

    /// Puts memory under a held weight, or with no urgency only under its resident pages. A prefetch can be told no.
    pub fn prepare(
        &mut self,
        arena: &mut Arena,
        id: usize,
        urgency: Option<Urgency>,
        claim: Claim,
    ) -> Result<bool, Need> {
        let Self { paging, catalog, schedule, .. } = self;
        match urgency {
            Some(urgency) => paging.prepare(arena, catalog, id, urgency, schedule.turn(), claim),
            None => paging.back(arena, catalog, catalog.pages_of(id), claim).map(|()| true),
        }
    }

    pub fn resident_bytes(&self) -> usize {
        self.paging.resident_bytes()
    }

    /// What `evict` could take, counted no further than `bytes`.
    pub fn evictable(&self, bytes: usize) -> usize {
        if self.holds == 0 { self.held_bytes() } else { self.paging.evictable(&self.catalog, bytes) }
    }

    /// Moves at least `bytes` to the arena's pool if it can, and says how many it moved. The ring goes only on request.
    pub fn evict(&mut self, arena: &mut Arena, bytes: usize, ring_too: bool) -> usize {
        let mut evicted = self.paging.evict_extents(arena, &mut self.catalog, bytes);
        if ring_too && evicted < bytes {
            evicted += self.paging.evict_ring(arena, &mut self.catalog);
        }
        self.counters.evicted_bytes += evicted;
        evicted
    }

    /// Like `evict`, for a heap that the next plan would leave that large anyway. It takes nothing unless the model
    /// already streams and the device has finished with enough of its pages.
    pub fn yield_to_heap(&mut self, arena: &mut Arena, heap: HeapUse, bytes: usize) -> usize {
        if !self.has_ring() || heap.reserved + bytes > self.budget.heap_allowance(heap.used) {
            return 0;
        }
        let evicted = self.paging.evict_finished_extents(arena, &mut self.catalog, bytes);
        self.counters.evicted_bytes += evicted;
        evicted
    }

    /// The link died with its context, and its queued copies may never have run.
    pub fn forget_context(&mut self, context: Context) {
        if self.link.take_if(|link| link.key.context == context).is_some() {
            self.catalog.weights.iter_mut().for_each(|weight| (weight.stale, weight.loaded) = (Stale::All, None));
            self.schedule.restart();
        }
    }

    pub fn stats(&mut self) -> ModelStats {
        self.read_meter();
        let nanoseconds = |time: std::time::Duration| time.as_nanos().try_into().unwrap_or(u64::MAX);
        ModelStats {
            struct_size: size_of::<ModelStats>(),
            base: self.paging.addresses.start,
            weights: self.catalog.count(),
            weight_bytes: self.catalog.bytes,
            budget: self.budget.planned,
            resident_bytes: self.paging.resident_bytes(),
            ring_bytes: self.paging.ring_bytes(),
            streamed_bytes: self.planning.streamed_bytes(),
            plans: self.planning.plans_made(),
            remaps: self.paging.remaps,
            link_busy_ns: nanoseconds(self.readings.link_busy),
            compute_wait_ns: nanoseconds(self.readings.compute_wait),
            ..self.counters
        }
    }

    /// Drops everything, held or not. Returns the work that must end before the memory is free and the sources unused.
    pub fn destroy(mut self, driver: &Driver, arena: &mut Arena) -> (Marks, Vec<Source>) {
        // Nobody has said which streams use the held weights.
        let mut work = if self.holds == 0 { Marks::default() } else { arena.mark_device() };
        work.merge(&self.catalog.weights.iter().flat_map(catalog::Weight::work).collect());
        self.catalog.weights.iter_mut().for_each(|weight| (weight.holds, weight.last_use) = (0, work.clone()));
        self.holds = 0;
        self.evict(arena, usize::MAX, true);
        if self.region.is_none() {
            arena.put_addresses(self.paging.addresses);
        }
        if let Some(Link { key, meter, .. }) = self.link {
            meter.destroy();
            arena.timeline.close(key.stream);
            let _ = driver.destroy_stream(key.stream);
        }
        (work, self.catalog.weights.into_iter().map(|weight| weight.source).collect())
    }
}
