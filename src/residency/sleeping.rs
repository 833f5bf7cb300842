//! The sleep that a program asks for itself. It takes every page that vramp has mapped, and only a wake ends it.

use super::clients::Clients;
use super::extents::{ExtentId, Place};
use super::lending::Purpose;
use super::lock::Locked;
use super::need::{Claim, Failure, Need};
use super::reclaim::Step;
use super::table::{Depth, Residency};
use super::victims::Reach;
use super::waiting::Patience;
use crate::driver::{Code, DriverResult};
use crate::error::{ErrorKind, Result};

impl<C: Clients> Locked<'_, C> {
    /// Drops all that can be had again, and saves the rest. The inner failure is a wait that could not be made.
    /// If a page cannot be released, the device is asleep all the same, and this may be repeated.
    pub fn sleep(&mut self) -> Result<Result<(), Failure>> {
        // A nap may begin whenever the lock is let go.
        loop {
            if let Err(failure) = self.prepare_to_sleep()? {
                return Ok(Err(failure));
            }
            self.await_mover();
            if !self.residency.is_napping() {
                break;
            }
        }
        if self.residency.is_awake() {
            self.check_obstacles_to_sleep()?;
            let table = &mut self.residency;
            table.plan_sleep(table.mappings.at_own_addresses().collect());
            table.sleep.depth = Depth::Asleep;
            self.save().inspect_err(|_| self.residency.wake_up())?;
        }
        Ok(Ok(self.residency.release_saved()?))
    }

    fn prepare_to_sleep(&mut self) -> Result<Result<(), Failure>> {
        let roused = self.end_nap();
        if roused.is_err() || self.residency.is_asleep() {
            return Ok(roused);
        }
        // An extent that was shared and has been freed is no obstacle.
        if !self.residency.timeline.is_capturing() {
            self.return_idle_memory();
        }
        self.check_obstacles_to_sleep()?;
        let work = self.residency.timeline.mark_device();
        if !self.wait(&work, Patience::Endless) {
            return Ok(Err(Failure::Busy));
        }
        self.take_quietly(Step::RELOADABLE, Reach::Resting(None), usize::MAX);
        self.return_idle_memory();
        Ok(Ok(()))
    }

    fn check_obstacles_to_sleep(&self) -> Result<()> {
        let table = &self.residency;
        let has_exported = table.extents.iter().any(|extent| extent.is_shared && extent.charge() > 0);
        let obstacles = [
            (table.timeline.is_capturing(), "a stream is being captured"),
            (has_exported, "some of its memory is shared with another process"),
        ];
        obstacles.into_iter().find(|(applies, _)| *applies).map_or(Ok(()), |(_, why)| {
            Err(ErrorKind::Unsupported.because(format!("device {} cannot sleep: {why}", table.arena.device.0)))
        })
    }

    /// After a failure the device is fully asleep.
    pub fn wake(&mut self) -> Result<(), Failure> {
        let mut taking = None;
        if self.residency.is_asleep() {
            self.return_idle_memory();
            self.borrow(&mut taking, Purpose::Room(self.residency.sleeping_bytes().cast_signed()));
            self.await_mover();
        }
        // The lock was let go, so another thread may have got here first.
        if !self.residency.is_asleep() {
            return self.end_nap();
        }
        let table = &mut self.residency;
        let outcome = match table.make_room(table.sleeping_bytes(), Claim::default()) {
            Ok(()) => self.restore(&self.residency.saved(), |state, _, id| state.residency.give_device_page(id)),
            Err(Need::Hopeless(failure)) => Err(failure),
            Err(_) => Err(Failure::NoRoom),
        };
        let outcome = outcome.and_then(|_| self.residency.revive_aliases().map_err(Failure::Driver));
        outcome.inspect(|()| self.residency.wake_up()).inspect_err(|_| _ = self.residency.release_saved())?;
        if self.residency.arena.is_unified {
            self.return_idle_host_memory();
        }
        Ok(())
    }
}

impl Residency {
    fn give_device_page(&mut self, id: ExtentId) -> Result<bool, Failure> {
        let handle = self.arena.create_page(self.extents[id].kind).map_err(|error| match error.code {
            Code::OUT_OF_MEMORY => Failure::NoRoom,
            _ => Failure::Driver(error),
        })?;
        self.extents[id].place = Place::Device(handle);
        Ok(true)
    }

    fn revive_aliases(&mut self) -> DriverResult {
        let mut all = self.mappings_of_saved().into_iter();
        all.try_for_each(|(page, id)| self.mappings.revive(page.addresses.start, self.handle_of(id)))
    }
}
