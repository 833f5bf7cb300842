//! What an owner says of its extents: bring these here, I need these now, this work uses them, I am done with these.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use super::extents::Extent;
use super::need::{Claim, Need};
use super::owners::OwnerId;
use super::table::Residency;
use crate::arena::Usage;
use crate::timeline::{Mark, Marks};

/// Process-wide, so that an owner made at a dead one's addresses cannot repeat its generations.
fn new_generation() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Residency {
    /// Puts a new extent under each of these ranges of the owner's, which ascend and have none.
    /// Each starts with the pins that `pins_of` gives for its addresses.
    pub fn ensure(
        &mut self,
        id: OwnerId,
        ranges: &[Range<usize>],
        claim: Claim,
        pins_of: impl Fn(&Range<usize>) -> usize,
    ) -> Result<(), Need> {
        let (extents, generation) = (self.back(ranges, Usage::Fixed, claim)?, new_generation());
        let owner = &mut self.owners[id];
        for (range, extent) in ranges.iter().zip(extents) {
            owner.extents.insert(range.start, (range.end, extent));
            owner.bytes += range.len();
            let extent = &mut self.extents[extent];
            (extent.generation, extent.pins, extent.is_captured) = (generation, pins_of(range), false);
        }
        Ok(())
    }

    /// The owner's extents that reach into a range, highest first, each with its addresses.
    pub fn extents_in(&self, id: OwnerId, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, &Extent)> {
        self.owners[id].within(range).map(|(addresses, extent)| (addresses, &self.extents[extent]))
    }

    pub fn extents_of(&self, id: OwnerId) -> impl Iterator<Item = (Range<usize>, &Extent)> {
        self.extents_in(id, 0..usize::MAX)
    }

    pub fn pinned_bytes(&self, id: OwnerId) -> usize {
        self.extents_of(id).filter(|(_, extent)| extent.is_pinned()).map(|(addresses, _)| addresses.len()).sum()
    }

    fn update(&mut self, id: OwnerId, range: Range<usize>, mut change: impl FnMut(&mut Extent)) {
        self.owners[id].within(range).for_each(|(_, extent)| change(&mut self.extents[extent]));
    }

    /// Keeps the extents in a range on the device, and gives the highest of their generations. A new extent has the
    /// highest yet, so that changes whenever any of them does.
    pub fn pin(&mut self, id: OwnerId, range: Range<usize>) -> u64 {
        let mut highest = 0;
        self.update(id, range, |extent| {
            (extent.pins, extent.is_touched, highest) = (extent.pins + 1, true, extent.generation.max(highest));
        });
        highest
    }

    /// `last_use` is the work that still reads or writes the range.
    pub fn unpin(&mut self, id: OwnerId, range: Range<usize>, last_use: &Marks, is_captured: bool) {
        self.update(id, range, |extent| {
            extent.pins -= 1;
            extent.is_captured |= is_captured;
            extent.last_use.merge(last_use);
        });
    }

    pub fn note_use(&mut self, id: OwnerId, range: Range<usize>, mark: Mark) {
        self.update(id, range, |extent| extent.last_use.add(mark));
    }

    /// Gives the extents in a range a new generation, as if their bytes had been lost.
    pub fn invalidate(&mut self, id: OwnerId, range: Range<usize>) {
        let generation = new_generation();
        self.update(id, range, |extent| extent.generation = generation);
    }

    /// Gives up the extent that starts at an address, pinned or not. It stays mapped until its last use has ended.
    pub fn discard(&mut self, id: OwnerId, start: usize) {
        let owner = &mut self.owners[id];
        let Some((end, extent)) = owner.extents.remove(&start) else { return };
        owner.bytes -= end - start;
        let last_use = self.extents[extent].last_use.clone();
        self.unback(start, vec![extent], &last_use);
    }

    /// Likewise, as a loss that the program hears of.
    pub fn evict(&mut self, id: OwnerId, addresses: Range<usize>) {
        self.discard(id, addresses.start);
        self.owners.note_evicted(id, addresses.len());
    }

    /// Gives up all its extents, which `work` may use too. The result must end before the memory is really free.
    pub fn discard_all(&mut self, id: OwnerId, mut work: Marks) -> Marks {
        self.update(id, 0..usize::MAX, |extent| extent.last_use.merge(&work));
        self.extents_of(id).for_each(|(_, extent)| work.merge(&extent.last_use));
        while let Some(&start) = self.owners[id].extents.keys().next() {
            self.discard(id, start);
        }
        work
    }

    pub fn is_paging_out(&self, id: OwnerId) -> bool {
        self.extents_of(id).any(|(_, extent)| extent.is_leaving)
    }
}
