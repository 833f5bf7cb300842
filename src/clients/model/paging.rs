//! What lies under each of a model's pages: memory of its own, or a slot of the ring that several pages share.
//!
//! A plan says what is wanted, and pages are mapped as their weights are loaded. Each slot knows whose bytes it has, so
//! a poor plan, or one that memory has overtaken, costs time but never bytes.

use std::ops::Range;

use super::catalog::{Catalog, Stale};
use crate::arena::Usage;
use crate::plan::{Placement, Plan};
use crate::residency::{Claim, ExtentId, Need, OwnerId, Residency};
use crate::timeline::Marks;

/// A held weight keeps its whole extent in memory, so none may be a large part of the model.
const FEWEST_EXTENTS: usize = 32;

struct Slot {
    page: ExtentId,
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
    owner: OwnerId,
    pub addresses: Range<usize>,
    page_size: usize,
    /// By page. `Unused` has no mapping.
    actual: Vec<Placement>,
    /// By page. `Unused` takes whatever slot is free, should it be needed.
    wanted: Vec<Placement>,
    resident_pages: usize,
    slots: Vec<Slot>,
    wanted_slots: usize,
    /// In pages. An extent lies under several, since a mapping costs the same at any size.
    longest_extent: usize,
    rover: usize,
    /// The work on slots that have changed hands, which the next copy must follow.
    pub hazards: Marks,
    /// Memory that the plan counted on was taken, or was not there.
    pub squeezed: bool,
    pub remaps: u64,
}

impl Paging {
    pub fn new(owner: OwnerId, addresses: Range<usize>, page_size: usize) -> Self {
        let (actual, wanted, slots, hazards) = Default::default();
        Self {
            owner,
            addresses,
            page_size,
            actual,
            wanted,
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
    pub fn adopt(&mut self, residency: &mut Residency, catalog: &mut Catalog, plan: &Plan) {
        self.actual.resize(self.actual.len().max(plan.pages.len()).max(catalog.page_count()), Placement::Unused);
        self.wanted.clone_from(&plan.pages);
        self.wanted.resize(self.actual.len(), Placement::Unused);
        (self.wanted_slots, self.squeezed) = (plan.ring_pages, false);
        let share = plan.estimate.resident_bytes / FEWEST_EXTENTS;
        self.longest_extent = (share.min(residency.arena.large_page()) / self.page_size).max(1);
        let unwanted = |pages: &Range<usize>| !pages.clone().all(|page| self.is_wanted_resident(page));
        let idle = residency.extents_of(self.owner).filter(|(_, extent)| !extent.is_pinned());
        for pages in idle.map(|(addresses, _)| self.pages_at(&addresses)).filter(unwanted).collect::<Vec<_>>() {
            self.drop_extent(residency, catalog, pages);
        }
        for page in 0..self.actual.len() {
            if self.actual[page] != self.wanted[page] && !catalog.is_held(page..page + 1) {
                self.drop_alias(residency, catalog, page);
            }
        }
        self.trim_ring(residency, plan.ring_pages);
    }

    fn pages_at(&self, addresses: &Range<usize>) -> Range<usize> {
        let [start, end] = [addresses.start, addresses.end].map(|at| (at - self.addresses.start) / self.page_size);
        start..end
    }

    fn drop_extent(&mut self, residency: &mut Residency, catalog: &mut Catalog, pages: Range<usize>) {
        residency.discard(self.owner, self.addresses_of(pages.clone()).start);
        self.forget_extent(catalog, pages);
    }

    fn forget_extent(&mut self, catalog: &mut Catalog, pages: Range<usize>) {
        catalog.spoil(pages.clone(), Stale::All);
        self.resident_pages -= pages.len();
        self.actual[pages].fill(Placement::Unused);
    }

    /// An extent has been evicted. Its pages stream until the next plan.
    pub fn note_loss(&mut self, catalog: &mut Catalog, addresses: &Range<usize>) {
        let pages = self.pages_at(addresses);
        self.wanted[pages.clone()].fill(Placement::Unused);
        self.forget_extent(catalog, pages);
        self.squeezed = true;
    }

    fn drop_alias(&mut self, residency: &mut Residency, catalog: &mut Catalog, page: usize) {
        let Placement::Ring(index) = self.actual[page] else { return };
        let (work, address) = (catalog.spoil(page..page + 1, Stale::Streamed), self.addresses_of(page..page + 1).start);
        let slot = &mut self.slots[index];
        residency.retire(address, vec![slot.page], &work);
        slot.aliases -= 1;
        if slot.owner.take_if(|owner| *owner == page).is_some() {
            self.hazards.merge(&work);
        }
        self.actual[page] = Placement::Unused;
    }

    fn trim_ring(&mut self, residency: &mut Residency, keep: usize) {
        while self.slots.len() > keep
            && let Some(slot) = self.slots.pop_if(|slot| slot.aliases == 0)
        {
            residency.pool_extent(slot.page);
        }
    }

    /// Drops the extents that reach into `pages` and have no weight on them.
    pub fn drop_vacant_extents(&mut self, residency: &mut Residency, catalog: &mut Catalog, pages: Range<usize>) {
        let reaching = residency.extents_in(self.owner, self.addresses_of(pages)).map(|(at, _)| self.pages_at(&at));
        for extent in reaching.filter(|extent| catalog.on(extent.clone()).next().is_none()).collect::<Vec<_>>() {
            self.drop_extent(residency, catalog, extent);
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

    /// What `evict_ring` would give.
    pub fn idle_ring_bytes(&self, catalog: &Catalog) -> usize {
        self.held_slots(catalog).iter().filter(|held| !**held).count() * self.page_size
    }

    /// Gives up every slot that no held weight uses, and says how many bytes that is.
    pub fn evict_ring(&mut self, residency: &mut Residency, catalog: &mut Catalog) -> usize {
        let (before, held) = (self.ring_bytes(), self.held_slots(catalog));
        let kept: Vec<_> = (0..held.len()).filter(|slot| held[*slot]).collect();
        for page in 0..self.actual.len() {
            match self.actual[page].slot().map(|slot| kept.binary_search(&slot)) {
                Some(Ok(renumbered)) => self.actual[page] = Placement::Ring(renumbered),
                Some(Err(_)) => self.drop_alias(residency, catalog, page),
                None => {}
            }
        }
        for (slot, held) in std::mem::take(&mut self.slots).into_iter().zip(held) {
            if held { self.slots.push(slot) } else { residency.pool_extent(slot.page) }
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
        residency: &mut Residency,
        catalog: &mut Catalog,
        id: usize,
        urgency: Urgency,
        turn: u64,
        claim: Claim,
    ) -> Result<bool, Need> {
        self.back(residency, catalog, catalog.pages_of(id), claim)?;
        let mut unmapped = Vec::new();
        for page in catalog.pages_of(id) {
            if !self.is_resident(page) {
                let Some(slot) = self.choose_slot(residency, catalog, page, urgency, turn, claim)? else {
                    return Ok(false);
                };
                self.occupy(residency, catalog, slot, page);
                unmapped.extend((self.actual[page] == Placement::Unused).then_some((page, slot)));
            }
        }
        if !unmapped.is_empty() {
            let (ranges, physical): (Vec<_>, Vec<_>) =
                unmapped.iter().map(|&(page, slot)| (self.addresses_of(page..page + 1), self.slots[slot].page)).unzip();
            match residency.show(&ranges, &physical, Usage::Fixed) {
                // The slot can move only once its last user has finished, which a prefetch does not wait for.
                Err(Need::Completion(_)) if urgency == Urgency::Prefetch && !residency.can_alias => return Ok(false),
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
        residency: &mut Residency,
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
        let holds_on = |addresses: &Range<usize>| catalog.on(self.pages_at(addresses)).map(|weight| weight.holds).sum();
        match residency.ensure(self.owner, &ranges, Claim { keep_headroom: true, ..claim }, holds_on) {
            Ok(()) => {
                for run in runs {
                    catalog.spoil(run.clone(), Stale::All);
                    self.resident_pages += run.len();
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
        residency: &mut Residency,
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
            let pages = match residency.take_extents(&sizes, Usage::Fixed, claim) {
                // The planned ring no longer fits, and only the slots that are needed now are worth evicting for.
                Err(Need::Memory(_)) if self.wanted_slots > 0 => {
                    (self.wanted_slots, self.squeezed) = (0, true);
                    return self.choose_slot(residency, catalog, page, urgency, turn, claim);
                }
                pages => pages?,
            };
            self.slots.extend(pages.into_iter().map(|page| Slot { page, owner: None, aliases: 0 }));
        }
        Ok(Some(slot))
    }

    fn occupy(&mut self, residency: &mut Residency, catalog: &mut Catalog, slot: usize, page: usize) {
        if self.actual[page] != Placement::Ring(slot) {
            self.drop_alias(residency, catalog, page);
            self.wanted[page] = Placement::Ring(slot);
        }
        if let Some(ousted) = self.slots[slot].owner.replace(page).filter(|owner| *owner != page) {
            self.hazards.merge(&catalog.spoil(ousted..ousted + 1, Stale::Streamed));
            if !residency.can_alias {
                self.drop_alias(residency, catalog, ousted);
            }
        }
    }
}
