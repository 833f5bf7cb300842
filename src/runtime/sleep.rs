//! Giving all device memory back, and restoring it at the same addresses.

use super::Runtime;
use super::device::{Device, Locked, State};
use super::reclaim::{Failure, in_callback};
use crate::arena::{Need, Saved};
use crate::driver::Context;
use crate::error::{ErrorKind, Result};
use crate::size::Bytes;
use crate::transfer::SavedPages;

impl Runtime {
    /// The program's work must have stopped. After a failure some devices may be asleep, and either call may follow.
    pub fn sleep(&self) -> Result<()> {
        self.change_sleep(|state| match self.put_to_sleep(state) {
            Err(error) if error.kind == ErrorKind::OutOfHostMemory => {
                state.unlocked(|| self.free_host_memory(0));
                self.put_to_sleep(state)
            }
            outcome => outcome,
        })
    }

    /// A device that has no room stays asleep, and loses nothing.
    pub fn wake(&self) -> Result<()> {
        self.change_sleep(|state| self.wake_device(state))
    }

    fn change_sleep(&self, change: impl Fn(&mut Locked) -> Result<()>) -> Result<()> {
        if in_callback() {
            return Err(ErrorKind::InCallback.because("a page-out callback may not begin or end a sleep"));
        }
        self.devices_in_use().map(Device::lock).try_for_each(|mut state| change(&mut state))
    }

    fn put_to_sleep(&self, state: &mut Locked) -> Result<()> {
        if !state.arena.is_asleep() {
            state.drop_all_that_can_be_reloaded()?;
        }
        // The lock was let go, so another thread may have got here first.
        if !state.arena.is_asleep() {
            let pages = state.arena.plan_sleep();
            if !pages.is_empty() {
                let context = state.context_for_copies()?;
                self.transfers.save(self.store(state)?, context, &pages)?;
            }
        }
        Ok(state.arena.fall_asleep()?)
    }

    fn store<'a>(&self, state: &'a mut Locked) -> Result<&'a mut SavedPages> {
        // A wake may add spilled pages, for as many bytes again as the device has.
        let capacity = 2 * state.arena.ledger.total;
        let store = state.saved_pages.take().map_or_else(|| SavedPages::new(&self.host, capacity), Ok)?;
        Ok(state.saved_pages.insert(store))
    }

    fn wake_device(&self, state: &mut Locked) -> Result<()> {
        if !state.arena.is_asleep() {
            return Ok(());
        }
        state.shed_idle_memory();
        state.arena.release_pool();
        let wanted = state.arena.sleeping_bytes();
        let restore = |state: &mut Locked| {
            self.restore(state).inspect_err(|_| _ = state.arena.fall_asleep()).map_err(|failure| match failure {
                Ok(failure) => state.explain(failure, format_args!("wake {}", Bytes(wanted))),
                Err(error) => error,
            })
        };
        restore(state)?;
        // Only now, so that a wake that fails has not made itself larger.
        if self.save_spilled_pages(state) {
            restore(state)?;
        }
        state.arena.wake_up();
        Ok(())
    }

    fn restore(&self, state: &mut Locked) -> Result<(), Result<Failure>> {
        state.arena.restore_pages().map_err(|need| match need {
            Need::Driver(error) | Need::Readiness(error) => Ok(Failure::Driver(error)),
            _ => Ok(Failure::NoRoom),
        })?;
        match (state.arena.saved(), &state.saved_pages) {
            (pages, Some(store)) if !pages.is_empty() => state
                .context_for_copies()
                .and_then(|context| self.transfers.restore(store, context, &pages))
                .map_err(Err),
            _ => Ok(()),
        }
    }

    /// Makes sleeping pages of the spilled ones that fit now, and says whether there were any.
    fn save_spilled_pages(&self, state: &mut Locked) -> bool {
        let spilled = state.arena.spilled_pages_that_fit();
        let end = Saved::end_of(&state.arena.saved());
        let place = |(index, (_, addresses)): (usize, &(_, std::ops::Range<usize>))| Saved {
            addresses: addresses.clone(),
            offset: end + index * addresses.len(),
        };
        let places: Vec<_> = spilled.iter().enumerate().map(place).collect();
        let mut save =
            || state.context_for_copies().and_then(|context| self.transfers.save(self.store(state)?, context, &places));
        if places.is_empty() || save().is_err() {
            return false;
        }
        let State { arena, plain, ordered, .. } = &mut **state;
        for ((page, _), place) in spilled.into_iter().zip(places) {
            let _ = arena.unspill(page, place.addresses.start, place.offset);
        }
        plain.spill.recount(arena);
        ordered.spill.recount(arena);
        true
    }
}

impl Locked<'_> {
    fn context_for_copies(&self) -> Result<Context> {
        let none = || ErrorKind::NoContext.because(format!("device {} has no CUDA context", self.device.index));
        self.arena.any_context().ok_or_else(none)
    }

    fn drop_all_that_can_be_reloaded(&mut self) -> Result<()> {
        let obstacles = [
            (self.arena.timeline.is_capturing(), "a stream is being captured"),
            (self.arena.has_exported_pages(), "some of its memory is shared with another process"),
        ];
        if let Some((_, why)) = obstacles.into_iter().find(|(applies, _)| *applies) {
            return Err(ErrorKind::Unsupported.because(format!("device {} cannot sleep: {why}", self.device.index)));
        }
        let work = self.arena.mark_device();
        if !self.wait(&work, false) {
            return Err(self.explain(Failure::Busy, "sleep"));
        }
        let State { arena, regions, models, .. } = &mut **self;
        regions.drop_reloadable(arena, |_, _| true);
        models.evict(arena, usize::MAX, None);
        self.shed_idle_memory();
        let pending = self.arena.retired_marks();
        self.return_memory(&pending);
        Ok(())
    }
}
