//! Host memory for an allocation that the device has no room for, and making room on the host.

use super::Runtime;
use super::allocate::Provided;
use super::allocations::Source;
use super::device::{Locked, State};
use super::reclaim::{Failure, Requester};
use crate::arena::QueueId;
use crate::driver::Context;
use crate::heap::PlainBlock;
use crate::os;

#[derive(Clone, Copy)]
pub(super) enum Owner {
    /// For `cuMemAlloc`.
    Context(Context),
    Queue(QueueId),
}

impl Runtime {
    /// `from_device` is told whether to spare the headroom, which comes after the host but before a refusal.
    #[inline]
    pub(super) fn or_spill(
        &self,
        state: &mut Locked,
        (size, owner): (usize, Owner),
        from_device: impl Fn(&mut Locked, bool) -> Provided,
    ) -> Provided {
        let spills = state.device.spills && state.device.serves;
        match from_device(state, spills) {
            Err(Failure::NoRoom) if spills => {
                self.spill(state, size, owner).or_else(|failure| from_device(state, false).or(Err(failure)))
            }
            provided => provided,
        }
    }

    #[cold]
    fn spill(&self, state: &mut Locked, size: usize, owner: Owner) -> Provided {
        if size > state.arena.ledger.budget().saturating_add(self.host.limit()) {
            return Err(Failure::NoRoom);
        }
        let queue = if let Owner::Queue(queue) = owner { Some(queue) } else { None };
        let provided = state.keeping_queue(queue, |state| match state.spill(size, owner, queue) {
            Err(Failure::NoHostRoom(shortage)) => {
                state.unlocked(|| self.free_host_memory(shortage.wanted));
                state.spill(size, owner, queue)
            }
            provided => provided,
        });
        match provided {
            Ok(_) if state.counters.spills == 0 => os::tell_user(format_args!(
                "device {} is full, so allocations now spill to host memory, which is much slower",
                state.device.index
            )),
            // The program expects to hear "out of memory", whatever the driver has against host pages.
            Err(Failure::Driver(error) | Failure::NotReady(error)) => {
                os::tell_user_once!("this driver cannot spill to host memory: {error}");
                return Err(Failure::NoRoom);
            }
            _ => {}
        }
        state.note_pool_growth();
        state.counters.spills += u64::from(provided.is_ok());
        provided
    }

    /// Gives up what only makes things faster, until `wanted` more bytes fit. It may wait for the whole device.
    pub(super) fn free_host_memory(&self, wanted: usize) {
        self.devices_in_use().for_each(|device| self.release_idle_host_memory(&mut device.lock()));
        self.transfers.unlock_files(wanted);
    }

    pub(super) fn release_idle_host_memory(&self, state: &mut Locked) {
        let State { arena, plain, ordered, saved_pages, .. } = &mut **state;
        plain.spill.trim(arena);
        ordered.spill.trim(arena);
        arena.release_pool_keeping(0);
        if let Some(unused) = saved_pages.take_if(|_| !arena.is_asleep()) {
            state.unlocked(|| drop(unused));
        }
    }
}

impl Locked<'_> {
    fn spill(&mut self, size: usize, owner: Owner, queue: Option<QueueId>) -> Provided {
        let requester = Requester::Hook { queue, graph: None };
        // A request that cannot fit whole has taken nothing so far.
        if size >= self.arena.large_page() {
            self.reclaim_towards(requester, size);
        }
        self.persist(requester, |State { arena, plain, ordered, .. }, claim| match owner {
            Owner::Context(context) => {
                let (block, address) = plain.spill.provide(arena, size, claim)?;
                Ok((address, Source::Plain(PlainBlock::Spilled(block), context)))
            }
            Owner::Queue(queue) => {
                let (block, address) = ordered.provide_spilled(arena, size, claim)?;
                Ok((address, Source::Ordered(block, queue)))
            }
        })
    }
}
