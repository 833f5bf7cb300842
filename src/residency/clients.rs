//! What reclaim asks of those who hold memory. They answer, and never decide who gives way.

use std::ops::Range;

use super::owners::OwnerId;
use super::table::Residency;
use crate::timeline::{Marks, QueueId};

/// Memory whose bytes are not needed. Its holder keeps the books on it, since it changes hands too often for the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spare {
    /// The free pages of the heaps.
    Heaps,
    /// The idle pages of malloc graphs that are between passes.
    GraphsAtRest,
    GraphsInPass,
    /// The slots through which an owner streams, as far as nothing is held in them.
    Ring(OwnerId),
    /// The extents that an owner has leased out. Giving them up frees nothing, but lets them be evicted.
    Leases(OwnerId),
    /// Free host pages.
    OnHost,
}

/// Who wants the memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Asker {
    /// What was freed on this queue is the best to give up, since the asker need not wait for it.
    pub queue: Option<QueueId>,
    /// The malloc graph that is placing a block, which must keep its own pages.
    pub graph: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// Something of the program's wanted the room.
    Pressure,
    /// Another program, or a lower cap, took the room, and may give it back.
    Outside,
    /// Nothing wanted the room.
    Rest,
}

/// An extent that has been evicted.
pub struct Loss {
    pub owner: OwnerId,
    pub addresses: Range<usize>,
    pub cause: Cause,
}

/// The memory of those who are not owners, in bytes. That of the heaps includes what has spilled.
pub struct Holdings {
    pub heaps: usize,
    pub graphs: usize,
}

pub trait Clients {
    /// How many bytes `give_up` could move.
    fn spare(&self, residency: &Residency, kind: Spare, asker: Asker) -> usize;

    /// Moves at least `bytes` to the pool if it can, and says how many it moved.
    fn give_up(&mut self, residency: &mut Residency, kind: Spare, asker: Asker, bytes: usize) -> usize;

    fn note_loss(&mut self, loss: Loss);

    /// The frees of less than a page that `queue` cannot use until they are done.
    fn pending_frees(&self, queue: Option<QueueId>) -> Marks;

    fn holdings(&self) -> Holdings;

    /// What an owner holds besides its extents.
    fn ring_bytes(&self, owner: OwnerId) -> usize;

    /// Called each time the lock is taken, to bring in what threads have kept to themselves without it.
    fn gather(&mut self, residency: &mut Residency);

    /// Called after memory may have changed hands.
    fn note_change(&mut self, residency: &Residency);
}
