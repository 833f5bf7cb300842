//! Putting memory under addresses, as one transaction.

use std::ops::Range;

use super::extents::{Extent, ExtentId, Place};
use super::need::{Claim, Failure, Need};
use super::table::{Residency, Retired};
use crate::arena::{PageKind, Usage};
use crate::driver::{Code, PageFeatures};
use crate::host_budget::HostUse;
use crate::timeline::Marks;

pub(super) fn host_kind(size: usize) -> PageKind {
    PageKind { size, features: PageFeatures::ON_HOST }
}

/// Pieces of `page_size`, the last of which may be shorter.
pub fn pieces(range: Range<usize>, page_size: usize) -> Vec<Range<usize>> {
    range.clone().step_by(page_size).map(|at| at..range.end.min(at + page_size)).collect()
}

impl Residency {
    /// Puts an extent of its own under each range. The ranges ascend, and the caller has their addresses.
    pub fn back(&mut self, ranges: &[Range<usize>], usage: Usage, claim: Claim) -> Result<Vec<ExtentId>, Need> {
        self.check_vacant(ranges)?;
        let sizes: Vec<usize> = ranges.iter().map(ExactSizeIterator::len).collect();
        let extents = self.take_extents(&sizes, usage, claim)?;
        self.map(ranges, &extents, usage).inspect_err(|_| extents.iter().for_each(|id| self.pool_extent(*id)))?;
        Ok(extents)
    }

    /// Backs `range` with extents of `page_size`, the last of which may be shorter.
    pub fn back_evenly(
        &mut self,
        range: Range<usize>,
        page_size: usize,
        usage: Usage,
        claim: Claim,
    ) -> Result<Vec<ExtentId>, Need> {
        self.back(&pieces(range, page_size), usage, claim)
    }

    /// Maps extents that the caller holds, and may have mapped elsewhere, under addresses that it has.
    pub fn show(&mut self, ranges: &[Range<usize>], extents: &[ExtentId], usage: Usage) -> Result<(), Need> {
        self.check_vacant(ranges).and_then(|()| self.map(ranges, extents, usage))
    }

    /// Maps extents that the caller holds side by side at new addresses.
    pub fn alias(&mut self, extents: &[ExtentId], usage: Usage) -> Result<Range<usize>, Need> {
        let whole = self.reserve(extents.iter().map(|id| self.extents[*id].kind.size).sum())?;
        let mut end = whole.start;
        let mut next_range = |size| {
            end += size;
            end - size..end
        };
        let ranges: Vec<_> = extents.iter().map(|id| next_range(self.extents[*id].kind.size)).collect();
        self.map(&ranges, extents, usage).inspect_err(|_| self.put_addresses(whole.clone()))?;
        Ok(whole)
    }

    fn check_vacant(&mut self, ranges: &[Range<usize>]) -> Result<(), Need> {
        self.sweep();
        let in_the_way: Vec<&Retired> = ranges.iter().flat_map(|range| self.retired_within(range)).collect();
        if in_the_way.is_empty() {
            return Ok(());
        }
        Err(Need::Completion(in_the_way.iter().flat_map(|retired| retired.last_use.iter()).collect()))
    }

    fn map(&mut self, ranges: &[Range<usize>], extents: &[ExtentId], usage: Usage) -> Result<(), Need> {
        if !self.can_alias && extents.iter().any(|id| self.extents[*id].mappings > 0) {
            return Err(Need::Completion(extents.iter().flat_map(|id| self.extents[*id].last_use.iter()).collect()));
        }
        let outcome = self.mappings.map(ranges, extents, |id| self.extents[id].handle().unwrap_or_default(), usage);
        let mapped = &extents[..outcome.err().map_or(extents.len(), |(count, _)| count)];
        mapped.iter().for_each(|id| self.extents[*id].mappings += 1);
        let Err((_, error)) = outcome else { return Ok(()) };
        ranges.iter().zip(mapped).for_each(|(range, id)| self.retire(range.start, vec![*id], &Marks::default()));
        let may_pass = matches!(error.code, Code::NOT_READY | Code::OUT_OF_MEMORY);
        Err(if may_pass { Need::Readiness(error) } else { error.into() })
    }

    /// Takes an unmapped extent of each size, from the pool where it can and from the driver otherwise.
    pub fn take_extents(&mut self, sizes: &[usize], usage: Usage, claim: Claim) -> Result<Vec<ExtentId>, Need> {
        self.take_featured(sizes, self.features_for(usage), claim)
    }

    pub(super) fn features_for(&self, usage: Usage) -> PageFeatures {
        // The driver's pool has neither feature, and a page for RDMA takes a quarter longer to map.
        if usage == Usage::Plain { self.plain_features } else { PageFeatures::default() }
    }

    /// A pooled extent that nothing maps or uses any more.
    pub(super) fn take_idle(&mut self, kind: PageKind) -> Option<ExtentId> {
        let mut taken = [None];
        self.take_pooled(&[kind], &mut taken, |_, extent| extent.mappings == 0);
        taken[0]
    }

    pub(super) fn take_featured(
        &mut self,
        sizes: &[usize],
        features: PageFeatures,
        claim: Claim,
    ) -> Result<Vec<ExtentId>, Need> {
        let kinds: Vec<_> = sizes.iter().map(|&size| PageKind { size, features }).collect();
        let mut taken = vec![None; kinds.len()];
        self.take_pooled(&kinds, &mut taken, |table, extent| table.timeline.all_precede(&extent.last_use, claim.queue));
        let missing: Vec<_> = sizes.iter().zip(&taken).filter(|(_, id)| id.is_none()).map(|(size, _)| *size).collect();
        let outcome = match missing[..] {
            [] => Ok(()),
            _ if features.on_host => Err(self.need_for_host_pages(missing, claim)),
            _ => match self.create_missing(&kinds, &mut taken, claim) {
                Err(Need::Completion(_)) if self.follow_for_missing(&kinds, &mut taken, claim) => Ok(()),
                outcome => outcome,
            },
        };
        let taken = taken.into_iter().flatten();
        outcome.inspect_err(|_| taken.clone().for_each(|id| self.pool_extent(id))).map(|()| taken.collect())
    }

    /// Fills what it can of `taken` with the pooled extents that are ready.
    fn take_pooled(
        &mut self,
        kinds: &[PageKind],
        taken: &mut [Option<ExtentId>],
        is_ready: impl Fn(&Self, &Extent) -> bool,
    ) {
        let mut pool = std::mem::take(&mut self.pool.by_kind);
        let is_usable = |id: &ExtentId| {
            let extent = &self.extents[*id];
            let can_be_mapped = extent.handle().is_some() && (self.can_alias || extent.mappings == 0);
            !extent.is_shared && can_be_mapped && is_ready(self, extent)
        };
        pool.values_mut().for_each(|ids| ids.sort_by_cached_key(is_usable));
        for (kind, slot) in kinds.iter().zip(taken).filter(|(_, slot)| slot.is_none()) {
            *slot = pool.get_mut(kind).and_then(|ids| ids.pop_if(|id| is_usable(id)));
        }
        self.pool.by_kind = pool;
    }

    /// Takes pooled extents that other streams still use, and makes the claimant's stream wait for them.
    /// Says whether that has filled `taken`.
    fn follow_for_missing(&mut self, kinds: &[PageKind], taken: &mut [Option<ExtentId>], claim: Claim) -> bool {
        let Some(queue) = claim.queue.filter(|_| claim.can_follow) else { return false };
        self.take_pooled(kinds, taken, |table, extent| table.timeline.can_follow(queue, &extent.last_use));
        if taken.contains(&None) && self.create_missing(kinds, taken, claim).is_err() {
            return false;
        }
        let work = taken.iter().flatten().flat_map(|id| self.extents[*id].last_use.iter()).collect();
        self.timeline.follow(queue, &work)
    }

    fn create_missing(&mut self, kinds: &[PageKind], taken: &mut [Option<ExtentId>], claim: Claim) -> Result<(), Need> {
        let mut missing = kinds.iter().zip(&*taken).filter(|(_, id)| id.is_none()).map(|(kind, _)| kind.size).sum();
        self.make_room(missing, claim)?;
        for (&kind, slot) in kinds.iter().zip(taken).filter(|(_, id)| id.is_none()) {
            let handle = self.arena.create_page(kind).map_err(|error| match error.code {
                Code::OUT_OF_MEMORY => self.lack(missing, missing, claim),
                _ => error.into(),
            })?;
            *slot = Some(self.extents.add(kind, Place::Device(handle)));
            missing -= kind.size;
        }
        self.room();
        Ok(())
    }

    /// All or nothing, since making some of them in vain would take seconds.
    fn need_for_host_pages(&mut self, sizes: Vec<usize>, claim: Claim) -> Need {
        let (budget, bytes) = (self.host.budget.clone(), sizes.iter().sum());
        if budget.charge(bytes, HostUse::Private).is_err() {
            self.drop_twins();
            self.release_pool_keeping(0);
        }
        let coming: Marks = self.pooled(true).flat_map(|extent| extent.last_use.iter()).collect();
        match budget.charge(bytes, HostUse::Private) {
            Ok(_) => Need::HostPages(sizes),
            Err(_) if claim.can_wait && !coming.is_empty() => Need::Completion(coming),
            Err(shortage) => Need::Hopeless(Failure::NoHostRoom(shortage)),
        }
    }

    /// Checks that `bytes` more fit, after releasing the pooled extents: a page cannot be split or joined.
    pub(super) fn make_room(&mut self, bytes: usize, claim: Claim) -> Result<(), Need> {
        self.release_pool();
        self.room();
        self.trim_driver_pools(bytes, None, claim)?;
        let room = self.arena.ledger.room();
        let beyond = |room: isize| bytes.saturating_add_signed(-room);
        let (required, wanted) = (beyond(room.hard), beyond(if claim.keep_headroom { room.soft } else { room.hard }));
        if wanted == 0 { Ok(()) } else { Err(self.lack(required, wanted, claim)) }
    }
}
