//! What any call that passes the gate needs.

use std::ops::Range;

use crate::device::Devices;
use crate::driver::Code;
use crate::residency::Requester;
use crate::size::MIB;

const FIRST_OFFER: usize = 64 * MIB;

/// Makes a call while no page moves.
#[inline(always)]
pub fn pass(devices: &Devices, call: impl FnOnce() -> Code) -> Code {
    devices.pass().map_or_else(|error| error.code, |_pass| call())
}

/// For a call in which the driver takes memory of its own, such as a module's. The program's pages make way for it.
#[inline(always)]
pub fn with_room(devices: &Devices, call: impl Fn() -> Code) -> Code {
    match call() {
        Code::OUT_OF_MEMORY => make_way(devices, &call),
        code => code,
    }
}

/// The driver does not say how much it wants.
#[cold]
fn make_way(devices: &Devices, call: &dyn Fn() -> Code) -> Code {
    let Some((_, device)) = devices.current() else { return Code::OUT_OF_MEMORY };
    let budget = device.lock().residency.budget();
    let mut offers = std::iter::successors(Some(FIRST_OFFER), |offer| (*offer < budget).then(|| budget.min(2 * offer)));
    let retry = |offer| {
        let mut state = device.lock();
        let (held, room) = (state.residency.arena.ledger.held(), state.residency.room().soft);
        state.reclaim_towards(Requester::UNORDERED_HOOK, offer);
        let has_freed = state.residency.arena.ledger.held() < held || state.residency.arena.ledger.room().soft > room;
        drop(state);
        has_freed.then(call).filter(|code| *code != Code::OUT_OF_MEMORY)
    };
    offers.find_map(retry).unwrap_or(Code::OUT_OF_MEMORY)
}

/// Call before something that does not pass the gate is given a range. Its pages come to the device if they can, and
/// never move again.
pub fn expose(devices: &Devices, range: Range<usize>) {
    // A range from zero stands for all of the host's memory, on demand.
    devices.locked().filter(|_| range.start > 0).for_each(|mut state| _ = state.fix(range.clone(), true));
}
