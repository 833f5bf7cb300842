//! Host memory for an allocation that the device has no room for.

use super::answer::Provided;
use crate::clients::heap::PlainBlock;
use crate::device::{Devices, Locked, Source};
use crate::driver::Context;
use crate::os;
use crate::residency::{Asker, Failure, Requester, State};
use crate::timeline::QueueId;

#[derive(Clone, Copy)]
pub(super) enum Holder {
    /// For `cuMemAlloc`.
    Context(Context),
    Queue(QueueId),
}

/// `from_device` is told whether to spare the headroom, which comes after the host but before a refusal.
#[inline]
pub(super) fn or_spill(
    devices: &Devices,
    state: &mut Locked,
    (size, holder): (usize, Holder),
    from_device: impl Fn(&mut Locked, bool) -> Provided,
) -> Provided {
    let spills = state.clients.profile.spills && state.clients.profile.serves;
    match from_device(state, spills) {
        Err(Failure::NoRoom) if spills => {
            spill(devices, state, size, holder).or_else(|failure| from_device(state, false).or(Err(failure)))
        }
        provided => provided,
    }
}

#[cold]
fn spill(devices: &Devices, state: &mut Locked, size: usize, holder: Holder) -> Provided {
    if size > state.residency.budget().saturating_add(devices.host.budget.limit()) {
        return Err(Failure::NoRoom);
    }
    let queue = if let Holder::Queue(queue) = holder { Some(queue) } else { None };
    let provided = state.keeping_queue(queue, |state| match provide(state, size, holder, queue) {
        Err(Failure::NoHostRoom(shortage)) => {
            state.unlocked(|| devices.free_host_memory(shortage.wanted));
            provide(state, size, holder, queue)
        }
        provided => provided,
    });
    match provided {
        Ok(_) if state.clients.blocks.counters.spills == 0 => os::tell_user(format_args!(
            "device {} is full, so allocations now spill to host memory, which is much slower",
            state.clients.profile.index
        )),
        // The program expects to hear "out of memory", whatever the driver has against host pages.
        Err(Failure::Driver(error) | Failure::NotReady(error)) => {
            os::tell_user_once!("this driver cannot spill to host memory: {error}");
            return Err(Failure::NoRoom);
        }
        _ => {}
    }
    state.clients.blocks.note_pool_growth();
    state.clients.blocks.counters.spills += u64::from(provided.is_ok());
    provided
}

fn provide(state: &mut Locked, size: usize, holder: Holder, queue: Option<QueueId>) -> Provided {
    let requester = Requester::Hook { asker: Asker { queue, graph: None }, can_follow: false };
    // A request that cannot fit whole has taken nothing so far.
    if size >= state.residency.arena.large_page() {
        state.reclaim_towards(requester, size);
    }
    state.persist(requester, |state, claim| {
        let State { residency, clients } = &mut **state;
        match holder {
            Holder::Context(context) => {
                let (block, address) = clients.blocks.plain.spill.provide(residency, size, claim)?;
                Ok((address, Source::Plain(PlainBlock::Spilled(block), context)))
            }
            Holder::Queue(queue) => {
                let (block, address) = clients.blocks.ordered.provide_spilled(residency, size, claim)?;
                Ok((address, Source::Ordered(block, queue)))
            }
        }
    })
}
