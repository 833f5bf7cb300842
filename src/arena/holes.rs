//! The free parts of a range of numbers.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// How many holes that are large enough are tried for their alignment before a roomier one is taken.
const PROBES: usize = 16;

#[derive(Default)]
pub struct Holes {
    by_start: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
}

impl Holes {
    /// Takes from the smallest hole that will do.
    pub fn take(&mut self, size: usize, alignment: usize) -> Option<Range<usize>> {
        let roomy = self.by_size.range((size.checked_add(alignment)?, 0)..).take(1);
        let mut candidates = self.by_size.range((size, 0)..).take(PROBES).chain(roomy);
        let (_, start) =
            candidates.find(|(length, start)| start.next_multiple_of(alignment) + size <= start + length)?;
        let start = start.next_multiple_of(alignment);
        self.take_exactly(start..start + size).then_some(start..start + size)
    }

    /// Says whether all of the range was free.
    pub fn take_exactly(&mut self, range: Range<usize>) -> bool {
        let around = self.by_start.range(..=range.start).next_back().map(|(start, size)| *start..start + size);
        let Some(hole) = around.filter(|hole| range.end <= hole.end) else { return false };
        self.remove(hole.clone());
        self.insert(hole.start..range.start);
        self.insert(range.end..hole.end);
        true
    }

    /// Frees a range, and joins it to its neighbours except across an edge.
    pub fn put(&mut self, mut range: Range<usize>, is_edge: impl Fn(usize) -> bool) {
        if let Some(&size) = self.by_start.get(&range.end).filter(|_| !is_edge(range.end)) {
            self.remove(range.end..range.end + size);
            range.end += size;
        }
        if let Some((&before, &size)) = self.by_start.range(..range.start).next_back()
            && before + size == range.start
            && !is_edge(range.start)
        {
            self.remove(before..range.start);
            range.start = before;
        }
        self.insert(range);
    }

    fn insert(&mut self, hole: Range<usize>) {
        if !hole.is_empty() {
            self.by_start.insert(hole.start, hole.len());
            self.by_size.insert((hole.len(), hole.start));
        }
    }

    fn remove(&mut self, hole: Range<usize>) {
        self.by_start.remove(&hole.start);
        self.by_size.remove(&(hole.len(), hole.start));
    }
}
