//! Changes the settings while the program runs.

use super::Process;
use crate::device::limits;
use crate::driver::Backend;
use crate::error::{ErrorKind, Result};
use crate::residency::Requester;
use crate::settings::{HEADROOM, MAX_VRAM};

impl Process {
    /// Changes settings by name, from text as it was typed. If one is refused, none changes.
    ///
    /// The change holds for present and future devices, and memory is reclaimed down to it.
    pub fn change_settings(&self, changes: &[(&str, &str)]) -> Result<()> {
        // ComfyUI sets the others, and expects no page-out callback before its next fault or allocation.
        let is_urgent = changes.iter().any(|(name, _)| [MAX_VRAM.name, HEADROOM.name].contains(name));
        self.change_settings_as(if is_urgent { Requester::Api } else { Requester::Background }, changes)
    }

    pub(super) fn change_settings_as(&self, requester: Requester, changes: &[(&str, &str)]) -> Result<()> {
        let mut settings = self.devices.settings.lock();
        // What is wrong with the earlier settings is not this call's failure.
        settings.tell_of_absent_devices(|| self.known_device_count());
        let mut changed = settings.clone();
        changes.iter().try_for_each(|(name, text)| changed.change(name, text))?;
        if let Some((setting, why)) = changed.drop_absent_devices(|| self.known_device_count()).first() {
            return Err(ErrorKind::InvalidArgument.because(format!("`{}`: {why}", setting.name)));
        }
        *settings = changed;
        for device in self.devices.in_use() {
            let arena = &mut device.lock().residency.arena;
            arena.ledger.limits = limits(&settings, device.profile.index, arena);
        }
        let host = &self.devices.host.budget;
        let max_host = settings.max_host.inspect(|limit| host.set_limit(*limit));
        drop(settings);
        self.devices.locked().for_each(|mut state| state.reclaim_towards(requester, 0));
        if max_host.is_some() && host.excess() > 0 {
            self.devices.free_host_memory(0);
        }
        Ok(())
    }

    /// A trial means to run out of memory. So it must not spill, take a neighbour's room, explain the failure or
    /// replace a real run's files. Call it before any device is in use.
    pub fn prepare_for_trials(&self) {
        let mut settings = self.devices.settings.lock();
        (settings.explain, settings.stats.0, settings.trace.0) = (false, None, None);
        (settings.spill, settings.share) = (false, false);
    }

    /// CUDA does not say until the program has started it. HIP would start itself to answer.
    fn known_device_count(&self) -> Option<usize> {
        let may_ask = self.driver().backend == Backend::Cuda || self.devices.is_in_use();
        may_ask.then(|| self.driver().device_count().ok())?
    }
}
