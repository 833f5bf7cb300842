//! Peer access between contexts.

use crate::device::{Devices, Peering};
use crate::driver::{Code, Context};
use crate::residency::State;

/// Call once the driver has enabled or disabled the current context's access to `owner`.
pub fn note_access(devices: &Devices, owner: Context, is_enabled: bool) -> Code {
    let parties = || {
        let (accessor, accessor_device) = (devices.driver.current_context()?, devices.driver.current_device().ok()?);
        Some((Peering { accessor, accessor_device, owner }, devices.of_context(owner).ok()?))
    };
    let Some((peering, device)) = parties().or_else(parties) else { return Code::UNKNOWN };
    let State { residency, clients } = &mut *device.lock();
    clients.peerings.set(residency, peering, is_enabled).map_or_else(|error| error.code, |()| Code::SUCCESS)
}
