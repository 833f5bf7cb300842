//! Moves extents between places: off the device for good, to the host store for a sleep, and back.
//!
//! Copies and callbacks run with the lock let go. Meanwhile the extents are marked, so that nobody else moves them.

use std::cell::Cell;
use std::time::Duration;

use rustc_hash::FxHashSet;

use super::clients::{Cause, Clients, Loss};
use super::extents::Place;
use super::lock::{Locked, State};
use super::need::{Claim, Failure, Need};
use super::owners::Home;
use super::table::Residency;
use super::victims::Victim;
use super::waiting::Patience;
use crate::driver::{Code, Context, DriverResult, twice};
use crate::error::{ErrorKind, Result};
use crate::sync;
use crate::transfer::{Saved, SavedPages, Transfers};

sync::per_thread!(static IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is running a page-out callback.
pub fn in_callback() -> bool {
    IN_CALLBACK.with(Cell::get)
}

type Copy = fn(&Transfers, &mut SavedPages, Context, &[Saved]) -> Result<()>;

impl<C: Clients> Locked<'_, C> {
    /// Evicts the victims, each after its owner's callback if it has one. Says how many bytes went to the pool.
    pub(super) fn demote(&mut self, victims: Vec<Victim>, cause: Cause, patience: Patience) -> Result<usize, Failure> {
        let has_callback = |victim: &Victim| matches!(self.residency.owners[victim.owner].home, Home::Callback { .. });
        let (to_save, to_drop): (Vec<_>, Vec<_>) = victims.into_iter().partition(has_callback);
        let mut outcome = Ok(to_drop.into_iter().map(|victim| self.drop_extent(victim, cause)).sum::<usize>());
        for victim in &to_save {
            let extent = &mut self.residency.extents[victim.extent];
            (extent.is_leaving, extent.is_touched) = (true, false);
        }
        for victim in to_save {
            outcome = outcome.and_then(|freed| self.page_out(&victim, patience).map(|()| freed));
            let extent = &mut self.residency.extents[victim.extent];
            extent.is_leaving = false;
            // One that was used during its callback may have changed since.
            if let (Ok(freed), false) = (&mut outcome, extent.is_touched) {
                *freed += self.drop_extent(victim, cause);
            }
        }
        outcome
    }

    fn drop_extent(&mut self, Victim { owner, addresses, .. }: Victim, cause: Cause) -> usize {
        let (State { residency, clients }, size) = (&mut **self, addresses.len());
        residency.evict(owner, addresses.clone());
        clients.note_loss(Loss { owner, addresses, cause });
        size
    }

    fn page_out(&mut self, victim: &Victim, patience: Patience) -> Result<(), Failure> {
        if !self.wait(&self.residency.extents[victim.extent].last_use.clone(), patience) {
            return Err(Failure::Busy);
        }
        let owner = &self.residency.owners[victim.owner];
        let Home::Callback { save, .. } = owner.home.clone() else { return Ok(()) };
        let (offset, end) =
            (victim.addresses.start - owner.addresses.start, victim.addresses.end.min(owner.addresses.end));
        let is_saved = self.unlocked(|| {
            IN_CALLBACK.with(|flag| flag.set(true));
            let is_saved = save(offset, end - victim.addresses.start);
            IN_CALLBACK.with(|flag| flag.set(false));
            is_saved
        });
        if is_saved { Ok(()) } else { Err(Failure::Callback { offset }) }
    }

    /// Waits until no other thread is moving anything.
    pub fn await_mover(&mut self) {
        let is_at_rest = |table: &Residency| !table.sleep.is_copying && !table.extents.iter().any(|it| it.is_leaving);
        self.wait_until(Duration::MAX, |state| is_at_rest(&state.residency));
    }

    /// Saves every extent on the device and releases its page. The mover must be at rest, and the device idle.
    /// If a page cannot be released, the device is asleep all the same, and this may be repeated.
    pub fn fall_asleep(&mut self) -> Result<()> {
        if !self.residency.is_asleep() {
            let places = self.residency.plan_sleep();
            self.residency.sleep.is_asleep = true;
            self.copy(Transfers::save, &places).inspect_err(|_| self.residency.wake_up())?;
        }
        Ok(self.residency.release_saved()?)
    }

    /// The mover must be at rest. The inner failure is for want of pages, after which the device is fully asleep.
    pub fn wake(&mut self) -> Result<Result<(), Failure>> {
        let places = self.residency.saved();
        let restored = match self.residency.back_saved() {
            Ok(()) => {
                self.copy(|transfers, store, context, all| transfers.restore(store, context, all), &places).map(Ok)
            }
            Err(Need::Hopeless(failure)) => Ok(Err(failure)),
            Err(_) => Ok(Err(Failure::NoRoom)),
        };
        if matches!(restored, Ok(Ok(()))) {
            self.residency.wake_up();
        } else {
            let _ = self.residency.release_saved();
        }
        restored
    }

    fn copy(&mut self, copy: Copy, places: &[Saved]) -> Result<()> {
        if places.is_empty() {
            return Ok(());
        }
        let table = &mut self.residency;
        let no_context =
            || ErrorKind::NoContext.because(format!("device {} has no CUDA context", table.arena.device.0));
        let context = table.timeline.any_context().ok_or_else(no_context)?;
        let (host, mut store) = (table.host.clone(), table.sleep.store.take().unwrap_or_default());
        table.sleep.is_copying = true;
        let copied = self.unlocked(|| copy(&host.transfers, &mut store, context, places));
        (self.residency.sleep.is_copying, self.residency.sleep.store) = (false, Some(store));
        copied
    }

    /// Gives back what is kept on the host only to make the next sleep faster.
    pub(super) fn drop_unused_store(&mut self) {
        let is_awake = !self.residency.is_asleep();
        if let Some(unused) = self.residency.sleep.store.take_if(|_| is_awake) {
            self.unlocked(|| drop(unused));
        }
    }
}

impl Residency {
    /// Gives each mapped extent on the device a place in the store, in the order of their addresses.
    fn plan_sleep(&mut self) -> Vec<Saved> {
        let mut end = 0;
        for (_, id) in self.mappings.iter() {
            let extent = &mut self.extents[id];
            if extent.charge() > 0 && extent.saved_at.is_none() {
                (extent.saved_at, end) = (Some(end), end + extent.kind.size);
            }
        }
        self.saved()
    }

    /// Leaves out the extents that have been given up since.
    fn saved(&self) -> Vec<Saved> {
        let mut seen = FxHashSet::default();
        let firsts = self.mappings.iter().filter(|(_, id)| seen.insert(*id));
        firsts.filter_map(|(addresses, id)| Some(Saved { addresses, offset: self.extents[id].saved_at? })).collect()
    }

    fn release_saved(&mut self) -> DriverResult {
        self.release_pool();
        for Saved { addresses, .. } in self.mappings_of_saved() {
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

    /// An extent may have several.
    fn mappings_of_saved(&self) -> Vec<Saved> {
        let place = |(addresses, id)| Some(Saved { addresses, offset: self.extents[id].saved_at? });
        self.mappings.iter().filter_map(place).collect()
    }

    /// Puts fresh pages under the sleeping addresses. After a failure, call `release_saved`.
    fn back_saved(&mut self) -> Result<(), Need> {
        self.release_pool();
        self.make_room(self.sleeping_bytes(), Claim::default())?;
        for extent in self.extents.iter_mut().filter(|extent| extent.handle().is_none()) {
            extent.place = Place::Device(self.arena.create_page(extent.kind).map_err(|error| match error.code {
                Code::OUT_OF_MEMORY => Need::Hopeless(Failure::NoRoom),
                _ => error.into(),
            })?);
        }
        for (addresses, id) in self.mappings.iter().collect::<Vec<_>>() {
            self.mappings.revive(addresses.start, self.extents[id].handle().unwrap_or_default())?;
        }
        Ok(())
    }

    fn wake_up(&mut self) {
        self.extents.iter_mut().for_each(|extent| extent.saved_at = None);
        self.sleep.is_asleep = false;
        self.release_pool();
    }
}
