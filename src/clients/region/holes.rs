//! A region's holes, and the changes to them that spreading asks for.

use std::ops::Range;

use super::Region;
use super::spreading::{Layout, Review, Spreading};
use crate::plan::spread::{Change, TimedStep};
use crate::residency::Residency;

impl Region {
    /// The addresses of the holes that reach into these.
    pub(super) fn holes_in(&self, addresses: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let (base, end) = (self.addresses.start, addresses.end);
        let first = self.holes.partition_point(|hole| base + hole.end <= addresses.start);
        self.holes[first..].iter().map(|hole| self.addresses_of(hole)).take_while(move |hole| hole.start < end)
    }

    /// Evicts the extents that reach into a hole or lie above the watermark, unless they are in use.
    pub(super) fn shed_strays(&self, residency: &mut Residency, addresses: Range<usize>) {
        let is_stray = |at: &Range<usize>| at.start >= self.watermark_address() || self.holes_in(at).next().is_some();
        let extents = residency.extents_in(self.id, addresses);
        let strays: Vec<_> = extents.filter(|(at, it)| is_stray(at) && !it.is_pinned() && !it.is_captured()).collect();
        for stray in strays.into_iter().map(|(at, _)| at).collect::<Vec<_>>() {
            residency.evict(self.id, stray);
        }
    }

    fn may_change(&self, residency: &Residency) -> bool {
        !(self.is_steered || self.floor > 0 || residency.is_asleep() || residency.timeline.is_capturing())
    }

    /// Call before a fault.
    pub fn review(&mut self, residency: &Residency, range: &Range<usize>) -> Option<Review> {
        let may_change = self.spreading.is_some() && self.may_change(residency);
        self.spreading.as_mut()?.review(range, may_change)
    }

    /// Says whether it waits to hear of the next allocation on the default stream.
    pub fn note_fault(&mut self, residency: &Residency, range: &Range<usize>, missed: bool) -> bool {
        let may_change = self.spreading.is_some() && self.may_change(residency);
        let context = || residency.timeline.lasting_context().filter(|_| may_change);
        self.spreading.as_mut().is_some_and(|spreading| spreading.passes.note_fault(range, missed, context()))
    }

    pub fn note_allocation(&mut self) {
        self.spreading.iter_mut().for_each(|spreading| spreading.passes.note_allocation());
    }

    /// How much more memory it would take to have no miss in this pass.
    pub fn lacking_for(&self, residency: &Residency, pass: &[TimedStep]) -> usize {
        let mut pages: Vec<_> = pass.iter().flat_map(TimedStep::weights).flat_map(|it| self.pages_of(it)).collect();
        pages.sort_unstable();
        pages.dedup();
        pages.iter().map(|page| self.unbacked(residency, &(self.page_start(*page)..self.page_start(page + 1)))).sum()
    }

    /// In a turn's first pass, how much more memory it would take to hold everything up to the end of this range.
    pub fn lacking_up_to(&self, residency: &Residency, range: &Range<usize>) -> usize {
        let is_first_pass = self.spreading.as_ref().is_some_and(|spreading| spreading.is_first_pass);
        if !is_first_pass || self.floor > 0 || !self.is_admitted(range) {
            return 0;
        }
        let below = self.addresses.start..self.end_of(range);
        let in_holes: usize = self.holes_in(&below).map(|hole| hole.end.min(below.end) - hole.start).sum();
        (below.len() - in_holes).saturating_sub(residency.owners[self.id].bytes())
    }

    /// `change` is what the planner made of `pass`.
    pub fn conclude_review(&mut self, residency: &mut Residency, pass: &[TimedStep], change: Option<Change>) {
        // Another thread may have steered the region while this one planned.
        let change = change.filter(|_| self.may_change(residency));
        let held_beside = residency.arena.ledger.held().saturating_sub(residency.owners[self.id].bytes());
        self.change_holes(residency, |spreading, present| {
            spreading.held_beside = held_beside;
            spreading.conclude(present, pass, change)
        });
    }

    /// The memory that must be spare at the start of a turn for the holes to be needless. `None` if there are none.
    pub fn needed_to_close_holes(&self, residency: &Residency) -> Option<usize> {
        let end = self.page_start(self.faulted_end).max(self.addresses_of(self.holes.last()?).end);
        Some(self.unbacked(residency, &(self.addresses.start..end)) + self.spreading.as_ref()?.held_beside)
    }

    /// Lifts the watermark. The holes stay as a rule, since the next passes are likely to be as the last were.
    pub fn begin_turn(&mut self, residency: &mut Residency, has_room: bool) {
        let must_close = has_room || self.floor > 0;
        self.is_steered = false;
        self.change_holes(residency, |spreading, present| spreading.begin_turn(present, must_close));
        self.place_watermark(residency, usize::MAX);
    }

    /// Later in a turn the holes stand for a lowered watermark, and filling them would leave the program no memory.
    pub(super) fn close_holes_under_floor(&mut self) {
        if self.spreading.as_ref().is_some_and(|spreading| spreading.is_first_pass) {
            self.holes.retain(|hole| hole.start >= self.floor * self.page_size);
        }
    }

    fn change_holes(
        &mut self,
        residency: &mut Residency,
        decide: impl FnOnce(&mut Spreading, Layout) -> Option<Vec<Range<usize>>>,
    ) {
        let present = Layout { holes: self.holes.clone(), watermark: self.watermark };
        let holes = self.spreading.as_mut().and_then(|spreading| decide(spreading, present));
        if let Some(holes) = holes.filter(|holes| holes.is_empty() || self.may_change(residency)) {
            self.adopt(residency, Layout { holes, watermark: usize::MAX });
        }
    }

    pub fn adopt(&mut self, residency: &mut Residency, layout: Layout) {
        self.holes = layout.holes;
        self.place_watermark(residency, layout.watermark);
        self.shed_strays(residency, self.addresses.clone());
        residency.release_pool_if_any();
    }
}
