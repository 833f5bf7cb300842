//! A graph's memory: where a new step goes, and whether a remembered place can be used again.
//!
//! It outlives its graph for as long as any rogue does.

use std::cmp::Reverse;
use std::ops::Range;

use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::loans::{GiveBack, Loans};
use super::plane::{Order, Plane, Vacancy};
use super::views::{View, Views};
use crate::arena::{ALIGNMENT, LARGEST_SMALL_BLOCK};
use crate::index::Index;
use crate::residency::{Claim, Need, Residency};
use crate::size::{GIB, MIB};
use crate::timeline::Mark;

const SMALL: usize = Layout::Small as usize;
const LARGE: usize = Layout::Large as usize;
const MOST_SMALL_BYTES: usize = 4 * GIB;
const ALWAYS_SEARCHED_UNITS: usize = 32 * MIB / ALIGNMENT;
/// Memory beyond the live peak that may be spent to keep a block contiguous, which saves mapping a view.
const SLACK: usize = 16 * MIB;
const SLACK_DIVISOR: usize = 100;

/// The memory under a block.
#[derive(Clone, Copy, Debug)]
pub struct Spot {
    layout: Layout,
    /// The first unit, or the slot of the view or the loan.
    start: Index,
    units: Index,
}

/// As wide as its neighbours in `Spot`, whose padding would be copied byte by byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
enum Layout {
    Small,
    Large,
    View,
    Loan,
}

impl Spot {
    #[inline(always)]
    fn run(self) -> Range<usize> {
        self.start.get()..self.start.get() + self.units.get()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub address: usize,
    pub spot: Spot,
}

pub struct Backing<Lent> {
    planes: [Plane; 2],
    views: Views,
    loans: Loans<Lent>,
    live_blocks: usize,
    live_at_last_shrink: usize,
    saw_capture: bool,
    /// Under large blocks.
    live_pages: usize,
    peak_pages: usize,
    /// Where the searches for a small block start: the last one freed, and the end of the last one placed.
    small_hints: [usize; 2],
    /// The length, in units, for which the whole plane was last searched in vain.
    small_not_found: usize,
    small_freed_since_search: usize,
}

impl<Lent: Copy> Backing<Lent> {
    pub fn new(residency: &Residency) -> Self {
        let page = residency.arena.small_page();
        Self {
            planes: [Plane::new(ALIGNMENT, page), Plane::new(page, page)],
            views: Views::default(),
            loans: Loans::new(),
            live_blocks: 0,
            live_at_last_shrink: 0,
            saw_capture: false,
            live_pages: 0,
            peak_pages: 0,
            small_hints: [0; 2],
            small_not_found: usize::MAX,
            small_freed_since_search: 0,
        }
    }

    /// Whether `order` can use a remembered place. Frozen units are open only to the step that `owns` them.
    #[inline(always)]
    pub fn vacancy(&self, place: Place, order: Order, owns: bool) -> Vacancy {
        match place.spot.layout {
            Layout::View => self.view_vacancy(place, order, owns),
            Layout::Loan => self.loans.vacancy(place.spot.start.get(), order.queue),
            layout => self.planes[layout as usize].vacancy(&place.spot.run(), order, owns),
        }
    }

    #[inline(never)]
    fn view_vacancy(&self, Place { address, spot }: Place, order: Order, owns: bool) -> Vacancy {
        let plane = &self.planes[LARGE];
        let addresses = address..address + spot.units.get() * plane.unit();
        let view = self.views.get(spot.start.get()).filter(|view| view.addresses == addresses);
        let worst = view.and_then(|view| view.runs.iter().map(|run| plane.vacancy(run, order, owns)).max());
        worst.unwrap_or(Vacancy::Unavailable)
    }

    #[inline(never)]
    fn each_run(&mut self, spot: Spot, change: impl Fn(&mut Plane, &Range<usize>)) {
        match spot.layout {
            Layout::View => {
                let runs = self.views.get(spot.start.get()).into_iter().flat_map(|view| &view.runs);
                runs.for_each(|run| change(&mut self.planes[LARGE], run));
            }
            Layout::Loan => {}
            layout => change(&mut self.planes[layout as usize], &spot.run()),
        }
    }

    #[inline(always)]
    pub fn take(&mut self, spot: Spot) {
        match spot.layout {
            Layout::View => self.each_run(spot, Plane::take),
            Layout::Loan => self.loans.take(spot.start.get()),
            layout => self.planes[layout as usize].take(&spot.run()),
        }
        self.live_blocks += 1;
        if spot.layout != Layout::Small {
            self.live_pages += spot.units.get();
            self.peak_pages = self.peak_pages.max(self.live_pages);
        }
    }

    #[inline(always)]
    pub fn put(&mut self, spot: Spot, order: Order, epoch: u64) {
        match spot.layout {
            Layout::View => self.each_run(spot, move |plane, run| plane.put(run, Some((order, epoch)))),
            Layout::Loan => self.loans.put(spot.start.get(), Mark { queue: order.queue, epoch }),
            layout => self.planes[layout as usize].put(&spot.run(), Some((order, epoch))),
        }
        self.live_blocks -= 1;
        match spot.layout {
            Layout::Small => {
                self.small_hints[0] = spot.start.get();
                self.small_freed_since_search += spot.units.get();
            }
            _ => self.live_pages -= spot.units.get(),
        }
    }

    /// The block is live.
    pub fn borrow(&mut self, block: Lent) -> Spot {
        self.live_blocks += 1;
        Spot { layout: Layout::Loan, start: Index::new(self.loans.add_live(block)), units: Index::default() }
    }

    pub fn freeze(&mut self, spot: Spot) {
        self.saw_capture = true;
        self.each_run(spot, Plane::freeze);
    }

    pub fn settle(&mut self, residency: &mut Residency, order: Order) {
        self.planes.iter_mut().for_each(|plane| plane.settle(&mut residency.timeline, order));
        self.loans.settle(&mut residency.timeline);
    }

    pub fn pending_frees(&self, order: Option<Order>) -> impl Iterator<Item = Mark> + '_ {
        let loans = self.loans.pending_frees().filter(move |mark| order.is_none_or(|order| order.queue != mark.queue));
        self.planes.iter().flat_map(move |plane| plane.pending_frees(order)).chain(loans)
    }

    /// Finds or makes a free place. `None` means that the graph's addresses are used up.
    pub fn place(
        &mut self,
        residency: &mut Residency,
        size: usize,
        order: Order,
        claim: Claim,
    ) -> Result<Option<Place>, Need> {
        self.saw_capture |= order.capture.is_some();
        let budget = residency.budget();
        let (plane, most) =
            if size <= LARGEST_SMALL_BLOCK { (SMALL, budget.min(MOST_SMALL_BYTES)) } else { (LARGE, budget) };
        self.planes[plane].reserve(residency, most)?;
        self.planes[plane].settle(&mut residency.timeline, order);
        let units = size.div_ceil(self.planes[plane].unit());
        if plane == SMALL {
            self.place_small(residency, units, order, claim)
        } else {
            self.place_large(residency, units, order, claim)
        }
    }

    fn contiguous(&self, layout: Layout, first: usize, units: usize) -> Place {
        let spot = Spot { layout, start: Index::new(first), units: Index::new(units) };
        Place { address: self.planes[layout as usize].address_of(first), spot }
    }

    fn place_small(
        &mut self,
        residency: &mut Residency,
        units: usize,
        order: Order,
        claim: Claim,
    ) -> Result<Option<Place>, Need> {
        let plane = &mut self.planes[SMALL];
        let ([freed, rover], extent) = (self.small_hints, plane.extent());
        let newest_page = rover..extent.min((rover + 1).next_multiple_of(plane.units_per_page()));
        let fitting = |within| plane.free_runs(within, units, order).find(|run| run.len() == units);
        let mut found = fitting(freed..extent.min(freed + units)).or_else(|| fitting(newest_page));
        // A large plane is not searched again until enough has changed to pay for it.
        let has_changed = self.small_freed_since_search >= extent / 64 || extent <= ALWAYS_SEARCHED_UNITS;
        if found.is_none() && (units < self.small_not_found || has_changed) {
            found = fitting(rover..extent).or_else(|| fitting(0..extent.min(rover + units)));
            (self.small_not_found, self.small_freed_since_search) = (found.as_ref().map_or(units, |_| usize::MAX), 0);
        }
        let first = match found {
            Some(run) => run.start,
            None => {
                let Some(position) = plane.vacancies().next() else { return Ok(None) };
                plane.back(residency, &[position], order, claim)?;
                position * plane.units_per_page()
            }
        };
        if first != freed || first == rover {
            self.small_hints[1] = first + units;
        }
        Ok(Some(self.contiguous(Layout::Small, first, units)))
    }

    fn place_large(
        &mut self,
        residency: &mut Residency,
        pages: usize,
        order: Order,
        claim: Claim,
    ) -> Result<Option<Place>, Need> {
        let plane = &mut self.planes[LARGE];
        let mut runs: SmallVec<[_; 16]> = plane.free_runs(0..plane.extent(), usize::MAX, order).collect();
        if let Some(run) = runs.iter().filter(|run| run.len() >= pages).min_by_key(|run| run.len()) {
            return Ok(Some(self.contiguous(Layout::Large, run.start, pages)));
        }
        let usable = |view: &View| {
            view.runs.iter().all(|run| runs.iter().any(|free| free.start <= run.start && run.end <= free.end))
        };
        if let Some(id) = self.views.find(pages, usable) {
            return Ok(self.on_view(id, pages));
        }

        let lacking = pages.saturating_sub(runs.iter().map(ExactSizeIterator::len).sum());
        let peak = self.peak_pages.max(self.live_pages + pages) * plane.unit();
        let allowed = if residency.is_short() { 0 } else { peak + peak / SLACK_DIVISOR + SLACK };
        let affordable = lacking.max(allowed.saturating_sub(plane.backed_bytes()) / plane.unit());
        let open = plane.open_runs(0..plane.capacity().min(plane.extent() + pages), order);
        let windows = open.filter(|run| run.len() >= pages).map(|run| run.start..run.start + pages);
        let cheapest = windows.min_by_key(|window| plane.count_absent(window));
        if let Some(window) = cheapest.filter(|window| plane.count_absent(window) <= affordable || !residency.can_alias)
        {
            let vacant: Vec<_> = window.clone().filter(|&position| plane.page(position).is_none()).collect();
            plane.back(residency, &vacant, order, claim)?;
            return Ok(Some(self.contiguous(Layout::Large, window.start, pages)));
        }

        let vacant: Vec<_> = plane.vacancies().take(lacking).collect();
        if vacant.len() < lacking || !residency.can_alias {
            return Ok(None);
        }
        plane.back(residency, &vacant, order, claim)?;
        runs = plane.free_runs(0..plane.extent(), usize::MAX, order).collect();
        runs.sort_unstable_by_key(|run| Reverse(run.len()));
        let mut wanted = pages;
        let chosen = runs.into_iter().map_while(|run| {
            let length = run.len().min(wanted);
            wanted -= length;
            (length > 0).then_some(run.start..run.start + length)
        });
        let id = self.views.map(residency, plane, chosen.collect())?;
        Ok(self.on_view(id, pages))
    }

    fn on_view(&self, slot: usize, pages: usize) -> Option<Place> {
        let spot = Spot { layout: Layout::View, start: Index::new(slot), units: Index::new(pages) };
        Some(Place { address: self.views.get(slot)?.addresses.start, spot })
    }

    pub fn view_count(&self) -> usize {
        self.views.count()
    }

    pub fn drop_unused_views(&mut self, residency: &mut Residency, used: &FxHashSet<usize>) {
        self.views.drop_unused(residency, &self.planes[LARGE], used);
    }

    pub fn held_bytes(&self) -> usize {
        self.planes.iter().map(Plane::backed_bytes).sum()
    }

    pub fn address_bytes(&self) -> usize {
        self.held_bytes() + self.views.bytes
    }

    pub fn idle_bytes(&self) -> usize {
        self.planes.iter().map(Plane::idle_bytes).sum()
    }

    pub fn is_in_use(&self) -> bool {
        self.live_blocks > 0
    }

    /// Moves at least `bytes` of idle pages to the pool if it can, and says how many it moved.
    pub fn shed(&mut self, residency: &mut Residency, bytes: usize) -> usize {
        let large = self.planes[LARGE].shed(residency, bytes);
        if large > 0 {
            self.views.drop_broken(residency, &self.planes[LARGE]);
        }
        large + self.planes[SMALL].shed(residency, bytes.saturating_sub(large))
    }

    /// Lets go of what captures have seen. The program has dropped its CUDA graphs, but launches may still be queued.
    pub fn thaw(&mut self, residency: &mut Residency) {
        if std::mem::take(&mut self.saw_capture) {
            let launches = residency.timeline.mark_device();
            self.planes.iter_mut().for_each(|plane| plane.thaw(&launches));
            self.loans.thaw(launches.iter().next());
        }
    }

    /// Shrinking looks at every page, so among many rogues it waits until an eighth of them have gone.
    pub fn is_worth_shrinking(&self) -> bool {
        self.live_blocks <= self.live_at_last_shrink - self.live_at_last_shrink / 8
    }

    /// Gives back all that is not under a live block, once the graph is gone and nothing is frozen.
    pub fn shrink(&mut self, residency: &mut Residency, give_back: GiveBack<Lent>) {
        self.live_at_last_shrink = self.live_blocks;
        self.loans.return_idle(give_back);
        self.shed(residency, usize::MAX);
        self.planes.iter_mut().for_each(|plane| plane.release_spare_addresses(residency));
    }
}
