//! From a context, an ordinal, an address or a handle to its device.

use std::sync::atomic::Ordering;

use super::device::{Device, Locked};
use super::{MOST_DEVICES, Runtime};
use crate::driver::{Context, DriverResult, Ordinal};
use crate::error::{ErrorKind, Result};
use crate::settings::Mode;

impl Runtime {
    pub(super) fn devices_in_use(&self) -> impl Iterator<Item = &Device> {
        let slots = &self.devices[..self.devices_end.load(Ordering::Acquire)];
        slots.iter().filter_map(|slot| slot.get().map(Box::as_ref))
    }

    /// Whether any device has been set up.
    pub fn is_in_use(&self) -> bool {
        self.devices_in_use().next().is_some()
    }

    #[inline]
    pub(super) fn device_at(&self, index: usize) -> Option<&Device> {
        self.devices.get(index)?.get().map(Box::as_ref)
    }

    /// The device whose arena holds the address, locked.
    pub(super) fn lock_owner(&self, address: usize) -> Option<Locked<'_>> {
        self.devices_in_use().map(Device::lock).find(|state| state.arena.owns_address(address))
    }

    pub(super) fn device_with_ordinal(&self, ordinal: Ordinal) -> Option<&Device> {
        self.device_at(usize::try_from(ordinal.0).ok()?)
    }

    /// It comes after the context that owns what is allocated now.
    pub(super) fn current_device(&self) -> Option<(Context, &Device)> {
        // A call that is forwarded escapes the cap, so one failure is not taken as final.
        let find = || self.driver.current_context().and_then(|context| self.look_up(context).ok());
        find().or_else(find)
    }

    /// The device behind a context, set up at its first use.
    pub(super) fn device_of(&self, context: Context) -> Result<&Device> {
        self.look_up(context).map(|(_, device)| device)
    }

    fn look_up(&self, context: Context) -> Result<(Context, &Device)> {
        if let Some(known) =
            self.contexts.read().get(&context).and_then(|&(at, owner)| Some((owner, self.device_at(at)?)))
        {
            return Ok(known);
        }
        let driver = self.driver;
        let describe = || -> DriverResult<_> { Ok((driver.current_device()?, driver.memory_info()?)) };
        let (ordinal, info) = driver.within(context, describe)?;
        let index = usize::try_from(ordinal.0).ok().filter(|index| *index < MOST_DEVICES);
        let index = index
            .ok_or_else(|| ErrorKind::LimitExceeded.because(format!("only {MOST_DEVICES} devices are managed")))?;

        // Held throughout, so that a change of settings cannot miss a device being set up.
        let mut settings = self.settings.lock();
        self.tell_of_bad_settings(&mut settings);
        let device = self.devices[index].get_or_init(|| {
            let device = Box::new(Device::new(self, index, ordinal, context, info, &settings));
            self.contexts_created_on(ordinal).into_iter().for_each(|created| device.lock().arena.note_context(created));
            if !self.saw_primary_start(ordinal) {
                device.lock().adopt_peerings(context, |accessor| !self.saw_primary_start(accessor));
            }
            device
        });
        self.has_several_devices.fetch_or(driver.devices().count() != 1, Ordering::Relaxed);
        self.devices_end.fetch_max(index + 1, Ordering::Release);
        let is_watched = settings.watch && settings.mode != Mode::Off;
        drop(settings);
        if is_watched {
            self.watch.start();
        }
        if !self.captures.lock().is_empty() {
            self.change_captures(|_| {});
        }
        let owner = driver.owner_behind(context);
        [owner, context].into_iter().for_each(|context| device.lock().arena.note_context(context));
        self.contexts.write().insert(context, (index, owner));
        Ok((owner, device))
    }

    /// The device that a caller names. The program must have a context there, since vramp makes none.
    pub(super) fn device_numbered(&self, ordinal: Ordinal) -> Result<&Device> {
        if let Some(device) = self.device_with_ordinal(ordinal) {
            return Ok(device);
        }
        let no_context =
            || ErrorKind::NoContext.because(format!("device {} has no CUDA context yet; use it once first", ordinal.0));
        let count = self.driver.device_count().map_err(|_| no_context())?;
        if !usize::try_from(ordinal.0).is_ok_and(|index| index < count) {
            return Err(ErrorKind::InvalidArgument.because(format!("there is no device {}; {count} found", ordinal.0)));
        }
        let current = self.driver.current_context().filter(|_| self.driver.current_device() == Ok(ordinal));
        let any = current
            .or_else(|| self.driver.active_primary_context(ordinal))
            .or_else(|| self.contexts_created_on(ordinal).pop());
        self.device_of(any.ok_or_else(no_context)?)
    }

    /// A number that is never used again and that tells its device.
    pub(super) fn new_handle(&self, device: &Device) -> u64 {
        self.new_host_handle() + device.index as u64
    }

    /// For what belongs to no device. It still differs from every other handle.
    pub(super) fn new_host_handle(&self) -> u64 {
        self.handles.fetch_add(1, Ordering::Relaxed) * MOST_DEVICES as u64
    }

    pub(super) fn device_of_handle(&self, handle: u64) -> Result<&Device> {
        let device = usize::try_from(handle % MOST_DEVICES as u64).ok().and_then(|index| self.device_at(index));
        device.ok_or_else(|| ErrorKind::InvalidHandle.because("the handle was not made by vramp"))
    }
}
