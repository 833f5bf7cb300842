//! Which page lies under each address, and which other devices may touch it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use smallvec::SmallVec;

use crate::driver::{Code, Driver, DriverError, DriverResult, Grant, MemoryHandle, Ordinal, twice};
use crate::sync;

/// The pauses before each new try at a call that answered "not ready".
const BACK_OFF: [Duration; 3] = [Duration::from_micros(50), Duration::from_micros(400), Duration::from_millis(3)];

/// What a mapping stands in for, which decides who may touch it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// `cuMemAlloc` memory, which other processes and network cards may be given too.
    Plain,
    /// Stream-ordered memory, which follows the default pool's access list.
    Pooled,
    /// Regions and scratch buffers. They follow peer access, as plain memory does.
    Fixed,
    /// The program has mapped it at addresses of its own, and says itself who may touch it.
    Program,
}

impl Usage {
    fn list(self) -> usize {
        match self {
            Self::Plain | Self::Fixed => 0,
            Self::Pooled => 1,
            Self::Program => 2,
        }
    }
}

struct Mapping<Page> {
    end: usize,
    usage: Usage,
    page: Page,
    /// The driver does not have it, since the device is asleep or its neighbours could not be unmapped.
    is_dormant: bool,
    /// What the program has granted, if it is the program's.
    grants: Vec<Grant>,
}

/// Calls that changed the device's memory map.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub maps: u64,
    pub unmaps: u64,
    pub retries: u64,
    pub failed_releases: u64,
}

/// `Page` is the caller's name for a page.
pub struct Mappings<Page> {
    driver: &'static Driver,
    device: Ordinal,
    peers: [Vec<Grant>; 2],
    /// Grants that some mappings may lack, or still have, because a change failed.
    in_doubt: [Vec<Grant>; 2],
    by_start: BTreeMap<usize, Mapping<Page>>,
    pub counts: Counts,
}

impl<Page: Copy> Mappings<Page> {
    pub fn new(driver: &'static Driver, device: Ordinal) -> Self {
        let (peers, in_doubt, by_start, counts) = Default::default();
        Self { driver, device, peers, in_doubt, by_start, counts }
    }

    /// The pages that vramp has mapped itself, in the order of their addresses.
    pub fn at_own_addresses(&self) -> impl Iterator<Item = Page> {
        self.by_start.values().filter(|mapping| mapping.usage != Usage::Program).map(|mapping| mapping.page)
    }

    /// Those that overlap a range, in order.
    pub fn within(&self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, Page)> {
        let first = self.by_start.range(..=range.start).next_back().filter(|(_, mapping)| range.start < mapping.end);
        let found = self.by_start.range(first.map_or(range.start, |(start, _)| *start)..range.end);
        found.map(|(start, mapping)| (*start..mapping.end, mapping.page))
    }

    /// Records a mapping that the program has made.
    pub fn note(&mut self, Range { start, end }: Range<usize>, page: Page) {
        self.by_start
            .insert(start, Mapping { end, usage: Usage::Program, page, is_dormant: false, grants: Vec::new() });
    }

    /// Records a change that the program has made to the rights of its mappings.
    pub fn note_access(&mut self, range: Range<usize>, changes: &[Grant]) {
        let changed = self.by_start.range_mut(range).filter(|(_, mapping)| mapping.usage == Usage::Program);
        for (_, Mapping { grants, .. }) in changed {
            for change in changes {
                grants.retain(|grant| grant.location != change.location);
                grants.extend(Some(*change).filter(|change| *change != change.revoked()));
            }
        }
    }

    /// Gives the mappings that the program has removed.
    pub fn forget(&mut self, range: Range<usize>) -> Vec<(Range<usize>, Page)> {
        let gone = self.by_start.extract_if(range, |_, mapping| mapping.usage == Usage::Program);
        gone.map(|(start, mapping)| (start..mapping.end, mapping.page)).collect()
    }

    /// Whether the device itself may write there.
    pub fn is_writable(&self, start: usize) -> bool {
        let own = Grant::read_write(self.device);
        self.by_start.get(&start).is_some_and(|it| it.usage != Usage::Program || it.grants.contains(&own))
    }

    /// What the program has granted the device itself there.
    pub fn own_grant(&self, start: usize) -> Grant {
        let (none, grants) = (Grant::none(self.device), self.by_start.get(&start).map(|it| &it.grants));
        grants.into_iter().flatten().copied().find(|grant| grant.location == none.location).unwrap_or(none)
    }

    /// Whether the driver has nothing mapped there.
    pub fn is_vacant(&self, range: Range<usize>) -> bool {
        self.by_start.range(range).all(|(_, mapping)| mapping.is_dormant)
    }

    /// Maps a page under each range. A failure comes with how many were mapped, which the caller must unmap.
    pub fn map(
        &mut self,
        ranges: &[Range<usize>],
        pages: &[Page],
        handle_of: impl Fn(Page) -> MemoryHandle,
        usage: Usage,
    ) -> Result<(), (usize, DriverError)> {
        let (driver, grants) = (self.driver, self.grants(usage));
        for (done, (range, page)) in ranges.iter().zip(pages).enumerate() {
            self.insist(|| driver.map(range.start, range.len(), handle_of(*page))).map_err(|error| (done, error))?;
            self.counts.maps += 1;
        }
        for run in ranges.chunk_by(|left, right| left.end == right.start && !driver.quirks().one_mapping_per_call) {
            let (start, end) = (run[0].start, run[run.len() - 1].end);
            self.insist(|| driver.set_access(start, end - start, &grants)).map_err(|error| (ranges.len(), error))?;
        }
        for (range, &page) in ranges.iter().zip(pages) {
            self.by_start
                .insert(range.start, Mapping { end: range.end, usage, page, is_dormant: false, grants: Vec::new() });
        }
        Ok(())
    }

    fn insist(&mut self, call: impl Fn() -> DriverResult) -> DriverResult {
        for pause in BACK_OFF {
            match call() {
                Err(DriverError { code: Code::NOT_READY, .. }) => self.counts.retries += 1,
                result => return result,
            }
            sync::sleep(pause);
        }
        call()
    }

    /// Removes the `count` mappings that fill a range, and says whether the driver agreed.
    pub fn unmap(&mut self, range: Range<usize>, count: usize) -> bool {
        let are_all_there = self.by_start.range(range.clone()).all(|(_, mapping)| !mapping.is_dormant);
        let unmapped = if are_all_there && (count == 1 || !self.driver.quirks().one_mapping_per_call) {
            self.driver.unmap(range.start, range.len())
        } else {
            let starts: Vec<_> = self.by_start.range(range.clone()).map(|(start, _)| *start).collect();
            starts.into_iter().try_for_each(|start| self.suspend(start))
        };
        match unmapped {
            Ok(()) => {
                self.by_start.extract_if(range, |_, _| true).for_each(drop);
                self.counts.unmaps += count as u64;
            }
            Err(_) => self.counts.failed_releases += 1,
        }
        unmapped.is_ok()
    }

    /// Takes a mapping from the driver, and keeps its record.
    pub fn suspend(&mut self, start: usize) -> DriverResult {
        let Some(mapping) = self.by_start.get_mut(&start).filter(|mapping| !mapping.is_dormant) else { return Ok(()) };
        self.driver.unmap(start, mapping.end - start).map(|()| mapping.is_dormant = true)
    }

    /// Gives a suspended mapping back to the driver, with the page's new handle.
    pub fn revive(&mut self, start: usize, handle: MemoryHandle) -> DriverResult {
        let Some(mapping) = self.by_start.get(&start).filter(|mapping| mapping.is_dormant) else { return Ok(()) };
        let grants =
            if mapping.usage == Usage::Program { mapping.grants[..].into() } else { self.grants(mapping.usage) };
        let (driver, size) = (self.driver, mapping.end - start);
        self.insist(|| driver.map(start, size, handle))?;
        self.by_start.entry(start).and_modify(|mapping| mapping.is_dormant = false);
        self.insist(|| driver.set_access(start, size, &grants))
    }

    fn grants(&self, usage: Usage) -> SmallVec<[Grant; 1]> {
        self.peers[usage.list()].iter().copied().chain([Grant::read_write(self.device)]).collect()
    }

    /// Replaces the other devices' rights, for present and future mappings.
    pub fn set_peers(&mut self, usage: Usage, peers: Vec<Grant>) -> DriverResult {
        let mut old = std::mem::replace(&mut self.peers[usage.list()], peers.clone());
        let in_doubt = std::mem::take(&mut self.in_doubt[usage.list()]);
        old.retain(|old| in_doubt.iter().all(|doubted| doubted.location != old.location));
        let gone = old.iter().chain(&in_doubt).filter(|old| peers.iter().all(|new| new.location != old.location));
        let added = peers.iter().filter(|new| !old.contains(new)).copied();
        let changes: Vec<_> = gone.map(|grant| grant.revoked()).chain(added).collect();
        let affected = self.by_start.iter().filter(|(_, held)| held.usage.list() == usage.list() && !held.is_dormant);
        let apply = |(start, held): (&usize, &Mapping<Page>)| {
            twice(|| self.driver.set_access(*start, held.end - start, &changes))
        };
        let applied = if changes.is_empty() { Ok(()) } else { affected.map(apply).fold(Ok(()), Result::and) };
        applied.inspect_err(|_| self.in_doubt[usage.list()] = changes)
    }
}
