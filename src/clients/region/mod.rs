//! Addresses for one model's weights, backed a page at a time. The program uploads the bytes.
//!
//! A region loses its highest pages first, and lowers its *watermark* past them. Those pages then miss instead of
//! evicting others, so a model larger than memory settles on a fixed resident set. One that *spreads* its misses
//! then trades that set for a faster one, by leaving *holes* below the watermark.

mod holes;
mod passes;
mod spreading;

use std::collections::hash_map::Entry;
use std::ops::Range;

use rustc_hash::FxHashMap;

pub use spreading::Review;

use crate::driver::Context;
use crate::residency::{Cause, Claim, Home, Loss, Need, Owner, OwnerId, PageOutCallback, Residency};
use crate::timeline::Marks;
use spreading::Spreading;

/// Two faults of one range that give the same signature found the same bytes there. It is never zero.
pub type Signature = u64;

#[derive(Clone, Default)]
pub struct RegionOptions {
    pub size: usize,
    /// The unit of eviction. `None` is the arena's large page.
    pub page_size: Option<usize>,
    pub page_out: Option<PageOutCallback>,
    /// Lets the callback run inside a hooked allocation, where the caller may hold locks of its own.
    pub page_out_in_hooks: bool,
    /// The program copies its misses through two buffers in turn, and computes on the default stream.
    pub spreads_misses: bool,
}

/// A region's state. All figures are in bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RegionStats {
    /// Set this to the size of the struct before the call.
    pub struct_size: usize,
    /// The device address of offset zero. It never changes.
    pub base: usize,
    pub size: usize,
    pub page_size: usize,
    pub resident_bytes: usize,
    pub pinned_bytes: usize,
    /// Faults that end above this offset miss.
    pub watermark: usize,
    /// Pressure does not take the watermark below this offset.
    pub floor: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PageState {
    Absent,
    Resident,
    Pinned,
}

/// cbindgen:ignore
pub struct Region {
    id: OwnerId,
    addresses: Range<usize>,
    size: usize,
    page_size: usize,
    /// Pins by exact range, so that a stray unpin cannot release a neighbour's.
    pinned: FxHashMap<Range<usize>, usize>,
    /// No page from here up has ever been asked for.
    faulted_end: usize,
    /// Pages from here up are not faulted in.
    watermark: usize,
    /// Pressure does not take the watermark below this page.
    floor: usize,
    /// Where the watermark stood before another program took memory.
    yielded_from: Option<usize>,
    /// Offsets that get no memory, in ascending order. A fault that touches one misses.
    holes: Vec<Range<usize>>,
    /// The program has chosen what is resident, until it next prioritises the region.
    is_steered: bool,
    spreading: Option<Box<Spreading>>,
}

impl Region {
    /// It gets the highest priority.
    pub fn new(residency: &mut Residency, id: OwnerId, options: &RegionOptions) -> Result<Self, Need> {
        let (addresses, arena, size) = (residency.reserve(options.size)?, &residency.arena, options.size);
        let page_size = options.page_size.unwrap_or(arena.large_page()).next_multiple_of(arena.small_page());
        let saved_by = |save| Home::Callback { save, runs_in_hooks: options.page_out_in_hooks };
        let home = options.page_out.clone().map_or(Home::Program, saved_by);
        residency.owners.add_with_priority(id, Owner::new("region", home, addresses.start..addresses.start + size));
        Ok(Self {
            id,
            addresses,
            size,
            page_size,
            pinned: FxHashMap::default(),
            faulted_end: 0,
            watermark: size.div_ceil(page_size),
            floor: 0,
            yielded_from: None,
            holes: Vec::new(),
            is_steered: false,
            spreading: options.spreads_misses.then(|| Box::new(Spreading::new(residency.arena.driver))),
        })
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// The pages that a range of offsets touches.
    fn pages_of(&self, range: &Range<usize>) -> Range<usize> {
        range.start / self.page_size..range.end.div_ceil(self.page_size)
    }

    fn addresses_of(&self, offsets: &Range<usize>) -> Range<usize> {
        self.addresses.start + offsets.start..self.addresses.start + offsets.end
    }

    fn page_start(&self, page: usize) -> usize {
        self.addresses.end.min(self.addresses.start + page * self.page_size)
    }

    fn page_at(&self, address: usize) -> usize {
        (address - self.addresses.start) / self.page_size
    }

    /// The address after the last page that a range touches.
    pub fn end_of(&self, range: &Range<usize>) -> usize {
        self.page_start(self.pages_of(range).end)
    }

    pub fn watermark_address(&self) -> usize {
        self.page_start(self.watermark)
    }

    /// The parts of these pages that have no extent and lie in no hole. None is longer than a page.
    fn absent(&self, residency: &Residency, pages: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        pages.flat_map(move |page| {
            let whole = self.page_start(page)..self.page_start(page + 1);
            let extents = residency.extents_in(self.id, whole.clone()).map(|(addresses, _)| addresses);
            gaps(whole.clone(), extents.chain(self.holes_in(&whole)).collect())
        })
    }

    fn is_admitted(&self, range: &Range<usize>) -> bool {
        self.pages_of(range).end <= self.watermark && self.holes_in(&self.addresses_of(range)).next().is_none()
    }

    fn has_callback(&self, residency: &Residency) -> bool {
        matches!(residency.owners[self.id].home, Home::Callback { .. })
    }

    fn unbacked(&self, residency: &Residency, addresses: &Range<usize>) -> usize {
        let overlap = |extent: Range<usize>| extent.end.min(addresses.end) - extent.start.max(addresses.start);
        addresses.len() - residency.extents_in(self.id, addresses.clone()).map(|(it, _)| overlap(it)).sum::<usize>()
    }

    /// Pins a range if that needs no memory.
    pub fn pin_if_resident(&mut self, residency: &mut Residency, range: &Range<usize>) -> Option<Signature> {
        let addresses = self.addresses_of(range);
        // Unsaved bytes are the only copy, and a miss would send the program to an older one.
        let is_barred = !self.is_admitted(range) && !self.has_callback(residency);
        if is_barred || self.unbacked(residency, &addresses) > 0 {
            return None;
        }
        *self.pinned.entry(range.clone()).or_default() += 1;
        Some(residency.pin(self.id, addresses))
    }

    /// Backs and pins a range. `None` is a miss: the range ends above the watermark, touches a hole or is lent.
    pub fn fault(
        &mut self,
        residency: &mut Residency,
        range: &Range<usize>,
        claim: Claim,
    ) -> Result<Option<Signature>, Need> {
        let pages = self.pages_of(range);
        if !self.is_admitted(range) || self.is_lent(residency) {
            return Ok(None);
        }
        self.faulted_end = self.faulted_end.max(pages.end);
        let absent: Vec<_> = self.absent(residency, pages).collect();
        residency.ensure(self.id, &absent, claim, |_| 0)?;
        self.spreading.iter_mut().for_each(|spreading| spreading.passes.note_upload());
        Ok(self.pin_if_resident(residency, range))
    }

    /// After a fault found no room: makes faults from its first absent page up miss at once.
    pub fn give_up_from(&mut self, residency: &Residency, range: &Range<usize>) {
        let Some(first_absent) = self.absent(residency, self.pages_of(range)).next() else { return };
        // Resident pages higher up stay reachable.
        let resident_end = residency.extents_of(self.id).next().map_or(0, |(top, _)| self.page_at(top.start) + 1);
        self.lower_watermark(self.page_at(first_absent.start).max(resident_end));
    }

    pub fn is_pinned(&self, range: &Range<usize>) -> bool {
        self.pinned.contains_key(range)
    }

    /// Drops one pin on a range. `last_use` is the work that still reads or writes it.
    pub fn unpin(&mut self, residency: &mut Residency, range: &Range<usize>, last_use: &Marks, is_captured: bool) {
        let Entry::Occupied(mut pins) = self.pinned.entry(range.clone()) else { return };
        *pins.get_mut() -= 1;
        if *pins.get() == 0 {
            pins.remove();
        }
        residency.unpin(self.id, self.addresses_of(range), last_use, is_captured);
        if !self.holes.is_empty() {
            self.shed_strays(residency, self.addresses_of(range));
        }
    }

    /// Changes the signature of every range that shares a page with this one.
    pub fn invalidate(&self, residency: &mut Residency, range: &Range<usize>) {
        residency.invalidate(self.id, self.addresses_of(range));
    }

    /// The program evicts weights, which must then stay out.
    pub fn note_steering(&mut self) {
        self.is_steered = true;
    }

    pub fn set_watermark(&mut self, residency: &mut Residency, bytes: usize) {
        self.note_steering();
        self.holes.clear();
        self.place_watermark(residency, bytes.div_ceil(self.page_size));
    }

    fn place_watermark(&mut self, residency: &mut Residency, page: usize) {
        (self.watermark, self.yielded_from) = (page.min(self.size.div_ceil(self.page_size)), None);
        self.declare_floor(residency);
    }

    pub fn set_floor(&mut self, residency: &mut Residency, bytes: usize) {
        self.floor = bytes.min(self.size).div_ceil(self.page_size);
        self.close_holes_under_floor();
        self.declare_floor(residency);
    }

    fn declare_floor(&self, residency: &mut Residency) {
        residency.owners[self.id].floor = self.page_start(self.floor.min(self.watermark));
    }

    fn lower_watermark(&mut self, page: usize) {
        self.watermark = self.watermark.min(page.max(self.floor));
    }

    pub fn note_loss(&mut self, Loss { addresses, cause, .. }: Loss) {
        let earlier = self.watermark;
        if cause != Cause::Rest {
            self.lower_watermark(self.page_at(addresses.start));
        }
        if cause == Cause::Outside && self.watermark < earlier {
            self.yielded_from = self.yielded_from.max(Some(earlier));
        }
    }

    pub fn has_yielded(&self) -> bool {
        self.yielded_from.is_some()
    }

    /// Lifts the watermark over up to `bytes` of what another program took, and says how many bytes it now counts on.
    pub fn regain(&mut self, residency: &mut Residency, bytes: usize) -> usize {
        let Some(earlier) = self.yielded_from else { return 0 };
        let lacking: usize = self.absent(residency, 0..self.watermark.min(self.faulted_end)).map(|it| it.len()).sum();
        let affordable = bytes.saturating_sub(lacking) / self.page_size;
        let pages = affordable.min(earlier.min(self.faulted_end).saturating_sub(self.watermark));
        self.watermark += pages;
        if self.watermark >= earlier.min(self.faulted_end) {
            (self.watermark, self.yielded_from) = (self.watermark.max(earlier), None);
        }
        self.declare_floor(residency);
        lacking + pages * self.page_size
    }

    /// The states of the first `most` pages.
    pub fn page_states(&self, residency: &Residency, most: usize) -> Vec<PageState> {
        let mut states = vec![PageState::Absent; self.size.div_ceil(self.page_size).min(most)];
        for (addresses, extent) in residency.extents_in(self.id, 0..self.page_start(states.len())) {
            let state = if extent.is_pinned() { PageState::Pinned } else { PageState::Resident };
            let page = &mut states[self.page_at(addresses.start)];
            *page = state.max(*page);
        }
        states
    }

    pub fn stats(&self, residency: &Residency) -> RegionStats {
        RegionStats {
            struct_size: size_of::<RegionStats>(),
            base: self.addresses.start,
            size: self.size,
            page_size: self.page_size,
            resident_bytes: residency.owners[self.id].bytes(),
            pinned_bytes: residency.pinned_bytes(self.id),
            watermark: self.size.min(self.watermark * self.page_size),
            floor: self.size.min(self.floor * self.page_size),
        }
    }

    pub fn is_lent(&self, residency: &Residency) -> bool {
        residency.owners[self.id].guest().is_some()
    }

    /// Drops every page, and gives the addresses with the work that must end before the memory is really free.
    /// The error says why it cannot be lent now.
    pub fn lend(&self, residency: &mut Residency) -> Result<(Range<usize>, Marks), &'static str> {
        let obstacles = [
            (self.is_lent(residency), "holds a model already"),
            (self.has_callback(residency), "has a page-out callback"),
            (!self.pinned.is_empty(), "has pinned ranges"),
            (residency.extents_of(self.id).any(|(_, it)| it.is_captured()), "has pages that a CUDA graph uses"),
        ];
        obstacles.into_iter().try_for_each(|(applies, why)| if applies { Err(why) } else { Ok(()) })?;
        Ok((self.addresses.clone(), residency.discard_all(self.id, Marks::default())))
    }

    /// Call once a context of this device has been destroyed.
    pub fn forget_context(&mut self, residency: &mut Residency, context: Context) {
        self.spreading.iter_mut().for_each(|spreading| spreading.passes.forget_context(context));
        if residency.timeline.any_context().is_none() {
            // Uploads that were queued may never have run.
            self.invalidate(residency, &(0..self.size));
        }
    }

    /// Drops every page, pinned or not. The result is the work that must end before the memory is really free.
    pub fn destroy(self, residency: &mut Residency) -> Marks {
        // Nobody has said which streams use the pinned pages.
        let work = if self.pinned.is_empty() { Marks::default() } else { residency.timeline.mark_device() };
        let last_use = residency.discard_all(self.id, work);
        residency.owners.remove(self.id);
        self.spreading.into_iter().for_each(|spreading| spreading.passes.destroy());
        residency.put_addresses(self.addresses);
        last_use
    }
}

/// The parts of `whole` that none of `taken` covers.
fn gaps(whole: Range<usize>, mut taken: Vec<Range<usize>>) -> Vec<Range<usize>> {
    taken.push(whole.end..whole.end);
    taken.sort_by_key(|range| range.start);
    let mut from = whole.start;
    let before = |range: Range<usize>| {
        let gap = from..range.start;
        from = from.max(range.end);
        gap
    };
    taken.into_iter().map(before).filter(|gap| !gap.is_empty()).collect()
}
