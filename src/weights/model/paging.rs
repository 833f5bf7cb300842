//! What lies under each of a model's pages: memory of its own, or a slot of the ring that several pages share.
//!
//! A plan says what is wanted, and pages are mapped as their weights are loaded. Each slot knows whose bytes it has, so
//! a poor plan, or one that memory has overtaken, costs time but never bytes.

use std::collections::BTreeMap;
use std::ops::Range;

use super::catalog::{Catalog, Stale, Weight};
use crate::arena::{Arena, Claim, Marks, Need, PageId, Usage};
use crate::plan::{Placement, Plan};

/// A held weight keeps its whole extent in memory, so none may be a large part of the model.
const FEWEST_EXTENTS: usize = 32;

/// One physical page under several of the model's, since a mapping costs the same at any size.
struct Extent {
    length: usize,
    page: PageId,
}

struct Slot {
    page: PageId,
    /// The model's page whose bytes it has.
    owner: Option<usize>,
    aliases: usize,
}

/// Why a weight is being loaded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    /// It may take no slot from a weight that is still due.
    Prefetch,
    Demand,
}

pub struct Paging {
    pub addresses: Range<usize>,
    page_size: usize,
    /// By page. `Unused` has no mapping.
    actual: Vec<Placement>,
    /// By page. `Unused` takes whatever slot is free, should it be needed.
    wanted: Vec<Placement>,
    extents: BTreeMap<usize, Extent>,
    resident_pages: usize,
    slots: Vec<Slot>,
    wanted_slots: usize,
    longest_extent: usize,
    rover: usize,
    /// The work on slots that have changed hands, which the next copy must follow.
    pub hazards: Marks,
    /// Memory that the plan counted on was taken, or was not there.
    pub squeezed: bool,
    pub remaps: u64,
}

impl Paging {
    pub fn new(addresses: Range<usize>, page_size: usize) -> Self {
        let (actual, wanted, extents, slots, hazards) = Default::default();
        Self {
            addresses,
            page_size,
            actual,
            wanted,
            extents,
            resident_pages: 0,
            slots,
            wanted_slots: 0,
            longest_extent: 1,
            rover: 0,
            hazards,
            squeezed: false,
            remaps: 0,
        }
    }

    pub fn resident_bytes(&self) -> usize {
        self.resident_pages * self.page_size
    }

    pub fn ring_bytes(&self) -> usize {
        self.slots.len() * self.page_size
    }

    pub fn is_resident(&self, page: usize) -> bool {
        self.actual.get(page) == Some(&Placement::Resident)
    }

    pub fn is_wanted_resident(&self, page: usize) -> bool {
        self.wanted.get(page) == Some(&Placement::Resident)
    }

    fn addresses_of(&self, pages: Range<usize>) -> Range<usize> {
        self.addresses.start + pages.start * self.page_size..self.addresses.start + pages.end * self.page_size
    }

    /// Unmaps what the plan does not want, apart from the pages of held weights.
    pub fn adopt(&mut self, arena: &mut Arena, catalog: &mut Catalog, plan: &Plan) {
        self.actual.resize(self.actual.len().max(plan.pages.len()), Placement::Unused);
        self.wanted.clone_from(&plan.pages);
        self.wanted.resize(self.actual.len(), Placement::Unused);
        (self.wanted_slots, self.squeezed) = (plan.ring_pages, false);
        let share = plan.estimate.resident_bytes / FEWEST_EXTENTS;
        self.longest_extent = (share.min(arena.large_page()) / self.page_size).max(1);
        let unwanted = |pages: &Range<usize>| !pages.clone().all(|page| self.is_wanted_resident(page));
        for pages in self.idle_extents(catalog).filter(unwanted).collect::<Vec<_>>() {
            self.drop_extent(arena, catalog, pages);
        }
        for page in 0..self.actual.len() {
            if self.actual[page] != self.wanted[page] && !catalog.is_held(page..page + 1) {
                self.drop_alias(arena, catalog, page);
            }
        }
        self.trim_ring(arena, plan.ring_pages);
    }

    /// Highest first.
    fn idle_extents<'a>(&'a self, catalog: &'a Catalog) -> impl Iterator<Item = Range<usize>> + 'a {
        let all = self.extents.iter().rev().map(|(first, extent)| *first..first + extent.length);
        all.filter(|pages| !catalog.is_held(pages.clone()))
    }

    fn drop_extent(&mut self, arena: &mut Arena, catalog: &mut Catalog, pages: Range<usize>) {
        let physical = self.extents.remove(&pages.start).map(|extent| extent.page).into_iter().collect();
        arena.unback(self.addresses_of(pages.clone()).start, physical, &catalog.spoil(pages.clone(), Stale::All));
        self.resident_pages -= pages.len();
        self.actual[pages].fill(Placement::Unused);
    }

    fn drop_alias(&mut self, arena: &mut Arena, catalog: &mut Catalog, page: usize) {
        let Placement::Ring(index) = self.actual[page] else { return };
        let (work, address) = (catalog.spoil(page..page + 1, Stale::Streamed), self.addresses_of(page..page + 1).start);
        let slot = &mut self.slots[index];
        arena.retire(address, vec![slot.page], &work);
        slot.aliases -= 1;
        if slot.owner.take_if(|owner| *owner == page).is_some() {
            self.hazards.merge(&work);
        }
        self.actual[page] = Placement::Unused;
    }

    fn trim_ring(&mut self, arena: &mut Arena, keep: usize) {
        while self.slots.len() > keep
            && let Some(slot) = self.slots.pop_if(|slot| slot.aliases == 0)
        {
            arena.pool_page(slot.page);
        }
    }

    /// Drops the extents that reach into `pages` and have no weight on them.
    pub fn drop_vacant_extents(&mut self, arena: &mut Arena, catalog: &mut Catalog, pages: Range<usize>) {
        let below_end = self.extents.range(..pages.end).rev().map(|(first, extent)| *first..first + extent.length);
        let reaching = below_end.take_while(|extent| extent.end > pages.start);
        for extent in reaching.filter(|extent| catalog.on(extent.clone()).next().is_none()).collect::<Vec<_>>() {
            self.drop_extent(arena, catalog, extent);
        }
    }

    /// For each slot, whether a held weight has its bytes there or is mapped onto it.
    fn held_slots(&self, catalog: &Catalog) -> Vec<bool> {
        let is_held = |page: usize| catalog.is_held(page..page + 1);
        let mut held: Vec<_> = self.slots.iter().map(|slot| slot.owner.is_some_and(is_held)).collect();
        for (page, placement) in self.actual.iter().enumerate() {
            placement.slot().filter(|_| is_held(page)).into_iter().for_each(|slot| held[slot] = true);
        }
        held
    }

    /// Counted no further than `bytes`.
    pub fn evictable(&self, catalog: &Catalog, bytes: usize) -> usize {
        let mut found = 0;
        let is_enough = self.idle_extents(catalog).any(|pages| {
            found += pages.len() * self.page_size;
            found >= bytes
        });
        let idle_slots = if is_enough { 0 } else { self.held_slots(catalog).iter().filter(|held| !**held).count() };
        found + idle_slots * self.page_size
    }

    /// Moves at least `bytes` of resident pages to the arena's pool if it can, and says how many it moved.
    pub fn evict_extents(&mut self, arena: &mut Arena, catalog: &mut Catalog, bytes: usize) -> usize {
        let mut evicted = 0;
        while evicted < bytes
            && let Some(pages) = { self.idle_extents(catalog).next() }
        {
            evicted += self.evict_extent(arena, catalog, pages);
        }
        evicted
    }

    /// Like `evict_extents`, but all or nothing, and only pages that no queued work uses.
    pub fn evict_finished_extents(&mut self, arena: &mut Arena, catalog: &mut Catalog, bytes: usize) -> usize {
        let timeline = &mut arena.timeline;
        timeline.progress(&catalog.weights.iter().flat_map(Weight::work).collect());
        let is_finished =
            |pages: &Range<usize>| catalog.on(pages.clone()).flat_map(Weight::work).all(|mark| timeline.is_done(mark));
        let (mut chosen, mut found) = (Vec::new(), 0);
        let is_enough = self.idle_extents(catalog).filter(is_finished).any(|pages| {
            found += pages.len() * self.page_size;
            chosen.push(pages);
            found >= bytes
        });
        chosen.into_iter().filter(|_| is_enough).map(|pages| self.evict_extent(arena, catalog, pages)).sum()
    }

    fn evict_extent(&mut self, arena: &mut Arena, catalog: &mut Catalog, pages: Range<usize>) -> usize {
        self.wanted[pages.clone()].fill(Placement::Unused);
        self.drop_extent(arena, catalog, pages.clone());
        self.squeezed = true;
        pages.len() * self.page_size
    }

    /// Gives up every slot that no held weight uses, and says how many bytes that is.
    pub fn evict_ring(&mut self, arena: &mut Arena, catalog: &mut Catalog) -> usize {
        let (before, held) = (self.ring_bytes(), self.held_slots(catalog));
        let kept: Vec<_> = (0..held.len()).filter(|slot| held[*slot]).collect();
        for page in 0..self.actual.len() {
            match self.actual[page].slot().map(|slot| kept.binary_search(&slot)) {
                Some(Ok(renumbered)) => self.actual[page] = Placement::Ring(renumbered),
                Some(Err(_)) => self.drop_alias(arena, catalog, page),
                None => {}
            }
        }
        for (slot, held) in std::mem::take(&mut self.slots).into_iter().zip(held) {
            if held { self.slots.push(slot) } else { arena.pool_page(slot.page) }
        }
        self.squeezed |= self.ring_bytes() < before;
        before - self.ring_bytes()
    }

    fn planned_slot(&self, page: usize) -> Option<usize> {
        match (self.actual[page], self.wanted[page]) {
            (Placement::Ring(slot), _) => Some(slot),
            (Placement::Unused, Placement::Ring(slot)) if slot < self.slots.len().max(self.wanted_slots) => Some(slot),
            _ => None,
        }
    }

    /// Whether `page` may take the slot, leaving alone the weights that are due from `turn` on.
    fn is_open(&self, catalog: &Catalog, slot: usize, page: usize, turn: u64) -> bool {
        let owner = self.slots.get(slot).and_then(|slot| slot.owner).filter(|owner| *owner != page);
        owner.is_none_or(|owner| catalog.on(owner..owner + 1).all(|weight| weight.holds == 0 && weight.due < turn))
    }

    pub fn can_prefetch(&self, catalog: &Catalog, id: usize, turn: u64) -> bool {
        let is_ready = |page| match self.planned_slot(page) {
            Some(slot) => self.is_open(catalog, slot, page, turn),
            None => self.is_resident(page) || self.is_wanted_resident(page),
        };
        catalog.weights[id].stale == Stale::None || catalog.pages_of(id).rev().all(is_ready)
    }

    /// Puts memory under every page of a weight that is held. Only a prefetch can be told no.
    pub fn prepare(
        &mut self,
        arena: &mut Arena,
        catalog: &mut Catalog,
        id: usize,
        urgency: Urgency,
        turn: u64,
        claim: Claim,
    ) -> Result<bool, Need> {
        self.back(arena, catalog, catalog.pages_of(id), claim)?;
        let mut unmapped = Vec::new();
        for page in catalog.pages_of(id) {
            if !self.is_resident(page) {
                let Some(slot) = self.choose_slot(arena, catalog, page, urgency, turn, claim)? else {
                    return Ok(false);
                };
                self.occupy(arena, catalog, slot, page);
                unmapped.extend((self.actual[page] == Placement::Unused).then_some((page, slot)));
            }
        }
        if !unmapped.is_empty() {
            let (ranges, physical): (Vec<_>, Vec<_>) =
                unmapped.iter().map(|&(page, slot)| (self.addresses_of(page..page + 1), self.slots[slot].page)).unzip();
            match arena.show(&ranges, &physical, Usage::Fixed) {
                // The slot can move only once its last user has finished, which a prefetch does not wait for.
                Err(Need::Completion(_)) if urgency == Urgency::Prefetch && !arena.can_alias => return Ok(false),
                shown => shown?,
            }
            for (page, slot) in unmapped {
                self.actual[page] = Placement::Ring(slot);
                self.slots[slot].aliases += 1;
            }
        }
        Ok(true)
    }

    /// Gives memory of their own to the pages that are to have it. Nothing is evicted for that: they can stream instead.
    pub fn back(
        &mut self,
        arena: &mut Arena,
        catalog: &mut Catalog,
        pages: Range<usize>,
        claim: Claim,
    ) -> Result<(), Need> {
        let is_lacking = |page: &usize| self.is_wanted_resident(*page) && self.actual[*page] == Placement::Unused;
        let mut runs: Vec<Range<usize>> = Vec::new();
        for first in pages.filter(is_lacking) {
            if runs.last().is_none_or(|run| run.end <= first) {
                runs.push(first..first + (first..).take(self.longest_extent).take_while(is_lacking).count());
            }
        }
        if runs.is_empty() {
            return Ok(());
        }
        let ranges: Vec<_> = runs.iter().map(|run| self.addresses_of(run.clone())).collect();
        match arena.back(&ranges, Usage::Fixed, Claim { keep_headroom: true, ..claim }) {
            Ok(physical) => {
                for (run, page) in runs.into_iter().zip(physical) {
                    catalog.spoil(run.clone(), Stale::All);
                    self.resident_pages += run.len();
                    self.extents.insert(run.start, Extent { length: run.len(), page });
                    self.actual[run].fill(Placement::Resident);
                }
            }
            Err(Need::Memory(_)) => {
                runs.into_iter().for_each(|run| self.wanted[run].fill(Placement::Unused));
                self.squeezed = true;
            }
            Err(need) => return Err(need),
        }
        Ok(())
    }

    fn choose_slot(
        &mut self,
        arena: &mut Arena,
        catalog: &Catalog,
        page: usize,
        urgency: Urgency,
        turn: u64,
        claim: Claim,
    ) -> Result<Option<usize>, Need> {
        let is_prefetch = urgency == Urgency::Prefetch;
        let planned = self
            .planned_slot(page)
            .filter(|slot| self.is_open(catalog, *slot, page, if is_prefetch { turn } else { u64::MAX }));
        let slot = match planned {
            Some(slot) => slot,
            None if is_prefetch => return Ok(None),
            None => {
                let in_turn = |turn| {
                    (0..self.slots.len())
                        .map(|step| (self.rover + step) % self.slots.len())
                        .find(|slot| self.is_open(catalog, *slot, page, turn))
                };
                let slot = in_turn(turn).or_else(|| in_turn(u64::MAX)).unwrap_or(self.slots.len());
                (self.rover, self.remaps) = (slot + 1, self.remaps + 1);
                slot
            }
        };
        if slot >= self.slots.len() {
            let sizes = vec![self.page_size; self.wanted_slots.max(slot + 1) - self.slots.len()];
            let pages = match arena.take_pages(&sizes, Usage::Fixed, claim) {
                // The planned ring no longer fits, and only the slots that are needed now are worth evicting for.
                Err(Need::Memory(_)) if self.wanted_slots > 0 => {
                    (self.wanted_slots, self.squeezed) = (0, true);
                    return self.choose_slot(arena, catalog, page, urgency, turn, claim);
                }
                pages => pages?,
            };
            self.slots.extend(pages.into_iter().map(|page| Slot { page, owner: None, aliases: 0 }));
        }
        Ok(Some(slot))
    }

    fn occupy(&mut self, arena: &mut Arena, catalog: &mut Catalog, slot: usize, page: usize) {
        if self.actual[page] != Placement::Ring(slot) {
            self.drop_alias(arena, catalog, page);
            self.wanted[page] = Placement::Ring(slot);
        }
        if let Some(ousted) = self.slots[slot].owner.replace(page).filter(|owner| *owner != page) {
            self.hazards.merge(&catalog.spoil(ousted..ousted + 1, Stale::Streamed));
            if !arena.can_alias {
                self.drop_alias(arena, catalog, ousted);
            }
        }
    }
}
