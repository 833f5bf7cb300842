//! Splits and joins ranges of mapped memory in constant time. It knows nothing of pages or the driver.
//!
//! A free segment carries the mark of its free. Until that is done, only the same queue may take the segment.

use std::ops::Range;

use slab::Slab;

use super::bins::{Bins, NONE, class_of};
use crate::timeline::{Mark, QueueId};

/// How many segments of a request's own class are tried before a larger class is split.
const PROBES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SegmentId(pub(super) usize);

#[derive(Clone, Copy)]
struct Segment {
    start: usize,
    size: usize,
    /// Index into `Segments::bins`, or `NONE` while the segment is taken.
    holder: usize,
    epoch: u64,
    /// Neighbours in memory.
    below: usize,
    above: usize,
    /// Neighbours in the size class.
    previous: usize,
    next: usize,
}

/// Where a free segment is listed.
#[derive(Clone, Copy)]
struct List {
    holder: usize,
    class: usize,
}

/// The holder of segments whose free is done.
const ANYONE: usize = 0;

fn holder_for(queue: Option<QueueId>) -> usize {
    queue.map_or(ANYONE, |queue| queue.index() + 1)
}

impl Segment {
    fn mark(&self) -> Option<Mark> {
        (self.holder != ANYONE).then(|| Mark { queue: QueueId::at(self.holder - 1), epoch: self.epoch })
    }
}

/// A free segment, as seen from outside.
#[derive(Clone)]
pub struct Gap {
    pub id: SegmentId,
    pub range: Range<usize>,
    pub freed: Option<Mark>,
}

#[derive(Default)]
pub struct Segments {
    all: Slab<Segment>,
    bins: Vec<Bins>,
}

impl Segments {
    /// Takes `size` bytes that work on `queue` may use, and gives their address.
    #[inline(always)]
    pub fn take(&mut self, size: usize, queue: Option<QueueId>) -> Option<(SegmentId, usize)> {
        let own = queue.and_then(|_| self.fit(holder_for(queue), size));
        let (id, list) = match (own, self.fit(ANYONE, size)) {
            (Some(own), Some(shared)) if self.all[shared.0].size < self.all[own.0].size => shared,
            (own, shared) => own.or(shared)?,
        };
        self.unlist_from(id, list);
        Some(self.take_unlisted(id, size))
    }

    /// Takes the first `size` bytes of a free segment.
    pub fn take_from(&mut self, SegmentId(id): SegmentId, size: usize) -> (SegmentId, usize) {
        self.unlist(id);
        self.take_unlisted(id, size)
    }

    #[inline(always)]
    fn take_unlisted(&mut self, id: usize, size: usize) -> (SegmentId, usize) {
        if self.all[id].size > size {
            let rest = self.split(id, size);
            self.list(rest);
        }
        let segment = &mut self.all[id];
        segment.holder = NONE;
        (SegmentId(id), segment.start)
    }

    #[inline(always)]
    fn fit(&self, holder: usize, size: usize) -> Option<(usize, List)> {
        let bins = self.bins.get(holder).filter(|bins| !bins.is_empty())?;
        let class = class_of(size);
        let mut id = bins.head(class);
        for _ in 0..PROBES {
            match self.all.get(id) {
                Some(segment) if segment.size >= size => return Some((id, List { holder, class })),
                Some(segment) => id = segment.next,
                None => break,
            }
        }
        bins.occupied_from(class + 1).map(|class| (bins.head(class), List { holder, class }))
    }

    /// Frees a taken segment and joins it to the neighbours that the same queue could take.
    #[inline(always)]
    pub fn put(&mut self, SegmentId(mut id): SegmentId, freed: Option<Mark>) -> SegmentId {
        let holder = holder_for(freed.map(|mark| mark.queue));
        let segment = &mut self.all[id];
        (segment.holder, segment.epoch) = (holder, freed.map_or(0, |mark| mark.epoch));
        let Segment { mut below, mut above, .. } = *segment;
        let joins =
            |other: Option<&Segment>| other.is_some_and(|other| other.holder == holder || other.holder == ANYONE);
        while joins(self.all.get(above)) {
            self.unlist(above);
            self.absorb_above(id);
            above = self.all[id].above;
        }
        while joins(self.all.get(below)) {
            self.unlist(below);
            self.all[below].holder = holder;
            self.absorb_above(below);
            (id, below) = (below, self.all[below].below);
        }
        self.list(id);
        SegmentId(id)
    }

    /// Starts a run of adjacent memory at `address`. The result is an empty, taken segment that marks its end.
    pub fn open_run(&mut self, address: usize) -> SegmentId {
        let (below, above, previous, next) = (NONE, NONE, NONE, NONE);
        SegmentId(self.all.insert(Segment {
            start: address,
            size: 0,
            holder: NONE,
            epoch: 0,
            below,
            above,
            previous,
            next,
        }))
    }

    /// Adds `size` free bytes to a run, and gives its new end.
    pub fn extend_run(&mut self, end: SegmentId, size: usize, freed: Option<Mark>) -> SegmentId {
        self.all[end.0].size = size;
        let new_end = self.split(end.0, size);
        self.put(end, freed);
        SegmentId(new_end)
    }

    pub fn close_run(&mut self, end: SegmentId) {
        self.detach(end.0);
    }

    /// The free segment at the end of a run, if there is one.
    pub fn last_gap(&self, end: SegmentId) -> Option<Gap> {
        let below = self.all[end.0].below;
        self.all.get(below).filter(|segment| segment.holder != NONE).map(|_| self.gap(below))
    }

    /// Removes part of a free segment for good. What lies on either side stays free.
    pub fn cut(&mut self, SegmentId(mut id): SegmentId, range: Range<usize>) {
        self.unlist(id);
        if range.start > self.all[id].start {
            let rest = self.split(id, range.start - self.all[id].start);
            self.list(id);
            id = rest;
        }
        if range.len() < self.all[id].size {
            let rest = self.split(id, range.len());
            self.list(rest);
        }
        self.detach(id);
    }

    /// The queues that hold free segments.
    pub fn holders(&self) -> impl Iterator<Item = QueueId> + '_ {
        self.bins.iter().skip(1).enumerate().filter(|(_, bins)| !bins.is_empty()).map(|(queue, _)| QueueId::at(queue))
    }

    /// The free segments of one holder, roughly from the smallest, leaving out most of those below `least`.
    pub fn gaps(&self, holder: Option<QueueId>, least: usize) -> impl Iterator<Item = Gap> + '_ {
        self.bins.get(holder_for(holder)).into_iter().flat_map(move |bins| {
            let classes = std::iter::successors(bins.occupied_from(class_of(least)), |c| bins.occupied_from(c + 1));
            classes.flat_map(move |class| self.listed(bins, class)).map(|id| self.gap(id))
        })
    }

    /// Hands a queue's segments to everyone, as far as their frees are done. Those beside the `claimant`'s join them.
    pub fn share(&mut self, holder: QueueId, claimant: Option<QueueId>, is_done: impl Fn(Mark) -> bool) {
        let done = self.gaps(Some(holder), 0).filter(|gap| gap.freed.is_some_and(&is_done));
        // Joining never swallows another of the holder's segments, so the other ids stay valid.
        for id in done.map(|gap| gap.id).collect::<Vec<_>>() {
            self.unlist(id.0);
            let shared = self.put(id, None);
            let Segment { below, above, .. } = self.all[shared.0];
            let is_claimants =
                |id: &usize| self.all.get(*id).is_some_and(|beside| beside.holder == holder_for(claimant));
            if let Some(own) = [below, above].into_iter().find(is_claimants) {
                self.unlist(own);
                self.put(SegmentId(own), self.all[own].mark());
            }
        }
    }

    fn gap(&self, id: usize) -> Gap {
        let segment = &self.all[id];
        Gap { id: SegmentId(id), range: segment.start..segment.start + segment.size, freed: segment.mark() }
    }

    #[inline(always)]
    fn listed(&self, bins: &Bins, class: usize) -> impl Iterator<Item = usize> + '_ {
        let present = |id: usize| (id != NONE).then_some(id);
        std::iter::successors(present(bins.head(class)), move |&id| present(self.all[id].next))
    }

    /// Shortens a segment to `size`, and gives the rest as a new, unlisted segment of the same holder.
    #[inline(always)]
    fn split(&mut self, id: usize, size: usize) -> usize {
        let whole = self.all[id];
        let rest = self.all.insert(Segment { start: whole.start + size, size: whole.size - size, below: id, ..whole });
        if let Some(above) = self.all.get_mut(whole.above) {
            above.below = rest;
        }
        let segment = &mut self.all[id];
        (segment.size, segment.above) = (size, rest);
        rest
    }

    #[inline(always)]
    fn absorb_above(&mut self, id: usize) {
        let upper = self.all.remove(self.all[id].above);
        if let Some(above) = self.all.get_mut(upper.above) {
            above.below = id;
        }
        let segment = &mut self.all[id];
        (segment.size, segment.above) = (segment.size + upper.size, upper.above);
        segment.epoch = segment.epoch.max(upper.epoch);
    }

    fn detach(&mut self, id: usize) {
        let Segment { below, above, .. } = self.all.remove(id);
        if let Some(below) = self.all.get_mut(below) {
            below.above = NONE;
        }
        if let Some(above) = self.all.get_mut(above) {
            above.below = NONE;
        }
    }

    #[inline(always)]
    fn bins_of(&mut self, holder: usize) -> &mut Bins {
        if holder >= self.bins.len() {
            self.add_holders(holder);
        }
        &mut self.bins[holder]
    }

    #[cold]
    fn add_holders(&mut self, last: usize) {
        self.bins.resize_with(last + 1, Bins::new);
    }

    #[inline(always)]
    fn list(&mut self, id: usize) {
        let (holder, class) = (self.all[id].holder, class_of(self.all[id].size));
        let bins = self.bins_of(holder);
        let head = bins.head(class);
        bins.set_head(class, id);
        let segment = &mut self.all[id];
        (segment.previous, segment.next) = (NONE, head);
        if let Some(head) = self.all.get_mut(head) {
            head.previous = id;
        }
    }

    #[inline(always)]
    fn unlist(&mut self, id: usize) {
        let Segment { holder, size, .. } = self.all[id];
        self.unlist_from(id, List { holder, class: class_of(size) });
    }

    #[inline(always)]
    fn unlist_from(&mut self, id: usize, List { holder, class }: List) {
        let Segment { previous, next, .. } = self.all[id];
        match self.all.get_mut(previous) {
            Some(previous) => previous.next = next,
            None => self.bins_of(holder).set_head(class, next),
        }
        if let Some(next) = self.all.get_mut(next) {
            next.previous = previous;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNIT: usize = crate::arena::ALIGNMENT;

    fn with_units(units: usize) -> Segments {
        let mut segments = Segments::default();
        let end = segments.open_run(0);
        segments.extend_run(end, units * UNIT, None);
        segments
    }

    #[test]
    fn frees_in_any_order_join_up_again() {
        let mut segments = with_units(3);
        let taken = [(); 3].map(|()| segments.take(UNIT, None).unwrap());
        assert_eq!(taken.map(|(_, address)| address), [0, UNIT, 2 * UNIT]);
        [0, 2, 1].into_iter().for_each(|index| _ = segments.put(taken[index].0, None));
        assert_eq!(segments.take(3 * UNIT, None).unwrap().1, 0);
    }

    #[test]
    fn a_segment_passes_to_another_queue_only_when_its_latest_free_is_done() {
        let (mut segments, [first, second]) = (with_units(2), [0, 1].map(QueueId::at));
        let [(low, _), (high, _)] = [(); 2].map(|()| segments.take(UNIT, Some(first)).unwrap());
        segments.put(high, Some(Mark { queue: first, epoch: 1 }));
        segments.put(low, Some(Mark { queue: first, epoch: 2 }));
        segments.share(first, None, |mark| mark.epoch <= 1);
        assert!(segments.take(UNIT, Some(second)).is_none());
        segments.share(first, None, |mark| mark.epoch <= 2);
        assert!(segments.take(2 * UNIT, Some(second)).is_some());
    }

    #[test]
    fn nothing_joins_across_a_cut() {
        let mut segments = with_units(3);
        let gap = segments.gaps(None, 0).next().unwrap();
        segments.cut(gap.id, UNIT..2 * UNIT);
        let (low, _) = segments.take(UNIT, None).unwrap();
        segments.put(low, None);
        assert!(segments.take(2 * UNIT, None).is_none());
        assert_eq!(segments.gaps(None, 0).count(), 2);
    }
}
