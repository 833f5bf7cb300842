//! A graph's memory as a row of equal units, and who may use each of them now.

use std::ops::Range;

use super::bits::{Bits, clear_runs};
use crate::arena::Usage;
use crate::residency::{Claim, ExtentId, Need, Residency};
use crate::timeline::{CaptureId, Mark, Marks, QueueId, Timeline};

/// The order that a use of memory takes its place in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Order {
    pub queue: QueueId,
    /// Captured work runs whenever it is launched, so each capture is an order of its own.
    pub capture: Option<CaptureId>,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Vacancy {
    Free,
    /// Another stream has freed it, and may not have got that far yet.
    Contested,
    Unavailable,
}

/// The units freed in one order. Others may take them once `epoch` is done, or never if they were captured.
struct Freed {
    order: Order,
    epoch: u64,
    units: Bits,
}

impl Freed {
    fn mark(&self) -> Option<Mark> {
        self.order.capture.is_none().then_some(Mark { queue: self.order.queue, epoch: self.epoch })
    }
}

pub struct Plane {
    unit: usize,
    page_size: usize,
    addresses: Range<usize>,
    /// By position. A trimmed page leaves `None`.
    pages: Vec<Option<ExtentId>>,
    backed_pages: usize,
    /// Units that are live or have no page. This is what fences a rogue.
    taken: Bits,
    absent: Bits,
    /// Units that a captured CUDA graph may touch at any launch.
    frozen: Bits,
    freed: Vec<Freed>,
}

impl Plane {
    pub fn new(unit: usize, page_size: usize) -> Self {
        let (taken, absent, frozen) = Default::default();
        Self {
            unit,
            page_size,
            addresses: 0..0,
            pages: Vec::new(),
            backed_pages: 0,
            taken,
            absent,
            frozen,
            freed: Vec::new(),
        }
    }

    /// Takes addresses for up to `most` bytes, unless the plane has some already.
    pub fn reserve(&mut self, residency: &mut Residency, most: usize) -> Result<(), Need> {
        if self.addresses.is_empty() {
            self.addresses = residency.take_addresses(self.page_size, most.next_multiple_of(self.page_size))?;
        }
        Ok(())
    }

    pub fn unit(&self) -> usize {
        self.unit
    }

    pub fn units_per_page(&self) -> usize {
        self.page_size / self.unit
    }

    /// The units up to the end of the last page that was ever backed.
    pub fn extent(&self) -> usize {
        self.pages.len() * self.units_per_page()
    }

    pub fn capacity(&self) -> usize {
        self.addresses.len() / self.unit
    }

    pub fn address_of(&self, unit: usize) -> usize {
        self.addresses.start + unit * self.unit
    }

    pub fn backed_bytes(&self) -> usize {
        self.backed_pages * self.page_size
    }

    pub fn page(&self, position: usize) -> Option<ExtentId> {
        self.pages.get(position).copied().flatten()
    }

    fn units_of(&self, position: usize) -> Range<usize> {
        position * self.units_per_page()..(position + 1) * self.units_per_page()
    }

    /// The positions with no page, from the lowest.
    pub fn vacancies(&self) -> impl Iterator<Item = usize> + '_ {
        (0..self.addresses.len() / self.page_size).filter(|&position| self.page(position).is_none())
    }

    /// How many of the units have no page.
    pub fn count_absent(&self, units: &Range<usize>) -> usize {
        self.absent.count_in(units) + units.end.saturating_sub(units.start.max(self.extent()))
    }

    #[inline(always)]
    pub fn is_taken(&self, units: &Range<usize>) -> bool {
        self.taken.overlaps(units)
    }

    /// Whether a capture, open or ended, may touch any of the units.
    pub fn is_captured(&self, units: &Range<usize>) -> bool {
        let captured = |freed: &Freed| freed.order.capture.is_some() && freed.units.overlaps(units);
        self.frozen.overlaps(units) || self.freed.iter().any(captured)
    }

    /// Whether `order` can use the units. Frozen ones are open only to the step that `owns` them.
    #[inline(always)]
    pub fn vacancy(&self, units: &Range<usize>, order: Order, owns: bool) -> Vacancy {
        if self.taken.overlaps(units) || (!owns && self.frozen.overlaps(units)) {
            return Vacancy::Unavailable;
        }
        for freed in &self.freed {
            if freed.order != order && freed.units.overlaps(units) {
                let is_for_good = freed.order.capture == Some(CaptureId::EVERY);
                return if is_for_good { Vacancy::Unavailable } else { Vacancy::Contested };
            }
        }
        Vacancy::Free
    }

    fn reserved_word(&self, word: usize, order: Order) -> u64 {
        let others = self.freed.iter().filter(|freed| freed.order != order);
        others.fold(self.frozen.word(word), |bits, freed| bits | freed.units.word(word))
    }

    /// The runs of backed units that `order` may use, split at `longest`.
    pub fn free_runs(&self, within: Range<usize>, longest: usize, order: Order) -> impl Iterator<Item = Range<usize>> {
        clear_runs(within, longest, move |word| self.taken.word(word) | self.reserved_word(word, order))
    }

    /// The runs of units that `order` may use once the absent ones among them are backed.
    pub fn open_runs(&self, within: Range<usize>, order: Order) -> impl Iterator<Item = Range<usize>> {
        let blocked = move |word| (self.taken.word(word) | self.reserved_word(word, order)) & !self.absent.word(word);
        clear_runs(within, usize::MAX, blocked)
    }

    #[inline(always)]
    pub fn take(&mut self, units: &Range<usize>) {
        self.taken.insert(units);
    }

    /// Frees units at a point in `order`, or with no work outstanding for `None`.
    #[inline(always)]
    pub fn put(&mut self, units: &Range<usize>, when: Option<(Order, u64)>) {
        self.taken.remove(units);
        let Some((order, epoch)) = when else { return };
        let freed = match self.freed.iter_mut().find(|freed| freed.order == order) {
            Some(freed) => freed,
            None => self.add_order(order),
        };
        freed.epoch = epoch;
        freed.units.insert(units);
    }

    #[cold]
    fn add_order(&mut self, order: Order) -> &mut Freed {
        let index = self.freed.len();
        self.freed.push(Freed { order, epoch: 0, units: Bits::default() });
        &mut self.freed[index]
    }

    pub fn freeze(&mut self, units: &Range<usize>) {
        self.frozen.insert(units);
    }

    /// Forgets what captures have seen. `launches` covers the CUDA graphs that may still be running.
    pub fn thaw(&mut self, launches: &Marks) {
        self.retire_captures(|_| true);
        let frozen = std::mem::take(&mut self.frozen);
        for mark in launches.iter() {
            let order = Order { queue: mark.queue, capture: None };
            self.freed.push(Freed { order, epoch: mark.epoch, units: frozen.clone() });
        }
    }

    fn retire_captures(&mut self, has_ended: impl Fn(Order) -> bool) {
        for ended in self.freed.extract_if(.., |freed| freed.order.capture.is_some() && has_ended(freed.order)) {
            self.frozen.merge(&ended.units);
        }
    }

    /// Opens up the units that other orders have finished with.
    pub fn settle(&mut self, timeline: &mut Timeline, order: Order) {
        self.retire_captures(|other| other != order && other.capture != Some(CaptureId::EVERY));
        timeline.progress(&self.pending_frees(Some(order)).collect());
        self.freed.retain(|freed| !freed.mark().is_some_and(|mark| timeline.is_done(mark)));
    }

    /// The frees that keep units from `order`.
    pub fn pending_frees(&self, order: Option<Order>) -> impl Iterator<Item = Mark> + '_ {
        self.freed.iter().filter(move |freed| Some(freed.order) != order).filter_map(Freed::mark)
    }

    /// Puts pages at vacant positions, which ascend.
    pub fn back(
        &mut self,
        residency: &mut Residency,
        positions: &[usize],
        order: Order,
        claim: Claim,
    ) -> Result<(), Need> {
        let Some(&last) = positions.last() else { return Ok(()) };
        let start = |position| self.addresses.start + position * self.page_size;
        let ranges: Vec<_> = positions.iter().map(|&position| start(position)..start(position + 1)).collect();
        let pages = residency.back(&ranges, Usage::Pooled, claim)?;
        if last >= self.pages.len() {
            let added = self.extent()..self.units_of(last).end;
            self.taken.insert(&added);
            self.absent.insert(&added);
            self.pages.resize(last + 1, None);
        }
        // The pages may come from frees that are still queued on the claimant's stream.
        let when = claim.queue.map(|queue| (order, residency.timeline.mark_unsealed(queue).epoch));
        for (&position, page) in positions.iter().zip(pages) {
            let units = self.units_of(position);
            self.pages[position] = Some(page);
            self.absent.remove(&units);
            self.freed.iter_mut().for_each(|freed| freed.units.remove(&units));
            self.put(&units, when);
        }
        self.backed_pages += positions.len();
        Ok(())
    }

    /// The positions of the pages that hold nothing live or captured, highest first.
    fn idle_pages(&self) -> impl Iterator<Item = usize> + '_ {
        (0..self.pages.len()).rev().filter(|&position| {
            let units = self.units_of(position);
            !(self.is_taken(&units) || self.is_captured(&units))
        })
    }

    pub fn idle_bytes(&self) -> usize {
        self.idle_pages().count() * self.page_size
    }

    /// Moves at least `bytes` of idle pages to the pool if it can, and says how many it moved.
    pub fn shed(&mut self, residency: &mut Residency, bytes: usize) -> usize {
        let positions: Vec<_> = self.idle_pages().take(bytes.div_ceil(self.page_size)).collect();
        if !positions.is_empty() {
            residency.timeline.progress(&self.pending_frees(None).collect());
        }
        for &position in &positions {
            let units = self.units_of(position);
            let last_use = self.last_use(std::slice::from_ref(&units));
            residency.unback(
                self.address_of(units.start),
                self.pages[position].take().into_iter().collect(),
                &last_use,
            );
            self.taken.insert(&units);
            self.absent.insert(&units);
        }
        self.backed_pages -= positions.len();
        positions.len() * self.page_size
    }

    /// The frees that may still be queued on any of the units.
    pub fn last_use(&self, runs: &[Range<usize>]) -> Marks {
        let touches = |freed: &&Freed| runs.iter().any(|run| freed.units.overlaps(run));
        self.freed.iter().filter(touches).filter_map(Freed::mark).collect()
    }

    /// Gives back the addresses above the last page. The plane cannot grow afterwards.
    pub fn release_spare_addresses(&mut self, residency: &mut Residency) {
        self.pages.truncate(self.pages.iter().rposition(Option::is_some).map_or(0, |last| last + 1));
        let end = self.address_of(self.extent());
        residency.put_addresses(end..std::mem::replace(&mut self.addresses.end, end));
    }
}
