//! The blocks behind `cuMemAllocAsync`.

use super::segments::SegmentId;
use super::spill::{SpillBlock, SpillHeap};
use super::zone::Zone;
use super::{ALIGNMENT, LARGEST_SMALL_BLOCK};
use crate::arena::{Arena, Claim, Mark, Need, QueueId, Usage};
use crate::size::MIB;

/// Small blocks are kept apart so that a lasting one never splits the room for a large one.
const SMALL: usize = 0;
const MEDIUM: usize = 1;
const LARGE: usize = 2;
/// These stand for the two kinds of `SpillBlock`, so that a block stays two words long.
const SPILLED_SHARED: usize = 3;
const SPILLED_ALONE: usize = 4;
/// Taking the pages out of a gap strands its two ends, which for smaller gaps costs more memory than it saves.
const SMALLEST_GAP_TO_MOVE: usize = 256 * MIB;

#[derive(Clone, Copy, Debug)]
pub struct OrderedBlock {
    zone: usize,
    segment: SegmentId,
}

pub struct OrderedHeap {
    zones: [Zone; 3],
    pub spill: SpillHeap,
    smallest_large_block: usize,
    /// Free pages that were moved to spare growth.
    moved: usize,
}

impl OrderedHeap {
    pub fn new(arena: &Arena) -> Self {
        let zones =
            [arena.small_page(), arena.small_page(), arena.large_page()].map(|page| Zone::new(page, Usage::Pooled));
        Self { zones, spill: SpillHeap::new(arena, Usage::Pooled), smallest_large_block: arena.large_page(), moved: 0 }
    }

    /// The zones to look in for a block of this size. The first is the one to grow.
    #[inline(always)]
    fn zones_for(&self, size: usize) -> &'static [usize] {
        match size {
            ..=LARGEST_SMALL_BLOCK => &[SMALL],
            _ if size < self.smallest_large_block => &[MEDIUM],
            _ => &[LARGE, MEDIUM],
        }
    }

    /// Serves a block from free memory, with no driver call.
    #[inline(always)]
    pub fn take(&mut self, size: usize, queue: QueueId) -> Option<(OrderedBlock, usize)> {
        let size = size.next_multiple_of(ALIGNMENT);
        let zone = self.zones_for(size)[0];
        match self.zones[zone].take(size, Some(queue)) {
            Some((segment, address)) => Some((OrderedBlock { zone, segment }, address)),
            None if zone == LARGE => self.take_from(MEDIUM, size, Some(queue)),
            None => None,
        }
    }

    #[inline(never)]
    fn take_from(&mut self, zone: usize, size: usize, queue: Option<QueueId>) -> Option<(OrderedBlock, usize)> {
        self.zones[zone].take(size, queue).map(|(segment, address)| (OrderedBlock { zone, segment }, address))
    }

    /// Serves a block from what other streams have finished with, or else from more pages.
    ///
    /// A `frugal` request uses small pages whatever its size, so that next to nothing is lost to rounding.
    /// `make_way` may free the bytes that growth lacks, if it can without a wait, and says whether it did.
    pub fn provide(
        &mut self,
        arena: &mut Arena,
        size: usize,
        claim: Claim,
        frugal: bool,
        make_way: impl FnOnce(&mut Arena, usize) -> bool,
    ) -> Result<(OrderedBlock, usize), Need> {
        let zones = self.zones_for(size);
        zones.iter().for_each(|&zone| self.zones[zone].collect(arena, claim.queue));
        if let Some(found) = claim.queue.and_then(|queue| self.take(size, queue)) {
            return Ok(found);
        }
        let zone = zones[if frugal { zones.len() - 1 } else { 0 }];
        // Moving stops once it has cost as much as the growth itself, so a program that repeats comes to rest.
        if zone == LARGE && self.moved < self.reserved() {
            self.moved += self.zones[zone].gather(arena, size, SMALLEST_GAP_TO_MOVE, claim.queue);
        }
        let size = size.next_multiple_of(ALIGNMENT);
        let grown = match self.zones[zone].grow(arena, size, claim) {
            Err(Need::Memory(shortfall)) if make_way(arena, shortfall.wanted) => {
                self.zones[zone].grow(arena, size, claim)
            }
            grown => grown,
        };
        let need = match grown {
            Ok((segment, address)) => return Ok((OrderedBlock { zone, segment }, address)),
            Err(need @ (Need::Memory(_) | Need::Completion(_))) => need,
            Err(need) => return Err(need),
        };
        // Any gap is better than reclaiming, waiting or failing.
        for zone in [SMALL, MEDIUM, LARGE] {
            self.zones[zone].collect(arena, claim.queue);
            if let Some(found) = self.take_from(zone, size, claim.queue) {
                return Ok(found);
            }
        }
        // The stream's own small pages need no wait if they stay small.
        if zone == LARGE
            && matches!(need, Need::Completion(_))
            && let Ok((segment, address)) = self.zones[MEDIUM].grow(arena, size, claim)
        {
            return Ok((OrderedBlock { zone: MEDIUM, segment }, address));
        }
        Err(need)
    }

    pub fn provide_spilled(
        &mut self,
        arena: &mut Arena,
        size: usize,
        claim: Claim,
    ) -> Result<(OrderedBlock, usize), Need> {
        Ok(match self.spill.provide(arena, size, claim)? {
            (SpillBlock::Shared(segment), address) => (OrderedBlock { zone: SPILLED_SHARED, segment }, address),
            (SpillBlock::Alone(run), address) => {
                (OrderedBlock { zone: SPILLED_ALONE, segment: SegmentId(run) }, address)
            }
        })
    }

    #[inline(always)]
    pub fn put(&mut self, block: OrderedBlock, freed: Option<Mark>) {
        match self.zones.get_mut(block.zone) {
            Some(zone) => zone.put(block.segment, freed),
            None if block.zone == SPILLED_SHARED => self.spill.put(SpillBlock::Shared(block.segment), freed),
            None => self.spill.put(SpillBlock::Alone(block.segment.0), freed),
        }
    }

    pub fn reserved(&self) -> usize {
        self.zones.iter().map(Zone::reserved).sum::<usize>() + self.spill.reserved()
    }

    pub fn idle(&self) -> usize {
        self.zones.iter().map(Zone::idle).sum::<usize>() + self.spill.idle()
    }

    pub fn pending_frees(&self, queue: Option<QueueId>) -> impl Iterator<Item = Mark> + '_ {
        self.zones.iter().flat_map(move |zone| zone.pending_frees(queue))
    }

    /// Moves at least `bytes` of free pages to the arena's pool if it can, and says how many it moved.
    pub fn shed(&mut self, arena: &mut Arena, bytes: usize, queue: Option<QueueId>) -> usize {
        let mut shed = self.spill.shed(arena);
        // The pool hands pages over only at the same size, and large ones are the cheapest to move.
        let order = if bytes >= self.smallest_large_block { [LARGE, MEDIUM, SMALL] } else { [MEDIUM, SMALL, LARGE] };
        for zone in order {
            if shed < bytes {
                self.zones[zone].collect(arena, queue);
                shed += self.zones[zone].shed(arena, bytes - shed, queue);
            }
        }
        self.moved = self.moved.saturating_sub(shed);
        shed
    }
}
