//! Takes extents off the device for good.
//!
//! Callbacks run with the lock let go. Meanwhile the extents are marked, so that nobody else moves them.

use std::cell::Cell;
use std::time::Duration;

use super::clients::{Cause, Clients, Loss};
use super::lock::{Locked, State};
use super::need::Failure;
use super::owners::Home;
use super::table::Residency;
use super::victims::Victim;
use super::waiting::Patience;
use crate::sync;

sync::per_thread!(static IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is running a page-out callback.
pub fn in_callback() -> bool {
    IN_CALLBACK.with(Cell::get)
}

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
}
