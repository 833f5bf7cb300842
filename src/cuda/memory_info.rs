//! The driver's figures for a device's memory, corrected for what vramp holds.

use crate::device::{Device, Devices};
use crate::driver::{MemoryInfo, Ordinal};

/// What `cuMemGetInfo` reports for the current context, given the driver's own figures.
pub fn of_current(devices: &Devices, actual: MemoryInfo) -> MemoryInfo {
    devices.current().map_or(actual, |(_, device)| of_device(devices, device.profile.ordinal, actual))
}

/// Likewise for any device, from the driver's figures or from NVML's, whose total is a little larger.
pub fn of_device(devices: &Devices, ordinal: Ordinal, actual: MemoryInfo) -> MemoryInfo {
    let Some(mut state) = devices.with_ordinal(ordinal).map(Device::lock) else {
        return actual.within(cap(devices, ordinal, actual.total));
    };
    let (free, seat) = (state.residency.arena.free_memory(actual), state.residency.seat().cloned());
    let foreign = actual.total.saturating_sub(free + state.residency.arena.ledger.held());
    let lent = seat.map_or(0, |seat| state.unlocked(|| seat.held_by_neighbours(foreign)));
    let (ledger, idle) = (&state.residency.arena.ledger, state.idle_bytes());
    // Idle memory above a cap that was lowered is not free.
    let under_cap = (ledger.budget() + idle).saturating_sub(ledger.held());
    let (free, spilled) = (under_cap.min(free + idle + lent), state.clients.blocks.spilled_bytes(&state.residency));
    // Memory that comes back by itself is counted where it will be.
    let napping = if state.residency.is_napping() { state.residency.sleeping_bytes() } else { 0 };
    let returning = free.min(napping + if state.residency.seat().is_some() { spilled } else { 0 });
    // PyTorch asserts that what it has allocated and what is free add up to no more than the total.
    let total = actual.within(ledger.limits.cap).total + spilled + napping - returning;
    MemoryInfo { free: (free - returning).min(total), total }
}

/// What `cuDeviceTotalMem` reports, given the driver's own figure.
pub fn total(devices: &Devices, ordinal: Ordinal, actual: usize) -> usize {
    cap(devices, ordinal, actual).map_or(actual, |cap| cap.min(actual))
}

fn cap(devices: &Devices, ordinal: Ordinal, total: usize) -> Option<usize> {
    let mut settings = devices.settings.lock();
    settings.tell_of_mistakes(|| devices.driver.device_count().ok());
    settings.cap(usize::try_from(ordinal.0).ok()?, total)
}
