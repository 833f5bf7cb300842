//! Makes room for the memory that the driver takes for itself.

use crate::device::Devices;
use crate::driver::{Code, Context, Ordinal};
use crate::residency::Requester;
use crate::size::MIB;
use crate::turns::Taker;

const FIRST_OFFER: usize = 64 * MIB;
/// What neighbours are asked for at a time.
const OFFER_FOR_A_CONTEXT: usize = 256 * MIB;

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

struct NewContext<Start> {
    start: Start,
    outcome: (Code, Context),
}

impl<Start: Fn() -> (Code, Context)> Taker for NewContext<Start> {
    fn lack(&mut self) -> usize {
        self.outcome = (self.start)();
        if self.outcome.0 == Code::OUT_OF_MEMORY { OFFER_FOR_A_CONTEXT } else { 0 }
    }
}

/// For a call that makes a context. The programs that take turns make way for it.
pub(super) fn with_room_for_context(
    devices: &Devices,
    ordinal: Ordinal,
    start: impl Fn() -> (Code, Context),
) -> (Code, Context) {
    let mut context = NewContext { outcome: start(), start };
    if let Some(seat) = (context.outcome.0 == Code::OUT_OF_MEMORY).then(|| devices.seat(ordinal)).flatten() {
        let taking = seat.begin_taking();
        // They must be able to ask, or they would take the room back.
        devices.start_watching();
        taking.obtain(&mut context);
    }
    context.outcome
}
