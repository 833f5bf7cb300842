//! A best-fit allocator of offsets.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

pub struct FreeRanges {
    end_by_start: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
}

impl FreeRanges {
    pub fn new(size: usize) -> Self {
        Self { end_by_start: BTreeMap::from([(0, size)]), by_size: BTreeSet::from([(size, 0)]) }
    }

    pub fn take(&mut self, size: usize, alignment: usize) -> Option<usize> {
        let fits = |&&(room, start): &&(usize, usize)| start.next_multiple_of(alignment) - start <= room - size;
        // The second choice fits at any alignment, which avoids a scan.
        let tightest = self.by_size.range((size, 0)..).next().filter(fits);
        let &(_, start) = tightest.or_else(|| self.by_size.range((size.checked_add(alignment)?, 0)..).next())?;
        let taken = start.next_multiple_of(alignment);
        self.take_at(taken, size).then_some(taken)
    }

    /// Says whether all of it was free.
    pub fn take_at(&mut self, offset: usize, size: usize) -> bool {
        let around = self.end_by_start.range(..=offset).next_back().map(|(start, end)| *start..*end);
        let Some(free) = around.filter(|free| offset.saturating_add(size) <= free.end) else { return false };
        self.remove(free.clone());
        self.insert(free.start..offset);
        self.insert(offset + size..free.end);
        true
    }

    /// Returns the whole free range that `range` became part of.
    pub fn give_back(&mut self, mut range: Range<usize>) -> Range<usize> {
        if let Some((&start, &end)) = self.end_by_start.range(..range.start).next_back()
            && end == range.start
        {
            self.remove(start..end);
            range.start = start;
        }
        if let Some(&end) = self.end_by_start.get(&range.end) {
            self.remove(range.end..end);
            range.end = end;
        }
        self.insert(range.clone());
        range
    }

    fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.end_by_start.insert(range.start, range.end);
            self.by_size.insert((range.len(), range.start));
        }
    }

    fn remove(&mut self, range: Range<usize>) {
        self.end_by_start.remove(&range.start);
        self.by_size.remove(&(range.len(), range.start));
    }
}
