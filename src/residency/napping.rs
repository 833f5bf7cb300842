//! A *nap* is a sleep that is asked for from outside, and that the program never notices.
//!
//! Only pages that could spill take part, since all work on those passes the gate, and the gate ends the nap.

use std::time::Duration;

use super::clients::Clients;
use super::extents::{ExtentId, Place};
use super::hold::MOST_PATIENCE;
use super::lending::Purpose;
use super::lock::Locked;
use super::need::Failure;
use super::reclaim::Step;
use super::table::{Depth, Residency};
use super::victims::Reach;
use crate::error::{ErrorKind, Result};
use crate::transfer::Saved;
use crate::{gate, os};

const TIME_BETWEEN_TRIES: Duration = Duration::from_millis(100);

impl Residency {
    fn obstacle_to_nap(&self) -> String {
        match gate::bypass() {
            Some(why) => format!("its memory cannot move, since {why}"),
            None if self.timeline.is_capturing() => "a stream is being captured".into(),
            None => "its GPU work does not come to an end".into(),
        }
    }

    /// Leaves out the pages that have been freed since.
    fn napping_pages(&self) -> Vec<(Saved, ExtentId)> {
        self.saved().into_iter().filter(|(page, _)| self.paging.pages.contains_key(&page.addresses.start)).collect()
    }
}

impl<C: Clients> Locked<'_, C> {
    /// Drops the weights, and saves the program's pages. After a failure the program has lost nothing.
    pub fn nap(&mut self) -> Result<()> {
        let gate = self.residency.paging.gate.clone();
        let closure = self.unlocked(|| gate.close());
        self.await_copies();
        let is_at_rest = self.residency.is_free_to_move() && self.come_to_rest(&closure, MOST_PATIENCE);
        if !self.residency.is_awake() {
            return Ok(());
        }
        if !(is_at_rest && self.residency.is_free_to_move()) {
            return Err(ErrorKind::Unsupported.because(self.residency.obstacle_to_nap()));
        }
        self.take_quietly(Step::RELOADABLE, Reach::Resting(None), usize::MAX);
        self.shed_idle_memory();
        let table = &mut self.residency;
        let leaving: Vec<_> = table.paging.pages.keys().copied().filter(|start| table.can_leave(*start)).collect();
        table.plan_sleep(leaving.iter().map(|start| table.paging.pages[start].extent).collect());
        table.sleep.depth = Depth::Napping;
        gate.note_nap(true);
        self.save().inspect_err(|_| self.residency.wake_up())?;
        self.residency.release_saved()?;
        self.return_finished_memory();
        self.note_change();
        Ok(())
    }

    /// For the program's own calls, which would rather wait than fail for want of memory.
    pub fn rouse(&mut self) -> Result<(), Failure> {
        loop {
            match self.end_nap() {
                Err(Failure::NoRoom) => os::tell_user_once!(
                    "the program waits to wake, since neither the device nor --max-host has room for its memory; \
                     free some, or raise the limit with `vramp set {} --max-host SIZE`",
                    std::process::id()
                ),
                outcome => return outcome,
            }
            self.unlocked(|| std::thread::sleep(TIME_BETWEEN_TRIES));
        }
    }

    /// What does not fit on the device spills. After a failure the nap goes on for some pages, and loses nothing.
    pub fn end_nap(&mut self) -> Result<(), Failure> {
        if !self.residency.is_napping() {
            return Ok(());
        }
        let (mut taking, mut is_last_resort) = (None, false);
        self.borrow(&mut taking, Purpose::Room(self.residency.sleeping_bytes().cast_signed()));
        loop {
            self.await_copies();
            if !self.residency.is_napping() {
                return Ok(());
            }
            self.residency.release_pool();
            self.residency.room();
            // The store shrinks from its end.
            let pages: Vec<_> = self.residency.napping_pages().into_iter().rev().collect();
            let restored = self.restore(&pages, |state, page, id| state.find_page(page, id, is_last_resort))?;
            pages[..restored].iter().for_each(|(_, id)| self.residency.extents[*id].saved_at = None);
            let Some((Saved { addresses, offset }, _)) = pages.get(restored) else { break };
            if restored == 0 && is_last_resort {
                return Err(Failure::NoRoom);
            }
            is_last_resort = restored == 0;
            self.residency.drop_twins();
            self.residency.release_pool_keeping(0);
            self.shrink_store(offset + addresses.len());
        }
        self.residency.wake_up();
        self.note_change();
        Ok(())
    }

    /// Says whether the extent has a page now. The last resort is the headroom.
    fn find_page(&mut self, page: &Saved, id: ExtentId, is_last_resort: bool) -> Result<bool, Failure> {
        let (table, start) = (&mut self.residency, page.addresses.start);
        let (kind, room) = (table.extents[id].kind, table.arena.ledger.room());
        if if is_last_resort { room.hard } else { room.soft } >= kind.size.cast_signed()
            && let Ok(handle) = table.arena.create_page(kind)
        {
            table.extents[id].place = Place::Device(handle);
            return Ok(true);
        }
        let twin = table.paging.pages.get_mut(&start).and_then(|page| page.take_twin());
        let Some(twin) = twin.or_else(|| self.new_twin(kind.size)) else { return Ok(false) };
        // The lock was let go, so the program may have freed it.
        if self.residency.paging.pages.contains_key(&start) {
            self.residency.exchange(start, twin);
        }
        self.residency.pool_extent(twin);
        Ok(true)
    }
}
