//! Moves one batch of pages, on a device that is at rest. Whatever fails, each address ends up with its right bytes.
//!
//! A host page is slow to map, so it keeps a second address, its *window*, through which it is copied. Remapping takes
//! nearly as long as copying, so the copies are queued first, and the pages that have left get their twins meanwhile.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::extents::{ExtentId, Place};
use super::movable::Tools;
use super::table::Residency;
use crate::arena::PageKind;
use crate::driver::{Code, DriverError, DriverResult, Event, Grant, Stream, twice};
use crate::forecast::Batch;
use crate::size::MIB;

/// A remapping waits for the copy that is under way, so copies are short.
const LONGEST_COPY: usize = 4 * MIB;
/// Unmapping this many host pages takes about as long as the digests of a batch.
const UNMAPPED_DURING_DIGESTS: usize = 2;
/// How often a call is tried if the program's memory cannot be used until it works.
const TRIES: usize = 16;
const NO_ADDRESSES: DriverError = DriverError { call: "cuMemAddressReserve", code: Code::OUT_OF_MEMORY };

fn surely<T>(mut call: impl FnMut() -> DriverResult<T>) -> DriverResult<T> {
    (1..TRIES).fold(call(), |result, _| result.or_else(|_| call()))
}

#[derive(Default)]
struct Swap {
    /// Each page's address, and the end of its copy to its twin if it has changed.
    leaving: VecDeque<(usize, Option<Event>)>,
    events: Vec<Event>,
    /// Device pages that have been vacated.
    vacant: Vec<ExtentId>,
    /// Incoming pages that were unmapped ahead of their turn.
    unmapped: Vec<usize>,
    arrived: Vec<Range<usize>>,
}

impl Residency {
    /// Each outgoing page must have a twin. The tools' context must be current.
    pub(super) fn swap(&mut self, tools: Tools, batch: Batch) -> DriverResult {
        let (driver, mut swap) = (self.arena.driver, Swap::default());
        let queued = self.queue_swap(tools, batch, &mut swap);
        let digester = tools.digester.filter(|digester| digester.queue(driver, &swap.arrived, tools.inward).is_ok());
        let has_arrived = |start: &usize| swap.arrived.iter().any(|range| range.start == *start);
        self.paging.torn.extend(swap.unmapped.iter().filter(|start| !has_arrived(start)));
        let _tried_again_below = self.mend();
        let digests =
            digester.and_then(|digester| digester.read(driver, &swap.arrived, tools.inward).ok()).unwrap_or_default();
        self.paging.is_unfinished = true;
        let outcome = queued.and(self.finish_copies());
        for range in &swap.arrived {
            // The twin still has the bytes, so a page whose copy is in doubt goes back to it.
            if outcome.is_err() {
                swap.vacant.push(self.exchange_with_twin(range.start));
                self.paging.torn.push(range.start);
            } else if let Some(page) = self.paging.pages.get_mut(&range.start) {
                page.digest = digests.get(&range.start).copied();
                self.paging.counts.bytes_in += range.len();
            }
        }
        if self.mend().is_err() {
            self.paging.gate.set_torn(true);
        }
        swap.events.into_iter().for_each(|event| _ = twice(|| driver.destroy_event(event)));
        swap.vacant.into_iter().for_each(|id| self.pool_extent(id));
        self.release_pool_if_any();
        outcome
    }

    fn queue_swap(&mut self, tools: Tools, Batch { incoming, outgoing }: Batch, swap: &mut Swap) -> DriverResult {
        let driver = self.arena.driver;
        let (changed, unchanged) = self.sort_out(tools, outgoing, &incoming, swap)?;
        let (incoming, outgoing) = self.pair_up(incoming, [unchanged, changed.clone()].concat());
        for start in outgoing {
            let mut written = None;
            if changed.binary_search(&start).is_ok() {
                let Some(page) = self.paging.pages.get_mut(&start) else { continue };
                let (size, twin) = (page.end - start, page.twin.expect("it was given one"));
                page.digest = None;
                self.queue_copy(twin, |window| [window, start], tools.outward)?;
                let event = *written.insert(driver.create_event()?);
                swap.events.push(event);
                driver.record_event(event, tools.outward)?;
                self.paging.counts.bytes_out += size;
            }
            swap.leaving.push_back((start, written));
        }
        for start in incoming {
            let Some(vacant) = self.vacate(self.kind_on_device(start), swap)? else { continue };
            let page = self.paging.pages.get_mut(&start).expect("it is movable");
            let (end, on_host) = (page.end, page.extent);
            if let Err(error) = self.window_of(on_host).and_then(|_| self.remap(start, vacant)) {
                swap.vacant.push(vacant);
                return Err(error);
            }
            self.exchange(start, vacant);
            self.paging.pages.entry(start).and_modify(|page| page.twin = Some(vacant));
            swap.arrived.push(start..end);
            self.queue_copy(vacant, |window| [start, window], tools.inward)?;
        }
        while self.evict_next(swap)? {}
        Ok(())
    }

    /// Gives the outgoing pages that differ from their twins, in order, and those that do not.
    fn sort_out(
        &mut self,
        tools: Tools,
        mut outgoing: Vec<usize>,
        incoming: &[usize],
        swap: &mut Swap,
    ) -> DriverResult<(Vec<usize>, Vec<usize>)> {
        outgoing.sort_unstable();
        let (driver, pages) = (self.arena.driver, &self.paging.pages);
        let known: Vec<_> =
            outgoing.iter().filter(|at| pages[at].digest.is_some()).map(|at| *at..pages[at].end).collect();
        let Some(digester) = tools.digester.filter(|_| !known.is_empty()) else { return Ok((outgoing, Vec::new())) };
        digester.queue(driver, &known, tools.inward)?;
        for start in incoming.iter().take(UNMAPPED_DURING_DIGESTS) {
            self.mappings.suspend(*start)?;
            swap.unmapped.push(*start);
        }
        let digests = digester.read(driver, &known, tools.inward)?;
        let is_unchanged = |start: &usize| digests.get(start).is_some_and(|now| pages[start].digest == Some(*now));
        let (unchanged, changed): (Vec<_>, Vec<_>) = outgoing.into_iter().partition(is_unchanged);
        self.paging.pace.note_changes(known.len() - unchanged.len(), known.len());
        Ok((changed, unchanged))
    }

    /// Orders both lists so that each page that comes takes the place of one of its kind, as far as there are any.
    fn pair_up(&self, incoming: Vec<usize>, outgoing: Vec<usize>) -> (Vec<usize>, Vec<usize>) {
        let (mut by_kind, mut pairs, mut unpaired) = (BTreeMap::<_, VecDeque<_>>::new(), Vec::new(), Vec::new());
        incoming.into_iter().for_each(|start| by_kind.entry(self.kind_on_device(start)).or_default().push_back(start));
        for start in outgoing {
            match by_kind.get_mut(&self.kind_on_device(start)).and_then(VecDeque::pop_front) {
                Some(alike) => pairs.push((alike, start)),
                None => unpaired.push(start),
            }
        }
        let (first_in, first_out): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
        (first_in.into_iter().chain(by_kind.into_values().flatten()).collect(), [first_out, unpaired].concat())
    }

    fn kind_on_device(&self, start: usize) -> PageKind {
        let page = &self.paging.pages[&start];
        PageKind { size: page.end - start, features: page.features }
    }

    /// Finds a device page for one that is coming, if there is room.
    fn vacate(&mut self, kind: PageKind, swap: &mut Swap) -> DriverResult<Option<ExtentId>> {
        loop {
            if let Some(index) = swap.vacant.iter().position(|id| self.extents[*id].kind == kind) {
                return Ok(Some(swap.vacant.swap_remove(index)));
            }
            let is_next_alike = swap.leaving.front().is_some_and(|(next, _)| self.kind_on_device(*next) == kind);
            if !is_next_alike && self.arena.ledger.room().soft >= kind.size.cast_signed() {
                return Ok(self
                    .arena
                    .create_page(kind)
                    .ok()
                    .map(|handle| self.extents.add(kind, Place::Device(handle))));
            }
            if !is_next_alike && let Some(unlike) = swap.vacant.pop() {
                self.pool_extent(unlike);
                self.release_pool();
            } else if !self.evict_next(swap)? {
                return Ok(None);
            }
        }
    }

    /// Says whether any was left.
    fn evict_next(&mut self, swap: &mut Swap) -> DriverResult<bool> {
        let Some((start, written)) = swap.leaving.pop_front() else { return Ok(false) };
        if let Some(event) = written {
            self.mend()?;
            self.arena.driver.wait_for_event(event)?;
        }
        self.mappings.suspend(start)?;
        self.paging.torn.push(start);
        swap.vacant.push(self.exchange_with_twin(start));
        Ok(true)
    }

    /// Puts another extent's page under an address. After a failure the address may be torn.
    fn remap(&mut self, start: usize, other: ExtentId) -> DriverResult {
        self.mappings.suspend(start)?;
        let handle = self.extents[other].handle().unwrap_or_default();
        self.mappings.revive(start, handle).inspect_err(|_| self.paging.torn.push(start))
    }

    /// Gives the extent at an address the other one's page, and the other one its old page.
    pub(super) fn exchange(&mut self, start: usize, other: ExtentId) {
        let id = self.paging.pages[&start].extent;
        self.extents.exchange_pages(id, other);
        self.paging.set_spilled(self.paging.spilled + self.extents[id].host_bytes() - self.extents[other].host_bytes());
    }

    /// Gives the extent that now has the device page.
    fn exchange_with_twin(&mut self, start: usize) -> ExtentId {
        let twin = self.paging.pages.get_mut(&start).and_then(|page| page.take_twin()).expect("it has one");
        self.exchange(start, twin);
        twin
    }

    pub(super) fn finish_copies(&mut self) -> DriverResult {
        if let Some(Tools { inward, outward, .. }) = self.paging.tools.filter(|_| self.paging.is_unfinished) {
            [inward, outward].into_iter().try_for_each(|stream| surely(|| self.arena.driver.finish(stream)))?;
        }
        self.paging.is_unfinished = false;
        Ok(())
    }

    /// Gives each torn address its extent's page again.
    pub fn mend(&mut self) -> DriverResult {
        self.finish_copies()?;
        while let Some(&start) = self.paging.torn.last() {
            if let Some(handle) = self.paging.pages.get(&start).and_then(|page| self.extents[page.extent].handle()) {
                surely(|| self.mappings.suspend(start).and_then(|()| self.mappings.revive(start, handle)))?;
            }
            self.paging.torn.pop();
        }
        Ok(())
    }

    /// `ends` is given the host page's window, and gives the target and the source.
    fn queue_copy(&mut self, on_host: ExtentId, ends: impl Fn(usize) -> [usize; 2], stream: Stream) -> DriverResult {
        let ([to, from], size) = (ends(self.window_of(on_host)?), self.extents[on_host].kind.size);
        let copy = |offset| self.arena.driver.copy(to + offset, from + offset, LONGEST_COPY.min(size - offset), stream);
        (0..size).step_by(LONGEST_COPY).try_for_each(copy)
    }

    pub(super) fn window_of(&mut self, id: ExtentId) -> DriverResult<usize> {
        let (driver, size) = (self.arena.driver, self.extents[id].kind.size);
        let Place::Host { handle, window, .. } = self.extents[id].place else { unreachable!("it is on the host") };
        let start = match window {
            Some((start, true)) => return Ok(start),
            Some((start, false)) => start,
            None => {
                let range = self.reserve(size).or(Err(NO_ADDRESSES))?;
                driver.map(range.start, size, handle).inspect_err(|_| self.put_addresses(range.clone()))?;
                range.start
            }
        };
        let opened = driver.set_access(start, size, &[Grant::read_write(self.arena.device)]);
        if let Place::Host { window, .. } = &mut self.extents[id].place {
            *window = Some((start, opened.is_ok()));
        }
        opened.map(|()| start)
    }
}
