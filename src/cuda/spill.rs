//! Host memory for an allocation that the device has no room for.

use crate::device::{Devices, Locked};
use crate::residency::{Asker, Claim, Failure, Need, Requester};
use crate::timeline::QueueId;
use crate::{gate, os};

/// One of the tries that an allocation gets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Terms {
    /// The host comes next, so the headroom is spared.
    BeforeSpill,
    Spill,
    LastChance,
}

impl Terms {
    pub fn persist<T>(
        self,
        state: &mut Locked,
        requester: Requester,
        mut attempt: impl FnMut(&mut Locked, Claim) -> Result<T, Need>,
    ) -> Result<T, Failure> {
        let may_spill = self == Self::Spill;
        state.persist_within(requester, self != Self::LastChance, |state, claim| {
            attempt(state, Claim { may_spill, ..claim })
        })
    }
}

#[inline]
pub(super) fn or_spill<T>(
    devices: &Devices,
    state: &mut Locked,
    (size, queue): (usize, Option<QueueId>),
    provide: impl Fn(&mut Locked, Terms) -> Result<T, Failure>,
) -> Result<T, Failure> {
    if !state.residency.paging.is_on {
        return provide(state, Terms::LastChance);
    }
    match provide(state, Terms::BeforeSpill) {
        Err(Failure::NoRoom) => spill(devices, state, (size, queue), &provide)
            .or_else(|failure| provide(state, Terms::LastChance).or(Err(failure))),
        provided => provided,
    }
}

#[cold]
fn spill<T>(
    devices: &Devices,
    state: &mut Locked,
    (size, queue): (usize, Option<QueueId>),
    provide: &impl Fn(&mut Locked, Terms) -> Result<T, Failure>,
) -> Result<T, Failure> {
    if size > state.residency.budget().saturating_add(devices.host.budget.limit()) {
        return Err(Failure::NoRoom);
    }
    // A request that cannot fit whole has taken nothing so far.
    if state.residency.movable_page().is_some_and(|page| size > page) {
        let _ = state.reclaim_within(
            Requester::Hook { asker: Asker { queue, graph: None }, can_follow: false },
            true,
            size,
        );
    }
    let provided = match provide(state, Terms::Spill) {
        Err(Failure::NoHostRoom(shortage)) => {
            state.unlocked(|| devices.free_host_memory(shortage.wanted));
            provide(state, Terms::Spill)
        }
        provided => provided,
    };
    match provided {
        Ok(_) => tell_of_spill(devices, state),
        // The program expects to hear "out of memory", whatever the driver has against host pages.
        Err(Failure::Driver(error) | Failure::NotReady(error)) => {
            os::tell_user_once!("this driver cannot spill to host memory: {error}");
            return Err(Failure::NoRoom);
        }
        _ => {}
    }
    state.clients.blocks.counters.spills += u64::from(provided.is_ok());
    provided
}

/// Does nothing after the first time.
pub(super) fn tell_of_spill(devices: &Devices, state: &mut Locked) {
    if std::mem::replace(&mut state.residency.paging.has_told, true) {
        return;
    }
    if devices.driver.is_hip() {
        gate::note_bypass(|| "vramp cannot see HIP's launches".into());
    } else if !devices.driver.describes_kernels() {
        gate::note_bypass(|| {
            "this driver cannot describe a kernel's arguments, as those for CUDA 12.4 and later do".into()
        });
    }
    let alone = if state.residency.seat().is_some() { " and no other program gives way" } else { "" };
    let start = format!("device {} is full{alone}, so memory now spills to the host", state.clients.profile.index);
    match gate::look_for_bypass() {
        None => os::tell_user(format_args!(
            "{start}. Pages come back as kernels need them, so expect each pass to take longer: for every GiB that \
             does not fit, about 25 ms if it is only read and 50 to 120 ms if it is written, and twice that on PCIe 4"
        )),
        Some(why) => {
            gate::tell_of_bypass(format_args!("{start}. It stays there, which can be many times slower, since {why}"))
        }
    }
}
