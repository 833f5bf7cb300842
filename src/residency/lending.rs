//! Gives device memory to a neighbour that takes turns, and gets it back.
//!
//! Giving is the usual reclaim, so every address keeps a page, and the program is right whatever the neighbour does.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::json;

use super::clients::Clients;
use super::lock::Locked;
use super::request::Requester;
use super::table::{Lending, Residency};
use crate::size::GIB;
use crate::timeline::Progress;
use crate::turns::{LONGEST_DRAIN, LONGEST_HOLD, Seat, Taker, Taking};

/// The neighbour fills each part while the next is given, and waits only a few seconds for an answer.
const MOST_GIVEN_AT_ONCE: usize = GIB;
/// The wait for queued work doubles each time that it has been given up on work that then ended.
const MOST_DOUBLINGS: u32 = 3;
const EVENT_LATENCY: Duration = Duration::from_millis(20);
/// After no neighbour could give, the program goes on for this long in what it has.
const TIME_BETWEEN_TRIES: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    /// This much soft room.
    Room(isize),
    /// Room for all the program's memory that is away.
    Return,
}

struct Borrower<'a, 'b, C>(&'a mut Locked<'b, C>, Purpose);

impl<C: Clients> Taker for Borrower<'_, '_, C> {
    fn lack(&mut self) -> usize {
        self.0.residency.lack_for(self.1)
    }

    fn wait<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        self.0.unlocked(wait)
    }

    fn fill_room(&mut self) {
        if let Purpose::Return = self.1 {
            self.0.fetch_what_fits();
        }
    }

    fn time_to_copy(&self, bytes: usize) -> Duration {
        Duration::from_secs_f32(self.0.residency.paging.pace.inward() * bytes as f32)
    }
}

impl Residency {
    pub fn take_seat(&mut self, seat: Arc<Seat>) {
        (self.lending.seat, self.arena.ledger.is_shared) = (Some(seat), true);
    }

    pub fn seat(&self) -> Option<&Arc<Seat>> {
        self.lending.seat.as_ref()
    }

    /// Tells the seat if the program has queued work since the last look, or has some that is still running.
    pub fn look_for_work(&mut self) {
        let Self { lending: Lending { seat: Some(seat), passes, work, .. }, timeline, paging, .. } = self else {
            return;
        };
        let has_queued = std::mem::replace(passes, paging.gate.passes()) != *passes;
        if has_queued || paging.gate.is_in_use() || timeline.is_capturing() {
            *work = None;
        } else if let work = work.get_or_insert_with(|| timeline.mark_device())
            && timeline.progress(work) == Progress::Done
        {
            return;
        }
        seat.note_work(has_queued);
    }

    /// Whether it has given way since its last turn.
    pub fn is_owed(&self) -> bool {
        self.lending.owed.is_some()
    }

    fn is_resting(&self) -> bool {
        self.lending.next_try.is_some_and(|next| Instant::now() < next)
    }

    /// Whether a neighbour's memory could help. One that `insists` asks even if that has just been in vain.
    pub(super) fn may_borrow(&self, insists: bool) -> bool {
        let ledger = &self.arena.ledger;
        self.seat().is_some() && ledger.room().soft < ledger.room_if_alone() && (insists || !self.is_resting())
    }

    /// What neighbours would have to give.
    fn lack_for(&mut self, purpose: Purpose) -> usize {
        let goal = match purpose {
            Purpose::Room(goal) => goal,
            Purpose::Return => {
                let spilled = if self.is_napping() || self.may_move() { self.returnable() } else { 0 };
                (spilled + self.sleeping_bytes() + self.lending.owed.unwrap_or(0)).cast_signed()
            }
        };
        // Their changes would be taken for the lag of this program's own.
        self.arena.ledger.believe_next_reading();
        let room = self.room().soft;
        (goal.min(self.arena.ledger.room_if_alone()) - room).try_into().unwrap_or(0)
    }

    fn set_owed(&mut self, owed: Option<usize>) {
        if std::mem::replace(&mut self.lending.owed, owed).is_some() != owed.is_some() {
            self.paging.gate.note_memory_away(owed.is_some());
        }
    }
}

impl<C: Clients> Locked<'_, C> {
    /// Waits a short while for the queued work, and says whether that is worth no more waiting.
    fn drain(&mut self, latest_queueing: Instant) -> bool {
        let Residency { lending, timeline, .. } = &mut self.residency;
        if timeline.is_capturing() {
            return true;
        }
        if lending.draining.take_if(|(work, _)| timeline.progress(work) == Progress::Done).is_some() {
            lending.misjudgements += u32::from(std::mem::take(&mut lending.is_taken_for_hung));
        }
        let (work, since) = lending.draining.get_or_insert_with(|| (timeline.mark_device(), latest_queueing)).clone();
        let (given_up, start) =
            (since + LONGEST_DRAIN * (1 << lending.misjudgements.min(MOST_DOUBLINGS)), Instant::now());
        while self.residency.timeline.progress(&work) != Progress::Done {
            // Even an idle device takes a moment to complete an event.
            if Instant::now() > given_up.max(start + EVENT_LATENCY) {
                self.residency.lending.is_taken_for_hung = true;
                return true;
            }
            if start.elapsed() > LONGEST_HOLD {
                return false;
            }
            self.pause(start.elapsed());
        }
        true
    }

    /// Frees about `bytes` of the device for a neighbour, and says how many it has. With `None` its work is still
    /// running out, and it must be asked again.
    pub fn lend(&mut self, bytes: usize) -> Option<usize> {
        // From here the program's launches wait for their next turn.
        let owed = self.residency.lending.owed.or(Some(0));
        self.residency.set_owed(owed);
        self.drain(self.residency.seat()?.latest_queueing()).then_some(())?;
        self.wait_until(Duration::MAX, |state| state.residency.arena.ledger.goal.is_none());
        let (table, start) = (&mut self.residency, Instant::now());
        let (held, evicted) = (table.arena.ledger.held(), table.owners.evicted_bytes());
        table.arena.ledger.goal = Some(held.saturating_sub(bytes.min(MOST_GIVEN_AT_ONCE)));
        self.reclaim_towards(Requester::Background, 0);
        let table = &mut self.residency;
        table.set_owed(Some(table.lending.owed.unwrap_or(0) + table.owners.evicted_bytes() - evicted));
        (table.arena.ledger.goal, table.lending.next_try) = (None, None);
        let given = held.saturating_sub(table.arena.ledger.held());
        table.trace.inspect(|trace| trace.span("paging", "give way", start, json!({"bytes": given})));
        Some(given)
    }

    /// Has the neighbours give way until the room is enough, if they can. Keep `taking` until the room is filled.
    pub(super) fn borrow(&mut self, taking: &mut Option<Taking>, purpose: Purpose) {
        let (Some(seat), start) = (self.residency.seat().cloned(), Instant::now()) else { return };
        // Free memory may be what it has just given, and the neighbour has yet to fill.
        if self.residency.lack_for(purpose) == 0 && !self.residency.is_owed() {
            return;
        }
        let taking = taking.get_or_insert_with(|| seat.begin_taking());
        self.wait_until(Duration::MAX, |state| !state.residency.lending.is_asking);
        self.residency.lending.is_asking = true;
        if !taking.obtain(&mut Borrower(self, purpose)) {
            self.residency.lending.next_try = Some(Instant::now() + TIME_BETWEEN_TRIES);
        }
        self.residency.lending.is_asking = false;
        self.residency.trace.inspect(|trace| trace.span("paging", "take a turn", start, json!({})));
    }

    /// For a client that would rather stream or miss than ask for memory. Says whether there is more room now.
    pub fn borrow_for_weights(&mut self, bytes: usize) -> bool {
        bytes > 0 && self.residency.may_borrow(false) && self.borrow_more(&mut None, bytes)
    }

    /// Says whether there is more room now.
    pub(super) fn borrow_more(&mut self, taking: &mut Option<Taking>, bytes: usize) -> bool {
        let before = self.residency.arena.ledger.room().soft;
        self.borrow(taking, Purpose::Room(before.saturating_add_unsigned(bytes)));
        self.residency.arena.ledger.room().soft > before
    }

    /// Call before a launch. If the program's memory is away, it waits for its turn and brings that back.
    pub fn take_turn(&mut self) {
        let table = &self.residency;
        let is_away = table.is_owed() || table.paging.spilled() > 0;
        if table.seat().is_some() && is_away && !table.is_resting() && !table.timeline.is_capturing() {
            self.bring_back();
        }
    }

    /// Brings to the device as many of the program's pages as there is room for, or as neighbours make room for.
    pub fn bring_back(&mut self) {
        let mut taking = None;
        self.borrow(&mut taking, Purpose::Return);
        self.residency.set_owed(None);
        let _tried_again_at_the_gate = self.end_nap();
        self.fetch_what_fits();
        let has_some_left = self.residency.paging.spilled() > 0 && !self.residency.is_owed();
        self.residency.lending.next_try = has_some_left.then(|| Instant::now() + TIME_BETWEEN_TRIES);
    }
}
