//! A device's clients, and how each of reclaim's questions reaches the one that can answer it.

use std::time::Instant;

use rustc_hash::FxHashMap;

use super::blocks::Blocks;
use super::peerings::Peerings;
use crate::arena::Limits;
use crate::clients::model::Model;
use crate::clients::region::Region;
use crate::driver::{Context, Ordinal, Stream, twice};
use crate::pager::Pager;
use crate::report::Traced;
use crate::residency::{self, Asker, Clients, Holdings, Loss, OwnerId, Residency, Spare};
use crate::timeline::{Marks, QueueId};

pub type Locked<'a> = residency::Locked<'a, Tables>;

/// How a device is used. It never changes.
#[derive(Clone, Copy)]
pub struct Profile {
    pub index: usize,
    pub ordinal: Ordinal,
    pub can_map: bool,
    /// Whether the heaps serve allocations. If not, the driver does.
    pub serves: bool,
    /// With aggressive offloading, the size below which a model is spared.
    pub keep_below: Option<usize>,
    /// Whether the user is told of an out-of-memory, and of shared memory that nobody opens.
    pub explains: bool,
}

pub struct Regions {
    pub by_id: FxHashMap<OwnerId, Region>,
    /// When a fault last looked for memory that another program has taken, and the limits at that time.
    pub last_look: (Instant, Limits),
    /// The one whose latest fault is being timed.
    pub awaiting_allocation: Option<OwnerId>,
    pub faults: u64,
    pub misses: u64,
}

impl Regions {
    /// Call before a stream-ordered allocation, unless a capture is open.
    #[inline(always)]
    pub fn note_allocation(&mut self, residency: &Residency, queue: QueueId) {
        if self.awaiting_allocation.is_some() {
            self.stamp_allocation(residency, queue);
        }
    }

    #[cold]
    fn stamp_allocation(&mut self, residency: &Residency, queue: QueueId) {
        let is_computing = residency.timeline.key(queue).stream == Stream::LEGACY;
        let timed = self.awaiting_allocation.take_if(|_| is_computing);
        timed.and_then(|id| self.by_id.get_mut(&id)).into_iter().for_each(Region::note_allocation);
    }
}

#[derive(Default)]
pub struct Models {
    pub by_id: FxHashMap<OwnerId, Model>,
    pub latest_to_run: Option<OwnerId>,
}

pub struct Tables {
    pub profile: Profile,
    pub blocks: Blocks,
    pub regions: Regions,
    pub models: Models,
    pub peerings: Peerings,
    pub pager: Pager,
    /// With aggressive offloading, the large region or model that took over last.
    pub in_charge: Option<OwnerId>,
    pub traced: Option<Box<Traced>>,
}

impl Tables {
    pub(super) fn new(profile: Profile, blocks: Blocks, traced: Option<Box<Traced>>) -> Self {
        let last_look = (Instant::now(), Limits::default());
        let regions =
            Regions { by_id: FxHashMap::default(), last_look, awaiting_allocation: None, faults: 0, misses: 0 };
        Self {
            profile,
            blocks,
            regions,
            models: Models::default(),
            peerings: Peerings::default(),
            pager: Pager::default(),
            in_charge: None,
            traced,
        }
    }

    /// Call when the device is set up, and after a reset that replaces its pools.
    pub fn adopt_pools(&mut self, residency: &mut Residency) {
        let (driver, ordinal, pool) = (residency.arena.driver, self.profile.ordinal, &mut self.blocks.pool);
        pool.handle = twice(|| driver.default_pool(ordinal)).ok();
        pool.read_stand_in(driver, ordinal);
        pool.read_policy(driver);
        if let Some(handle) = pool.handle {
            residency.watch_driver_pool(handle);
            let _ = Peerings::follow_pool(residency, handle);
        }
    }

    /// Call once a context, of any device, has been destroyed.
    pub fn forget_context(&mut self, residency: &mut Residency, context: Context) {
        let was_here = residency.timeline.forget_context(context);
        self.peerings.forget_context(residency, context);
        self.pager.forget_context(context);
        residency.paging.forget_context(context);
        if !was_here {
            return;
        }
        self.blocks.forget_context(residency, context);
        self.models.by_id.values_mut().for_each(|model| model.forget_context(residency, context));
        self.regions.by_id.values_mut().for_each(|region| region.forget_context(residency, context));
        residency.release_pool();
    }
}

impl Clients for Tables {
    fn spare(&self, residency: &Residency, kind: Spare, asker: Asker) -> usize {
        let Blocks { plain, ordered, graphs, .. } = &self.blocks;
        match kind {
            Spare::Heaps => plain.idle() + ordered.idle() - self.blocks.idle_on_host(residency),
            Spare::GraphsAtRest | Spare::GraphsInPass => graphs.idle(kind == Spare::GraphsInPass, asker.graph),
            Spare::Ring(owner) => self.models.by_id.get(&owner).map_or(0, Model::idle_ring_bytes),
            Spare::Leases(owner) if self.models.by_id.get(&owner).is_some_and(Model::has_leases) => {
                residency.pinned_bytes(owner)
            }
            Spare::Leases(_) => 0,
            Spare::OnHost => self.blocks.idle_on_host(residency),
        }
    }

    fn give_up(&mut self, residency: &mut Residency, kind: Spare, asker: Asker, bytes: usize) -> usize {
        let Blocks { plain, ordered, graphs, .. } = &mut self.blocks;
        match kind {
            Spare::Heaps => {
                let given = plain.shed(residency, bytes);
                given + ordered.shed(residency, bytes.saturating_sub(given), asker.queue)
            }
            Spare::GraphsAtRest | Spare::GraphsInPass => {
                graphs.shed(residency, bytes, kind == Spare::GraphsInPass, asker.graph)
            }
            Spare::Ring(owner) => self.models.by_id.get_mut(&owner).map_or(0, |model| model.give_up_ring(residency)),
            Spare::Leases(owner) => {
                self.models.by_id.get_mut(&owner).into_iter().for_each(|model| model.end_leases(residency));
                0
            }
            Spare::OnHost => {
                self.blocks.shed_spilled(residency);
                0
            }
        }
    }

    fn note_loss(&mut self, loss: Loss) {
        if let Some(region) = self.regions.by_id.get_mut(&loss.owner) {
            region.note_loss(loss);
        } else if let Some(model) = self.models.by_id.get_mut(&loss.owner) {
            model.note_loss(loss);
        }
    }

    fn pending_frees(&self, queue: Option<QueueId>) -> Marks {
        self.blocks.plain.pending_frees().chain(self.blocks.ordered.pending_frees(queue)).collect()
    }

    fn holdings(&self) -> Holdings {
        let Blocks { plain, ordered, graphs, stand_ins, .. } = &self.blocks;
        Holdings { heaps: plain.reserved() + ordered.reserved() + stand_ins.bytes(), graphs: graphs.held_bytes() }
    }

    fn ring_bytes(&self, owner: OwnerId) -> usize {
        self.models.by_id.get(&owner).map_or(0, Model::ring_bytes)
    }

    #[inline]
    fn gather(&mut self, residency: &mut Residency) {
        self.blocks.empty_stashes(residency);
    }

    fn note_change(&mut self, residency: &Residency) {
        if let Some(mut traced) = self.traced.take() {
            traced.sample_memory(residency, self);
            for (id, model) in &mut self.models.by_id {
                let stats = model.stats(residency);
                traced.sample_streaming(*id, [stats.link_busy_ns, stats.compute_wait_ns]);
            }
            self.traced = Some(traced);
        }
    }
}
