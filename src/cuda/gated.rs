//! What any call that passes the gate needs.

use std::ops::Range;

use crate::device::Devices;
use crate::driver::Code;

/// Makes a call while no page moves.
#[inline(always)]
pub fn pass(devices: &Devices, call: impl FnOnce() -> Code) -> Code {
    devices.pass().map_or_else(|error| error.code, |_pass| call())
}

/// Call before something that does not pass the gate is given a range. Its pages come to the device if they can, and
/// never move again.
pub fn expose(devices: &Devices, range: Range<usize>) {
    // A range from zero stands for all of the host's memory, on demand.
    devices.locked().filter(|_| range.start > 0).for_each(|mut state| _ = state.fix(range.clone(), true));
}
