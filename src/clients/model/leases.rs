//! Leases, which let a program use a resident weight with no call at all, until vramp wants the memory.
//!
//! The program counts itself in and then looks whether the lease is granted. vramp withdraws the grant and then looks
//! at the count. A fence on every thread lies between vramp's two steps, so one of the two always sees the other.

use std::sync::atomic::Ordering;

use super::Model;
use super::catalog::Lease;
use crate::os;
use crate::residency::Residency;
use crate::timeline::Progress;

/// A model that has been left alone for this many passes is likely to stay so.
const CALM_PASSES: u64 = 2;

impl Model {
    /// The lease lasts as long as the weight. It is granted only if nothing streams, since streaming needs every step.
    pub fn lease(&mut self, residency: &mut Residency, id: usize, may_grant: bool) -> &Lease {
        let is_calm = self.planning.plan.as_ref().is_some_and(|plan| plan.ring_pages == 0)
            && !self.paging.squeezed
            && self.budget.passes_since_disturbance(self.schedule.order.len()) >= CALM_PASSES;
        let weight = &self.catalog.weights[id];
        if may_grant
            && is_calm
            && !(weight.is_leased || weight.is_unverified || residency.timeline.is_capturing())
            && self.is_loaded(id)
            && self.resident_bytes_of(id) == self.size_of(id)
            && weight.loaded.is_none_or(|copy| residency.timeline.progress_of(copy) == Progress::Done)
        {
            residency.pin(self.id, self.addresses_of(id));
            self.leased.push(id);
            let weight = &mut self.catalog.weights[id];
            weight.is_leased = true;
            weight.lease.is_granted.store(1, Ordering::Release);
        }
        &self.catalog.weights[id].lease
    }

    pub fn has_leases(&self) -> bool {
        !self.leased.is_empty()
    }

    /// A weight that is in use stays pinned until a later call finds it idle.
    pub fn end_leases(&mut self, residency: &mut Residency) {
        if !self.has_leases() {
            return;
        }
        self.budget.note_disturbance();
        self.leased.iter().for_each(|id| self.catalog.weights[*id].lease.is_granted.store(0, Ordering::SeqCst));
        // Marking the device would destroy a capture. Leases end before one begins, so few can be left.
        if !os::memory::fence_every_thread() || residency.timeline.is_capturing() {
            return;
        }
        let is_in_use = |id: &usize| self.catalog.weights[*id].lease.users.load(Ordering::SeqCst) > 0;
        let (in_use, idle) = self.leased.iter().partition::<Vec<_>, _>(|id| is_in_use(id));
        self.leased = in_use;
        // Nobody has said which streams use them.
        let work = residency.timeline.mark_device();
        for id in idle {
            residency.unpin(self.id, self.addresses_of(id), &work, false);
            let weight = &mut self.catalog.weights[id];
            weight.last_use.merge(&work);
            weight.is_leased = false;
        }
    }

    /// Whether some lease has been withdrawn while its weight was in use.
    pub fn has_lingering_leases(&self) -> bool {
        self.leased.first().is_some_and(|id| self.catalog.weights[*id].lease.is_granted.load(Ordering::Relaxed) == 0)
    }
}
