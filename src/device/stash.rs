//! A few blocks that each stream frees and allocates again without the device's lock, while threads compete for it.
//!
//! A stashed block is in no other table. Whoever takes the device's lock first empties every stash, unless it is a
//! warm allocation or free. So nothing else needs to know of them.

use std::sync::atomic::{AtomicU64, Ordering};

use smallvec::SmallVec;

use crate::clients::heap::OrderedBlock;
use crate::poison;
use crate::sync::BriefMutex;
use crate::timeline::QueueId;

const MOST_BLOCKS: usize = 16;
/// Later queues always take the device's lock.
const MOST_QUEUES: usize = u64::BITS as usize;

#[derive(Clone, Copy)]
pub(super) struct Stashed {
    pub address: usize,
    pub size: usize,
    pub block: OrderedBlock,
    pub is_live: bool,
}

#[derive(Default)]
pub(super) struct Stash {
    /// The timeline's count when it was filled. A thread that remembers another may mean another stream by this queue.
    closings: u64,
    pub blocks: SmallVec<[Stashed; MOST_BLOCKS]>,
    pub allocations: u64,
    pub frees: u64,
}

/// On cache lines of its own.
#[repr(align(128))]
struct Slot(BriefMutex<Stash>);

#[repr(align(128))]
pub(super) struct Stashes {
    /// A bit for each queue whose stash has blocks. It changes only under the device's lock.
    in_use: AtomicU64,
    slots: Box<[Slot]>,
}

impl Stashes {
    pub fn new() -> Self {
        Self { in_use: AtomicU64::new(0), slots: (0..MOST_QUEUES).map(|_| Slot(BriefMutex::default())).collect() }
    }

    #[inline(always)]
    pub fn are_in_use(&self) -> bool {
        self.in_use.load(Ordering::Relaxed) != 0
    }

    fn with<T>(&self, queue: QueueId, closings: u64, work: impl FnOnce(&mut Stash) -> Option<T>) -> Option<T> {
        let mut stash = self.slots.get(queue.index())?.0.lock();
        poison::check();
        if stash.closings == closings { work(&mut stash) } else { None }
    }

    /// Gives the address of a free block of exactly this size.
    #[inline(never)]
    pub fn allocate(&self, queue: QueueId, closings: u64, size: usize) -> Option<usize> {
        self.with(queue, closings, |stash| {
            let found = stash.blocks.iter_mut().rfind(|block| !block.is_live && block.size == size)?;
            (found.is_live, stash.allocations) = (true, stash.allocations + 1);
            Some(found.address)
        })
    }

    /// Says whether the block was this stash's.
    #[inline(never)]
    pub fn free(&self, queue: QueueId, closings: u64, address: usize) -> bool {
        let freed = self.with(queue, closings, |stash| {
            stash.blocks.iter_mut().rfind(|block| block.is_live && block.address == address)?.is_live = false;
            stash.frees += 1;
            Some(())
        });
        freed.is_some()
    }

    /// Keeps a freed block, and gives the free one that there is no longer room for. Call it under the device's lock.
    pub fn keep(&self, queue: QueueId, closings: u64, freed: Stashed) -> Option<Stashed> {
        let Some(mut stash) = self.slots.get(queue.index()).map(|slot| slot.0.lock()) else { return Some(freed) };
        if stash.blocks.is_empty() {
            self.in_use.fetch_or(1 << queue.index(), Ordering::Relaxed);
            stash.closings = closings;
        }
        let oldest = match stash.blocks.iter().position(|block| !block.is_live) {
            _ if stash.blocks.len() < MOST_BLOCKS => None,
            Some(index) => Some(stash.blocks.remove(index)),
            None => return Some(freed),
        };
        stash.blocks.push(freed);
        oldest
    }

    /// Call it under the device's lock.
    pub fn empty(&self) -> impl Iterator<Item = (QueueId, Stash)> {
        let in_use = self.in_use.swap(0, Ordering::Relaxed);
        let indices = (0..MOST_QUEUES).filter(move |index| in_use >> index & 1 == 1);
        indices.map(|index| (QueueId::at(index), std::mem::take(&mut *self.slots[index].0.lock())))
    }
}
