//! Moves extents to the host store for a sleep or a nap, and back.
//!
//! The copies run with the lock let go. Meanwhile nothing is unmapped.

use std::time::Duration;

use rustc_hash::FxHashSet;

use super::clients::Clients;
use super::extents::{ExtentId, Place};
use super::lock::Locked;
use super::need::Failure;
use super::table::{Depth, Residency};
use super::waiting::Patience;
use crate::driver::{Code, Context, DriverError, DriverResult, twice};
use crate::error::Result;
use crate::transfer::{Saved, SavedPages, Transfers};

const NO_CONTEXT: DriverError = DriverError { call: "cuCtxPushCurrent", code: Code::INVALID_CONTEXT };

impl<C: Clients> Locked<'_, C> {
    pub fn await_copies(&mut self) {
        self.wait_until(Duration::MAX, |state| !state.residency.sleep.is_copying);
    }

    fn with_store<T>(&mut self, work: impl FnOnce(&mut Self, &Transfers, &mut SavedPages) -> T) -> T {
        let (host, sleep) = (self.residency.host.clone(), &mut self.residency.sleep);
        let mut store = sleep.store.take().unwrap_or_default();
        sleep.is_copying = true;
        let outcome = work(self, &host.transfers, &mut store);
        (self.residency.sleep.is_copying, self.residency.sleep.store) = (false, Some(store));
        outcome
    }

    pub(super) fn save(&mut self) -> Result<()> {
        let pages: Vec<_> = self.residency.saved().into_iter().map(|(page, _)| page).collect();
        if pages.is_empty() {
            return Ok(());
        }
        let context = self.residency.context_for_copies()?;
        self.with_store(|state, transfers, store| state.unlocked(|| transfers.save(store, context, &pages)))
    }

    /// Maps and fills the pages in order, each while those before it are being copied. `find` gives an extent that has
    /// no page one, or says that it cannot. This stops there, and says how many are done.
    pub(super) fn restore(
        &mut self,
        pages: &[(Saved, ExtentId)],
        find: impl Fn(&mut Self, &Saved, ExtentId) -> Result<bool, Failure>,
    ) -> Result<usize, Failure> {
        if pages.is_empty() {
            return Ok(0);
        }
        let context = self.residency.context_for_copies().map_err(Failure::Driver)?;
        let restore = |state: &mut Self, transfers: &Transfers, store: &SavedPages, stream| {
            for (done, (page, id)) in pages.iter().enumerate() {
                if state.residency.extents[*id].handle().is_none() && !find(state, page, *id)? {
                    return Ok(done);
                }
                if state.residency.map_again(page.addresses.start, *id).map_err(Failure::Driver)? {
                    state.unlocked(|| transfers.restore(store, page, stream)).map_err(Failure::Driver)?;
                }
            }
            Ok(pages.len())
        };
        let outcome = self.with_store(|state, transfers, store| {
            transfers.on_own_stream(context, |stream| {
                let queued = restore(state, transfers, store, stream);
                let driver = state.residency.arena.driver;
                let _repeated_by_the_caller = state.unlocked(|| driver.finish(stream));
                queued
            })
        });
        if outcome.is_err() {
            // Copies that could not be waited for must not run on into what happens next.
            let work = self.residency.timeline.mark_device();
            self.wait(&work, Patience::Endless);
        }
        self.residency.room();
        outcome.map_err(Failure::Driver)?
    }

    /// Gives back the part of the store that lies past `end`.
    pub(super) fn shrink_store(&mut self, end: usize) {
        self.with_store(|state, _, store| state.unlocked(|| store.truncate(end)));
    }

    /// Gives back what is kept on the host only to make the next sleep faster.
    pub(super) fn drop_unused_store(&mut self) {
        let is_awake = self.residency.is_awake();
        if let Some(unused) = self.residency.sleep.store.take_if(|_| is_awake) {
            self.unlocked(|| drop(unused));
        }
    }
}

impl Residency {
    /// A library may be making a call from inside the end of the last one.
    fn context_for_copies(&self) -> DriverResult<Context> {
        self.timeline.lasting_context().or(self.timeline.any_context()).ok_or(NO_CONTEXT)
    }

    /// Gives each of the extents that is on the device a place in the store, in this order.
    pub(super) fn plan_sleep(&mut self, extents: Vec<ExtentId>) {
        let mut end = 0;
        for id in extents {
            let extent = &mut self.extents[id];
            if extent.charge() > 0 && extent.saved_at.is_none() {
                (extent.saved_at, end) = (Some(end), end + extent.kind.size);
            }
        }
    }

    /// An extent may have several.
    pub(super) fn mappings_of_saved(&self) -> Vec<(Saved, ExtentId)> {
        let place = |(addresses, id)| Some((Saved { addresses, offset: self.extents[id].saved_at? }, id));
        self.mappings.within(0..usize::MAX).filter_map(place).collect()
    }

    /// One mapping of each, in the order of the store. It leaves out the extents that have been given up since.
    pub(super) fn saved(&self) -> Vec<(Saved, ExtentId)> {
        let (mut seen, mut all) = (FxHashSet::default(), self.mappings_of_saved());
        all.retain(|(_, id)| seen.insert(*id));
        all.sort_by_key(|(page, _)| page.offset);
        all
    }

    pub(super) fn release_saved(&mut self) -> DriverResult {
        self.release_pool();
        for (Saved { addresses, .. }, _) in self.mappings_of_saved() {
            twice(|| self.mappings.suspend(addresses.start))?;
            self.arena.addresses.note_unmapped(addresses.start);
        }
        for extent in self.extents.iter_mut().filter(|extent| extent.saved_at.is_some()) {
            if let Some(handle) = extent.handle() {
                twice(|| self.arena.release_page(handle, extent.charge()))?;
                extent.place = Place::Nowhere;
            }
        }
        self.renew_addresses();
        self.room();
        Ok(())
    }

    /// Says whether the extent has a page to map. An earlier try may have left it mapped with no access.
    fn map_again(&mut self, start: usize, id: ExtentId) -> DriverResult<bool> {
        let Some(handle) = self.extents[id].handle() else { return Ok(false) };
        self.mappings.suspend(start).and_then(|()| self.mappings.revive(start, handle)).map(|()| true)
    }

    pub(super) fn wake_up(&mut self) {
        self.extents.iter_mut().for_each(|extent| extent.saved_at = None);
        if std::mem::take(&mut self.sleep.depth) == Depth::Napping {
            self.paging.gate.note_nap(false);
        }
        self.release_pool();
    }
}
