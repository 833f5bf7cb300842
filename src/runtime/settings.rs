//! Puts the settings into effect, and changes them while the program runs.

use super::Runtime;
use super::reclaim::Requester;
use crate::arena::Limits;
use crate::driver::Backend;
use crate::error::{ErrorKind, Result};
use crate::os;
use crate::settings::{DeviceSizes, Settings};
use crate::size::MIB;

const DEFAULT_HEADROOM: usize = 256 * MIB;
/// On unified memory the headroom is the system's reserve, and is this fraction by default.
const UNIFIED_HEADROOM_DIVISOR: usize = 16;

impl Settings {
    pub fn cap(&self, ordinal: usize, total: usize) -> Option<usize> {
        self.max_vram.for_device(ordinal).map(|size| size.of(total)).filter(|&cap| cap > 0)
    }

    pub(super) fn limits(&self, ordinal: usize, total: usize, is_unified: bool) -> Limits {
        let usual = DEFAULT_HEADROOM.max(if is_unified { total / UNIFIED_HEADROOM_DIVISOR } else { 0 });
        let bytes = |sizes: &DeviceSizes| sizes.for_device(ordinal).map(|size| size.of(total));
        Limits {
            cap: self.cap(ordinal, total),
            headroom: bytes(&self.headroom).unwrap_or(usual) + bytes(&self.extra_headroom).unwrap_or(0),
        }
    }
}

impl Runtime {
    /// Changes settings by name, from text as it was typed. If one is refused, none changes.
    pub fn change_settings(&self, changes: &[(&str, &str)]) -> Result<()> {
        self.update_settings(|settings| {
            // What is wrong with the earlier settings is not this call's failure.
            tell_of_absent_devices(settings, || self.known_device_count());
            let mut changed = settings.clone();
            changes.iter().try_for_each(|(name, text)| changed.change(name, text))?;
            if let Some((setting, why)) = changed.drop_absent_devices(|| self.known_device_count()).first() {
                return Err(ErrorKind::InvalidArgument.because(format!("`{}`: {why}", setting.name)));
            }
            *settings = changed;
            Ok(())
        })
    }

    /// Changes the settings that are given.
    pub fn configure(&self, max_vram: Option<DeviceSizes>, headroom: Option<DeviceSizes>) {
        let _cannot_fail = self.update_settings(|settings| {
            max_vram.into_iter().for_each(|sizes| settings.max_vram = sizes);
            headroom.into_iter().for_each(|sizes| settings.headroom = sizes);
            Ok(())
        });
    }

    /// The change holds for present and future devices, and memory is reclaimed down to it.
    fn update_settings(&self, change: impl FnOnce(&mut Settings) -> Result<()>) -> Result<()> {
        let mut settings = self.settings.lock();
        change(&mut settings)?;
        for device in self.devices_in_use() {
            let arena = &mut device.lock().arena;
            arena.ledger.limits = settings.limits(device.index, arena.ledger.total, arena.is_unified);
        }
        let max_host = settings.max_host.inspect(|limit| self.host.set_limit(*limit));
        drop(settings);
        self.devices_in_use().for_each(|device| device.lock().settle_shortfall(Requester::Api));
        if max_host.is_some() && self.host.excess() > 0 {
            self.free_host_memory(0);
        }
        Ok(())
    }

    /// Call once the program has started the driver. Each complaint is told once.
    pub(super) fn tell_of_bad_settings(&self, settings: &mut Settings) {
        settings.complaints.drain(..).for_each(os::tell_user);
        tell_of_absent_devices(settings, || self.driver.device_count().ok());
    }

    /// CUDA does not say until the program has started it. HIP would start itself to answer.
    fn known_device_count(&self) -> Option<usize> {
        let may_ask = self.driver.backend == Backend::Cuda || self.is_in_use();
        may_ask.then(|| self.driver.device_count().ok())?
    }
}

fn tell_of_absent_devices(settings: &mut Settings, count: impl Fn() -> Option<usize>) {
    for (setting, why) in settings.drop_absent_devices(count) {
        os::tell_user(format_args!("a size in {} has no effect, as {why}", setting.label()));
    }
}
