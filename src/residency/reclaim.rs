//! The one order in which memory is taken back. Every shortage, trim, plan and sleep goes through some of its steps.

use super::clients::{Asker, Cause, Clients, Spare};
use super::lock::{Locked, State};
use super::mover::in_callback;
use super::need::Failure;
use super::victims::{Callbacks, Reach, Victims};
use super::waiting::Patience;

/// Cheapest first. The pool, and the caches of the driver's pools, have gone before any of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Heaps,
    GraphsAtRest,
    /// It only unpins extents, for the next step.
    Leases,
    /// Unpinned extents, by rank.
    Weights,
    Rings,
    /// Their passes will want them again at once, so only what is required is taken.
    GraphsInPass,
    /// The extents whose callbacks the asker would rather not run.
    LastResort,
    /// The program's own pages go to the host, from the one that is needed latest.
    Spill,
}

impl Step {
    pub const ALL: &[Self] = &[
        Self::Heaps,
        Self::GraphsAtRest,
        Self::Leases,
        Self::Weights,
        Self::Rings,
        Self::GraphsInPass,
        Self::LastResort,
        Self::Spill,
    ];
    /// What costs nothing but mapping it again.
    pub const IDLE: &[Self] = &[Self::Heaps, Self::GraphsAtRest];
    pub const RELOADABLE: &[Self] = &[Self::Leases, Self::Weights, Self::Rings];
}

/// How far one taking may go.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub asker: Asker,
    pub reach: Reach,
    /// Those that may run in `Step::Weights`, and in `Step::LastResort`.
    pub callbacks: [Callbacks; 2],
    /// For the work that a callback must follow.
    pub patience: Patience,
}

impl Terms {
    /// No callback runs, so nothing waits and nothing fails.
    pub fn quietly(reach: Reach) -> Self {
        Self { asker: Asker::default(), reach, callbacks: [Callbacks::None; 2], patience: Patience::Limited }
    }
}

impl<C: Clients> Locked<'_, C> {
    /// Callbacks may use the device, so none runs during a capture or a sleep, or inside another.
    pub fn victims(&self, step: Step, terms: Terms) -> Victims {
        let is_barred = in_callback() || self.residency.timeline.is_capturing() || self.residency.is_asleep();
        let callbacks =
            if is_barred { Callbacks::None } else { terms.callbacks[usize::from(step == Step::LastResort)] };
        Victims { reach: terms.reach, callbacks }
    }

    fn spares(&self, step: Step, terms: Terms) -> Vec<Spare> {
        let owners = || self.residency.within_reach(self.victims(step, terms)).map(|(id, _)| id);
        match step {
            Step::Heaps => vec![Spare::Heaps],
            Step::GraphsAtRest => vec![Spare::GraphsAtRest],
            Step::GraphsInPass => vec![Spare::GraphsInPass],
            Step::Leases => owners().map(Spare::Leases).collect(),
            Step::Rings => owners().map(Spare::Ring).collect(),
            Step::Weights | Step::LastResort | Step::Spill => Vec::new(),
        }
    }

    /// What the steps could give, counted no further than `bytes`.
    pub fn available(&self, steps: &[Step], terms: Terms, bytes: usize) -> usize {
        let in_step = |step| match step {
            // The last resort's victims include these.
            Step::Weights if steps.contains(&Step::LastResort) => 0,
            Step::Weights | Step::LastResort => self.residency.evictable(self.victims(step, terms), bytes),
            Step::Spill => self.residency.spillable(),
            _ => self
                .spares(step, terms)
                .into_iter()
                .map(|kind| self.clients.spare(&self.residency, kind, terms.asker))
                .sum(),
        };
        // Weights are the quickest to count.
        steps.iter().rev().fold(0, |found, step| if found < bytes { found + in_step(*step) } else { found })
    }

    /// Moves at least `bytes` to the pool if the steps have them, and says how many it moved.
    pub fn take(&mut self, steps: &[Step], terms: Terms, bytes: usize) -> Result<usize, Failure> {
        steps.iter().try_fold(0, |taken, step| match bytes.saturating_sub(taken) {
            0 => Ok(taken),
            rest => Ok(taken + self.take_in(*step, terms, rest)?),
        })
    }

    pub fn take_quietly(&mut self, steps: &[Step], reach: Reach, bytes: usize) -> usize {
        self.take(steps, Terms::quietly(reach), bytes).unwrap_or(0)
    }

    fn take_in(&mut self, step: Step, terms: Terms, bytes: usize) -> Result<usize, Failure> {
        if let Step::Weights | Step::LastResort = step {
            let (victims, table) = (self.victims(step, terms), &mut self.residency);
            let cause = match terms.reach {
                Reach::Resting(_) => Cause::Rest,
                // A shortfall that stands before the request is another program's doing, or a lower cap's.
                Reach::Everywhere | Reach::Below { .. } if table.arena.ledger.room().soft < 0 => Cause::Outside,
                _ => Cause::Pressure,
            };
            table.timeline.progress(&table.last_use_of(victims, bytes));
            let mut chosen: Vec<_> = table.choose(victims, bytes, |_| true).collect();
            // All of these go, so their callbacks can run in the order of their addresses.
            if matches!(terms.reach, Reach::Above { .. }) {
                chosen.reverse();
            }
            return self.demote(chosen, cause, terms.patience);
        }
        if step == Step::Spill {
            return Ok(self.spill_some(bytes));
        }
        let mut taken = 0;
        for kind in self.spares(step, terms) {
            let State { residency, clients } = &mut **self;
            let given = if taken < bytes { clients.give_up(residency, kind, terms.asker, bytes - taken) } else { 0 };
            if let Spare::Ring(owner) = kind {
                residency.owners.note_evicted(owner, given);
            }
            taken += given;
        }
        Ok(taken)
    }

    /// The one exception to the order: an owner that streams anyway gives way before a heap's gaps are filled or moved.
    /// It takes all of `bytes` or nothing, and only extents that no queued work uses.
    ///
    /// `would_leave` is told what the owner has seen in use, and says whether its next plan would give this up anyway.
    pub fn take_from_streaming(&mut self, bytes: usize, would_leave: impl Fn(usize) -> bool) {
        let willing = self.residency.owners.iter().filter(|(_, owner)| owner.streams_beside.is_some_and(&would_leave));
        for owner in willing.map(|(id, _)| id).collect::<Vec<_>>() {
            let (victims, table) =
                (Victims { reach: Reach::Within(owner), callbacks: Callbacks::None }, &mut self.residency);
            table.timeline.progress(&table.last_use_of(victims, usize::MAX));
            let finished: Vec<_> =
                table.choose(victims, bytes, |extent| table.timeline.all_precede(&extent.last_use, None)).collect();
            if finished.iter().map(|victim| victim.addresses.len()).sum::<usize>() >= bytes {
                let _cannot_fail = self.demote(finished, Cause::Pressure, Patience::Limited);
                return;
            }
        }
    }

    /// Memory that vramp holds and that anything can have for the asking.
    pub fn idle_bytes(&self) -> usize {
        if !self.residency.is_awake() {
            return 0;
        }
        self.residency.pooled_bytes() + self.available(Step::IDLE, Terms::quietly(Reach::Everywhere), usize::MAX)
    }

    /// Gives up all idle memory. What queued work still uses goes back to the driver later.
    pub fn shed_idle_memory(&mut self) {
        let State { residency, clients } = &mut **self;
        clients.give_up(residency, Spare::OnHost, Asker::default(), usize::MAX);
        self.take_quietly(Step::IDLE, Reach::Everywhere, usize::MAX);
        self.residency.release_pool();
    }

    /// Likewise, and waits for that work.
    pub fn return_idle_memory(&mut self) {
        // A page that several streams have freed parts of is whole only once they have all finished.
        self.wait(&self.clients.pending_frees(None), Patience::Limited);
        self.shed_idle_memory();
        let pending = self.residency.retired_marks();
        self.return_memory(&pending);
    }

    /// Gives up what only makes things faster. It may wait for the whole device.
    pub fn return_idle_host_memory(&mut self) {
        let State { residency, clients } = &mut **self;
        clients.give_up(residency, Spare::OnHost, Asker::default(), usize::MAX);
        residency.drop_twins();
        residency.release_pool_keeping(0);
        self.drop_unused_store();
    }
}
