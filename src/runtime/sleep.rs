//! Giving all device memory back, and restoring it at the same addresses.

use super::Runtime;
use super::device::{Device, Locked, State};
use super::reclaim::{Failure, in_callback};
use crate::arena::{Need, Saved};
use crate::driver::Context;
use crate::error::{ErrorKind, Result};
use crate::size::Bytes;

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
                self.transfers.save(state.saved_pages.get_or_insert_default(), context, &pages)?;
            }
        }
        Ok(state.arena.fall_asleep()?)
    }

    fn wake_device(&self, state: &mut Locked) -> Result<()> {
        if state.arena.is_asleep() {
            state.return_idle_memory();
        }
        // The lock was let go, so another thread may have got here first.
        if !state.arena.is_asleep() {
            return Ok(());
        }
        self.restore(state, state.arena.saved())?;
        // Only now, so that a wake that does not fit has not made itself larger.
        let unspilled = self.save_spilled_pages(state);
        self.restore(state, unspilled)?;
        state.arena.wake_up();
        if state.arena.is_unified {
            self.release_idle_host_memory(state);
        }
        Ok(())
    }

    /// Backs every sleeping address, and copies these pages back. After a failure the device is fully asleep.
    fn restore(&self, state: &mut Locked, pages: Vec<Saved>) -> Result<()> {
        let wanted = state.arena.sleeping_bytes();
        let restored = state.arena.restore_pages().map(|()| match &state.saved_pages {
            Some(store) if !pages.is_empty() => self.transfers.restore(store, state.context_for_copies()?, &pages),
            _ => Ok(()),
        });
        if !matches!(restored, Ok(Ok(()))) {
            let _ = state.arena.fall_asleep();
        }
        restored.map_err(|need| {
            let failure = match need {
                Need::Driver(error) | Need::Readiness(error) => Failure::Driver(error),
                _ => Failure::NoRoom,
            };
            state.explain(failure, format_args!("wake {}", Bytes(wanted)))
        })?
    }

    /// Makes sleeping pages of the spilled ones that fit now, and gives their places.
    fn save_spilled_pages(&self, state: &mut Locked) -> Vec<Saved> {
        let spilled = state.arena.spilled_pages_that_fit();
        let end = Saved::end_of(&state.arena.saved());
        let place = |(index, (_, addresses)): (usize, &(_, std::ops::Range<usize>))| Saved {
            addresses: addresses.clone(),
            offset: end + index * addresses.len(),
        };
        let places: Vec<_> = spilled.iter().enumerate().map(place).collect();
        let mut save = || {
            state
                .context_for_copies()
                .and_then(|context| self.transfers.save(state.saved_pages.get_or_insert_default(), context, &places))
        };
        if places.is_empty() || save().is_err() {
            return Vec::new();
        }
        let State { arena, plain, ordered, .. } = &mut **state;
        for ((page, _), place) in spilled.into_iter().zip(&places) {
            let _ = arena.unspill(page, place.addresses.start, place.offset);
        }
        plain.spill.recount(arena);
        ordered.spill.recount(arena);
        places
    }
}

impl Locked<'_> {
    fn context_for_copies(&self) -> Result<Context> {
        let none = || ErrorKind::NoContext.because(format!("device {} has no CUDA context", self.device.index));
        self.arena.any_context().ok_or_else(none)
    }

    fn check_obstacles_to_sleep(&self) -> Result<()> {
        let obstacles = [
            (self.arena.timeline.is_capturing(), "a stream is being captured"),
            (self.arena.has_exported_pages(), "some of its memory is shared with another process"),
        ];
        obstacles.into_iter().find(|(applies, _)| *applies).map_or(Ok(()), |(_, why)| {
            Err(ErrorKind::Unsupported.because(format!("device {} cannot sleep: {why}", self.device.index)))
        })
    }

    fn drop_all_that_can_be_reloaded(&mut self) -> Result<()> {
        // A page that was shared and has been freed is no obstacle.
        if !self.arena.timeline.is_capturing() {
            self.return_idle_memory();
        }
        self.check_obstacles_to_sleep()?;
        let work = self.arena.mark_device();
        if !self.wait(&work, false) {
            return Err(self.explain(Failure::Busy, "sleep"));
        }
        let State { arena, regions, models, .. } = &mut **self;
        regions.drop_reloadable(arena, |_, _| true);
        models.evict(arena, usize::MAX, None);
        self.return_idle_memory();
        self.check_obstacles_to_sleep()
    }
}
