//! Moves a batch of the program's pages while it runs.
//!
//! Twins are made, and the program's work is waited for, with the lock let go. The swap itself keeps it. It waits only
//! for its own copies, and meanwhile the gate holds up every thread anyway.

use std::sync::Arc;
use std::time::Instant;

use serde_json::json;

use super::clients::Clients;
use super::digest::Digester;
use super::extents::Mobility;
use super::hold::FIRST_PATIENCE;
use super::lock::Locked;
use super::movable::{Movable, Tools};
use super::table::Residency;
use crate::driver::{DriverResult, Grant, twice};
use crate::forecast::{self, Batch, Candidate};

impl Residency {
    /// An extent's mappings would have to move together, so one that has several stays.
    fn can_move(&self, start: usize, page: &Movable) -> bool {
        let extent = &self.extents[page.extent];
        let is_allowed = match extent.mobility {
            Some(Mobility::Free) => self.mappings.is_writable(start),
            Some(Mobility::Arriving) => self.is_on_host(page),
            _ => false,
        };
        is_allowed && extent.mappings == 1 && !extent.is_shared
    }

    fn movables(&self) -> impl Iterator<Item = (usize, &Movable)> {
        self.paging.pages.iter().map(|(start, page)| (*start, page)).filter(|(start, page)| self.can_move(*start, page))
    }

    pub fn candidates(&self) -> Vec<Candidate<'_>> {
        let mut all = Vec::new();
        for (address, page @ Movable { end, twin, habits, .. }) in self.movables() {
            all.push(Candidate {
                address,
                size: end - address,
                is_on_host: self.is_on_host(page),
                has_twin: twin.is_some(),
                habits,
            });
        }
        all
    }

    pub(super) fn can_come(&self, start: usize) -> bool {
        self.paging.pages.get(&start).is_some_and(|page| self.is_on_host(page) && self.can_move(start, page))
    }

    pub(super) fn can_leave(&self, start: usize) -> bool {
        self.paging.pages.get(&start).is_some_and(|page| !self.is_on_host(page) && self.can_move(start, page))
    }

    /// The bytes on the host that could come to the device.
    pub(super) fn returnable(&self) -> usize {
        self.movables().filter(|(_, page)| self.is_on_host(page)).map(|(start, page)| page.end - start).sum()
    }

    /// The bytes that could go to the host.
    pub(super) fn spillable(&self) -> usize {
        if !self.paging.is_on || !self.is_free_to_move() || self.is_pausing() {
            return 0;
        }
        let on_device = self.movables().filter(|(_, page)| !self.is_on_host(page));
        let (all, twinned) = on_device.fold((0, 0), |(all, twinned), (start, page)| {
            (all + page.end - start, twinned + page.twin.map_or(0, |_| page.end - start))
        });
        let pooled: usize = self.pooled(true).map(|extent| extent.kind.size).sum();
        all.min(twinned + pooled + self.host.budget.room())
    }

    /// A copy needs write access, which the program may not have granted on a page that must come.
    fn swap_with_access(&mut self, tools: Tools, mut batch: Batch) -> DriverResult {
        let (open, mut closed) = (Grant::read_write(self.arena.device), Vec::new());
        batch.incoming.retain(|&start| {
            let (page, own) = (start..self.paging.pages[&start].end, self.mappings.own_grant(start));
            self.mappings.is_writable(start)
                || self.grant(page.clone(), open).then(|| closed.push((page, own))).is_some()
        });
        let swapped = self.arena.driver.within(tools.context, || self.swap(tools, batch));
        closed.into_iter().for_each(|(page, own)| _ = self.grant(page, own));
        swapped
    }

    fn note_batch(&mut self, start: Instant, [bytes_in, bytes_out]: [usize; 2]) {
        let (paging, taken) = (&mut self.paging, start.elapsed());
        tracing::debug!(bytes_in, bytes_out, ?taken, "moved pages");
        paging.counts.batches += 1;
        paging.counts.stalled += taken;
        paging.pace.note_batch(taken, bytes_in, bytes_out);
        self.trace
            .inspect(|trace| trace.span("paging", "move pages", start, json!({"in": bytes_in, "out": bytes_out})));
    }
}

impl<C: Clients> Locked<'_, C> {
    /// Moves as much of a batch as can still be moved once the device is at rest.
    pub fn move_pages(&mut self, batch: Batch) {
        self.move_pages_if(batch, Residency::may_move);
    }

    /// `is_worth_a_wait` is asked once the gate is closed, since another thread may have waited in vain meanwhile.
    pub(super) fn move_pages_if(&mut self, mut batch: Batch, is_worth_a_wait: fn(&mut Residency) -> bool) {
        let start = Instant::now();
        self.give_twins(&batch.outgoing);
        self.compile_digest();
        self.residency.paging.counts.stalled += start.elapsed();
        let has_twin =
            |table: &Residency, start: usize| table.can_leave(start) && table.paging.pages[&start].twin.is_some();
        let needs_room = !batch.outgoing.is_empty();
        batch.outgoing.retain(|start| has_twin(&self.residency, *start));
        if batch.outgoing.is_empty() && (needs_room || batch.incoming.is_empty()) {
            return;
        }

        let gate = self.residency.paging.gate.clone();
        let closure = self.unlocked(|| gate.close());
        let is_at_rest = is_worth_a_wait(&mut self.residency) && self.come_to_rest(&closure, FIRST_PATIENCE);
        let Some(tools) = is_at_rest.then(|| self.tools()).flatten().filter(|_| self.residency.is_free_to_move())
        else {
            return;
        };
        let table = &mut self.residency;
        batch.incoming.retain(|start| table.can_come(*start));
        batch.outgoing.retain(|start| has_twin(table, *start));
        table.release_pool_if_any();
        let (before, start) = (table.paging.counts, Instant::now());
        if let Err(error) = table.swap_with_access(tools, batch) {
            tracing::warn!(%error, "some pages could not be moved");
        }
        let after = table.paging.counts;
        table.note_batch(start, [after.bytes_in - before.bytes_in, after.bytes_out - before.bytes_out]);
        self.note_change();
    }

    /// The gate must be open. The driver loads its compiler, and a thread that holds the loader's lock may be at the gate.
    fn compile_digest(&mut self) {
        let Residency { paging, timeline, arena, .. } = &self.residency;
        if let Some(context) =
            timeline.lasting_context().filter(|_| paging.tools.is_none() && paging.digest_code.is_none())
        {
            let driver = arena.driver;
            let compiled = self.unlocked(|| twice(|| driver.within(context, || Digester::compile(driver))));
            let compiled =
                compiled.inspect_err(|error| tracing::warn!(%error, "every page that leaves will be written back"));
            self.residency.paging.digest_code = compiled.ok().map(Arc::from);
        }
    }

    /// The gate must be closed and the device at rest, since loading a module may wait for all its work.
    fn tools(&mut self) -> Option<Tools> {
        if self.residency.paging.tools.is_none() {
            let (driver, context) = (self.residency.arena.driver, self.residency.timeline.lasting_context()?);
            let code = self.residency.paging.digest_code.clone();
            let make = || {
                let inward = driver.create_stream()?;
                let outward = driver.create_stream().inspect_err(|_| _ = twice(|| driver.destroy_stream(inward)))?;
                Ok(Tools {
                    context,
                    inward,
                    outward,
                    digester: code.and_then(|code| Digester::load(driver, &code, inward)),
                })
            };
            self.residency.paging.tools = self.unlocked(|| driver.within(context, make)).ok();
        }
        self.residency.paging.tools
    }

    /// Fills the device's room with the pages that are needed soonest.
    pub(super) fn fetch_what_fits(&mut self) {
        let table = &mut self.residency;
        if table.paging.spilled() > 0 && table.may_move() {
            let room = table.room().soft;
            let batch = forecast::needed_soonest(&table.candidates(), table.paging.now, room);
            self.move_pages(batch);
        }
    }

    /// Sends the pages that are needed latest to the host, and says how many bytes that has freed.
    pub(super) fn spill_some(&mut self, bytes: usize) -> usize {
        let table = &mut self.residency;
        if !table.may_move() {
            return 0;
        }
        let outgoing = forecast::needed_latest(&table.candidates(), table.paging.now, bytes);
        let sizes: Vec<_> = outgoing.iter().map(|start| (*start, table.paging.pages[start].end - start)).collect();
        self.move_pages(Batch { incoming: Vec::new(), outgoing });
        sizes.into_iter().map(|(start, size)| self.residency.bytes_on_host(start..start + size)).sum()
    }
}
