//! Models: weights with sources, which vramp loads itself and streams through a ring when they do not all fit.

mod budget;
mod catalog;
mod in_place;
mod leases;
mod link;
mod loading;
mod meter;
mod paging;
mod planning;
mod review;
mod schedule;

use std::ops::Range;
use std::sync::Arc;

pub use budget::{Activations, Supply};
pub use catalog::MOST_WEIGHTS;
pub use loading::Piece;
pub use paging::Urgency;
pub use planning::Draft;

use crate::driver::Context;
use crate::error::{ErrorKind, Result};
use crate::plan::Order;
use crate::residency::{Claim, Home, Loss, Need, Owner, OwnerId, Residency};
use crate::sync::Mutex;
use crate::timeline::{Mark, Marks, QueueId};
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

/// cbindgen:ignore
pub struct Model {
    /// Held for the length of each call on the model, since a copy lets the device's lock go.
    pub turn: Arc<Mutex<()>>,
    id: OwnerId,
    /// It has borrowed another owner's addresses and priority.
    is_guest: bool,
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
    /// The weights that a lease pins.
    leased: Vec<usize>,
    counters: ModelStats,
    readings: Readings,
}

impl Model {
    pub fn new(residency: &mut Residency, id: OwnerId, options: ModelOptions) -> Result<Self, Need> {
        let addresses = residency.reserve(options.capacity)?;
        Ok(Self::at(residency, id, addresses, None, options))
    }

    /// With a `host`, the addresses are that owner's.
    pub fn at(
        residency: &mut Residency,
        id: OwnerId,
        addresses: Range<usize>,
        host: Option<OwnerId>,
        options: ModelOptions,
    ) -> Self {
        let (page_size, mut budget) = (residency.arena.small_page(), Budget::default());
        (budget.limit, budget.activation_bytes) = (options.budget, options.activation_bytes);
        let owner = Owner::new("model", Home::Source, addresses.clone());
        match host {
            Some(host) => residency.owners.add_as_guest(id, owner, host),
            None => residency.owners.add_without_priority(id, owner),
        }
        residency.owners[id].full_size = 0;
        Self {
            turn: Arc::default(),
            id,
            is_guest: host.is_some(),
            catalog: Catalog::new(options.capacity, page_size),
            paging: Paging::new(id, addresses, page_size),
            schedule: Schedule::new(),
            budget,
            planning: Planning::default(),
            link: None,
            followed: None,
            blocker: None,
            holds: 0,
            leased: Vec::new(),
            counters: ModelStats::default(),
            readings: Readings::default(),
        }
    }

    /// Brings its record in the table of owners up to date.
    fn describe(&self, residency: &mut Residency) {
        let owner = &mut residency.owners[self.id];
        owner.full_size = self.catalog.bytes;
        let is_partial =
            self.ring_bytes() > 0 || self.planning.plan.as_ref().is_some_and(|plan| plan.pages_left_out > 0);
        owner.streams_beside = is_partial.then(|| self.budget.peak().used);
    }

    pub fn held_bytes(&self) -> usize {
        self.paging.resident_bytes() + self.paging.ring_bytes()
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

    fn addresses_of(&self, id: usize) -> Range<usize> {
        self.address_of(id)..self.address_of(id) + self.size_of(id)
    }

    pub fn declare(&mut self, residency: &mut Residency, source: &Source, offset: Option<usize>) -> Result<usize> {
        let id = self.catalog.add(source, offset)?;
        self.planning.weights_changed();
        self.describe(residency);
        Ok(id)
    }

    /// The work that must end before a weight can be declared again or removed.
    pub fn work_on(&mut self, residency: &mut Residency, id: usize) -> Result<Marks> {
        self.check(&[id])?;
        self.end_leases(residency);
        let weight = Some(&self.catalog.weights[id]).filter(|weight| weight.holds == 0 && !weight.is_leased);
        let held = || ErrorKind::InvalidArgument.because(format!("weight {id} is acquired; release it first"));
        weight.map(|weight| weight.work().collect()).ok_or_else(held)
    }

    /// Returns the old source.
    pub fn redeclare(
        &mut self,
        residency: &mut Residency,
        id: usize,
        source: &Source,
        offset: Option<usize>,
    ) -> Result<Source> {
        let pages = self.catalog.pages_of(id);
        let old = self.catalog.replace(id, source, offset)?;
        self.schedule.restart();
        if !source.is_own_copy() {
            self.set_share(id, None)?;
        }
        if self.catalog.pages_of(id) != pages {
            self.planning.weights_changed();
        }
        self.describe(residency);
        Ok(old)
    }

    /// Returns its source. Memory that held nothing else goes to the pool.
    pub fn undeclare(&mut self, residency: &mut Residency, id: usize) -> Source {
        let pages = self.catalog.pages_of(id);
        let source = self.catalog.remove(id);
        self.paging.drop_vacant_extents(residency, &mut self.catalog, pages);
        if self.catalog.count() == 0 {
            self.paging.evict_ring(residency, &mut self.catalog);
        }
        self.schedule.restart();
        self.planning.weights_changed();
        self.describe(residency);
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

    /// Each hold is a pin on the extents under the weight.
    pub fn hold(&mut self, residency: &mut Residency, ids: &[usize]) {
        self.holds += ids.len();
        for &id in ids {
            self.catalog.weights[id].holds += 1;
            residency.pin(self.id, self.addresses_of(id));
        }
    }

    /// Drops one hold on each weight, or on none if any has too few.
    pub fn let_go(&mut self, residency: &mut Residency, ids: &[usize]) -> Result<()> {
        for (done, &id) in ids.iter().enumerate() {
            let Some(holds) = self.catalog.weights[id].holds.checked_sub(1) else {
                self.hold(residency, &ids[..done]);
                return Err(ErrorKind::NotPinned.because(format!("weight {id} is not acquired")));
            };
            (self.catalog.weights[id].holds, self.holds) = (holds, self.holds - 1);
            residency.unpin(self.id, self.addresses_of(id), &Marks::default(), false);
        }
        Ok(())
    }

    pub fn note_use(&mut self, residency: &mut Residency, ids: &[usize], mark: Mark) {
        for &id in ids {
            self.catalog.weights[id].last_use.add(mark);
            residency.note_use(self.id, self.addresses_of(id), mark);
        }
    }

    pub fn ring_bytes(&self) -> usize {
        self.paging.ring_bytes()
    }

    pub fn stale_among(&self, ids: impl Iterator<Item = usize>) -> Vec<usize> {
        let mut seen = rustc_hash::FxHashSet::default();
        ids.filter(|id| self.catalog.weights[*id].is_to_stream() && seen.insert(*id)).collect()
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
            catalog.weights[*id].is_to_stream() && std::mem::replace(&mut checked, catalog.pages_of(*id)) != checked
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
        residency: &mut Residency,
        id: usize,
        urgency: Option<Urgency>,
        claim: Claim,
    ) -> Result<bool, Need> {
        let Self { paging, catalog, schedule, .. } = self;
        let prepared = match urgency {
            Some(urgency) => paging.prepare(residency, catalog, id, urgency, schedule.turn(), claim),
            None => paging.back(residency, catalog, catalog.pages_of(id), claim).map(|()| true),
        };
        self.describe(residency);
        prepared
    }

    pub fn note_loss(&mut self, loss: Loss) {
        self.paging.note_loss(&mut self.catalog, &loss.addresses);
    }

    /// What `give_up_ring` would give.
    pub fn idle_ring_bytes(&self) -> usize {
        if self.holds == 0 { self.ring_bytes() } else { self.paging.idle_ring_bytes(&self.catalog) }
    }

    /// Moves every slot that no held weight uses to the pool, and says how many bytes that is.
    pub fn give_up_ring(&mut self, residency: &mut Residency) -> usize {
        let given = self.paging.evict_ring(residency, &mut self.catalog);
        self.describe(residency);
        given
    }

    /// The link died with its context, and its queued copies may never have run.
    pub fn forget_context(&mut self, residency: &mut Residency, context: Context) {
        self.end_leases(residency);
        if self.link.take_if(|link| link.key.context == context).is_some() {
            self.catalog.weights.iter_mut().for_each(|weight| (weight.stale, weight.loaded) = (Stale::All, None));
            self.schedule.restart();
        }
    }

    pub fn stats(&mut self, residency: &Residency) -> ModelStats {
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
            plans: self.planning.plans_made,
            evicted_bytes: residency.owners[self.id].evicted_bytes(),
            remaps: self.paging.remaps,
            link_busy_ns: nanoseconds(self.readings.link_busy),
            compute_wait_ns: nanoseconds(self.readings.compute_wait),
            ..self.counters
        }
    }

    /// Drops everything, held or not. Returns the work that must end before the memory is free and the sources unused.
    pub fn destroy(mut self, residency: &mut Residency) -> (Marks, Vec<Source>) {
        // Nobody has said which streams use the held weights.
        let mut work =
            if self.holds == 0 && !self.has_leases() { Marks::default() } else { residency.timeline.mark_device() };
        work.merge(&self.catalog.weights.iter().flat_map(catalog::Weight::work).collect());
        self.catalog.weights.iter_mut().for_each(|weight| (weight.holds, weight.last_use) = (0, work.clone()));
        self.paging.evict_ring(residency, &mut self.catalog);
        let work = residency.discard_all(self.id, work);
        residency.owners.remove(self.id);
        if !self.is_guest {
            residency.put_addresses(self.paging.addresses);
        }
        self.link.into_iter().for_each(|link| link.close(residency.arena.driver, &mut residency.timeline));
        (work, self.catalog.weights.into_iter().map(|weight| weight.source).collect())
    }
}
