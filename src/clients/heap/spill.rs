//! Blocks that the device has no room for. Their addresses are ordinary, and some or all of their pages are the host's.

use std::ops::Range;

use slab::Slab;

use super::segments::SegmentId;
use super::zone::Zone;
use crate::arena::{ALIGNMENT, Usage};
use crate::residency::{Claim, ExtentId, Need, Residency};
use crate::size::MIB;
use crate::timeline::{Mark, Marks};

const MOST_IDLE_FOR_SMALL_BLOCKS: usize = 256 * MIB;

#[derive(Clone, Copy, Debug)]
pub enum SpillBlock {
    Shared(SegmentId),
    Alone(usize),
}

/// A large block. It begins with as many of the device's pages as there was room for.
struct Run {
    addresses: Range<usize>,
    pages: Vec<ExtentId>,
    on_device: usize,
}

pub struct SpillHeap {
    usage: Usage,
    small: Zone,
    runs: Slab<Run>,
    /// A free has no arena to hand, so these wait for the next call that has.
    freed: Vec<(Run, Option<Mark>)>,
}

impl SpillHeap {
    pub fn new(residency: &Residency, usage: Usage) -> Self {
        Self { usage, small: Zone::new(residency.arena.small_page(), usage), runs: Slab::new(), freed: Vec::new() }
    }

    pub fn provide(
        &mut self,
        residency: &mut Residency,
        size: usize,
        claim: Claim,
    ) -> Result<(SpillBlock, usize), Need> {
        self.shed(residency);
        let on_host = Claim { on_host: true, ..claim };
        if size < residency.arena.large_page() {
            let size = size.next_multiple_of(ALIGNMENT);
            self.small.collect(residency, claim.queue);
            let found =
                self.small.take(size, claim.queue).map_or_else(|| self.small.grow(residency, size, on_host), Ok);
            return found.map(|(segment, address)| (SpillBlock::Shared(segment), address));
        }
        let (size, page) = (size.next_multiple_of(residency.arena.small_page()), residency.arena.large_page());
        let (soft, pooled) = (residency.room().soft, residency.pooled_bytes());
        let within = |room: isize| usize::try_from(room).unwrap_or(0).min(size) / page * page;
        // Otherwise the device's part would be mapped only to be rolled back.
        residency.expect_host_pages(size - within(soft.saturating_add_unsigned(pooled)), page, claim)?;
        let addresses = residency.reserve(size)?;
        let mut back_within =
            |room| residency.back_evenly(addresses.start..addresses.start + within(room), page, self.usage, claim);
        let mut pages = match back_within(soft.saturating_add_unsigned(pooled)) {
            Ok(pages) => pages,
            Err(need @ Need::Completion(_)) if claim.can_wait => {
                residency.put_addresses(addresses);
                return Err(need);
            }
            Err(_) => back_within(soft).unwrap_or_default(),
        };
        let on_device = pages.len() * page;
        match residency.back_evenly(addresses.start + on_device..addresses.end, page, self.usage, on_host) {
            Ok(rest) => pages.extend(rest),
            Err(need) => {
                if !pages.is_empty() {
                    let earlier: Marks =
                        claim.queue.map(|queue| residency.timeline.mark_unsealed(queue)).into_iter().collect();
                    residency.unback(addresses.start, pages, &earlier);
                }
                residency.put_addresses(addresses);
                return Err(need);
            }
        }
        let address = addresses.start;
        Ok((SpillBlock::Alone(self.runs.insert(Run { addresses, pages, on_device })), address))
    }

    #[cold]
    pub fn put(&mut self, block: SpillBlock, freed: Option<Mark>) {
        match block {
            SpillBlock::Shared(segment) => self.small.put(segment, freed),
            SpillBlock::Alone(run) => self.freed.push((self.runs.remove(run), freed)),
        }
    }

    /// Moves the pages of the large blocks that were freed to the pool, and says how many bytes are the device's.
    pub fn shed(&mut self, residency: &mut Residency) -> usize {
        let on_device = self.idle();
        for (Run { addresses, pages, .. }, freed) in self.freed.drain(..) {
            residency.unback(addresses.start, pages, &freed.into_iter().collect());
            residency.put_addresses(addresses);
        }
        on_device
    }

    /// Like `shed`, for every free page.
    pub fn trim(&mut self, residency: &mut Residency) {
        self.trim_to(residency, 0);
    }

    /// Like `trim`, but it keeps enough for the small blocks that come and go in each step.
    pub fn tidy(&mut self, residency: &mut Residency) {
        self.trim_to(residency, MOST_IDLE_FOR_SMALL_BLOCKS);
    }

    fn trim_to(&mut self, residency: &mut Residency, kept: usize) {
        self.shed(residency);
        if self.small.reserved() > kept {
            self.small.collect(residency, None);
            self.small.shed(residency, self.small.idle().saturating_sub(kept), None);
        }
    }

    /// Call after pages have moved to the device.
    pub fn recount(&mut self, residency: &Residency) {
        let runs = self.runs.iter_mut().map(|(_, run)| run).chain(self.freed.iter_mut().map(|(run, _)| run));
        runs.for_each(|run| run.on_device = residency.device_bytes_of(&run.pages));
    }

    /// On the device, like `reserved`.
    pub fn idle(&self) -> usize {
        self.freed.iter().map(|(run, _)| run.on_device).sum()
    }

    pub fn reserved(&self) -> usize {
        self.runs.iter().map(|(_, run)| run.on_device).sum::<usize>() + self.idle()
    }

    /// The host's pages under live blocks.
    pub fn spilled(&self) -> usize {
        let large: usize = self.runs.iter().map(|(_, run)| run.addresses.len() - run.on_device).sum();
        large + self.small.reserved() - self.small.idle()
    }
}
