//! A device's lock. It guards tables only: whatever takes time runs in `unlocked`.

use std::ops::{Deref, DerefMut};

use super::clients::Clients;
use super::table::Residency;
use crate::poison;
use crate::sync::{BriefGuard, BriefMutex};
use crate::timeline::QueueId;

pub struct State<C> {
    pub residency: Residency,
    pub clients: C,
}

pub struct Lock<C>(BriefMutex<State<C>>);

/// A device with its lock held.
pub struct Locked<'a, C>(BriefGuard<'a, State<C>>);

impl<C: Clients> Lock<C> {
    pub fn new(residency: Residency, clients: C) -> Self {
        Self(BriefMutex::new(State { residency, clients }))
    }

    pub fn lock(&self) -> Locked<'_, C> {
        let mut locked = self.lock_without_gathering();
        locked.gather();
        locked
    }

    /// For the warm paths. The tables lack what threads have kept to themselves, until `gather` is called.
    #[inline(always)]
    pub fn lock_without_gathering(&self) -> Locked<'_, C> {
        let locked = Locked(self.0.lock());
        poison::check();
        locked
    }
}

impl<C: Clients> Locked<'_, C> {
    pub fn gather(&mut self) {
        let State { residency, clients } = &mut **self;
        clients.gather(residency);
    }

    /// Runs `work` with the lock let go. Anything may have changed afterwards.
    pub fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let result = BriefGuard::unlocked(&mut self.0, work);
        poison::check();
        self.gather();
        result
    }

    /// Runs `work`, which may let the lock go, with the queue kept for its stream.
    pub fn keeping_queue<T>(&mut self, queue: Option<QueueId>, work: impl FnOnce(&mut Self) -> T) -> T {
        queue.into_iter().for_each(|queue| self.residency.timeline.begin_waiting(queue));
        let result = work(self);
        queue.into_iter().for_each(|queue| self.residency.timeline.end_waiting(queue));
        result
    }

    pub fn note_change(&mut self) {
        let State { residency, clients } = &mut **self;
        clients.note_change(residency);
    }
}

impl<C> Deref for Locked<'_, C> {
    type Target = State<C>;

    #[inline(always)]
    fn deref(&self) -> &State<C> {
        &self.0
    }
}

impl<C> DerefMut for Locked<'_, C> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State<C> {
        &mut self.0
    }
}
