//! Points in the work of a device's streams.

use std::num::NonZeroU32;

use smallvec::SmallVec;

use crate::index::Index;
use crate::sync::ThreadToken;

/// A stream's number on the timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueId(Index);

impl QueueId {
    #[inline(always)]
    pub fn at(index: usize) -> Self {
        Self(Index::new(index))
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        self.0.get()
    }
}

/// A thread at work on a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lane {
    pub thread: ThreadToken,
    pub queue: QueueId,
}

/// Tells one capture from the others on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CaptureId(NonZeroU32);

impl CaptureId {
    /// Stands for all the captures that share their memory.
    pub const EVERY: Self = Self(NonZeroU32::MAX);
    pub(super) const FIRST: Self = Self(NonZeroU32::MIN);

    pub(super) fn next(self) -> Self {
        self.0.checked_add(1).map_or(Self::FIRST, Self)
    }
}

/// A point in one queue's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    pub queue: QueueId,
    pub epoch: u64,
}

/// The latest mark of each of several queues.
#[derive(Clone, Debug, Default)]
pub struct Marks(SmallVec<[Mark; 1]>);

impl Marks {
    pub fn add(&mut self, mark: Mark) {
        match self.0.iter_mut().find(|held| held.queue == mark.queue) {
            Some(held) => held.epoch = held.epoch.max(mark.epoch),
            None => self.0.push(mark),
        }
    }

    pub fn merge(&mut self, other: &Marks) {
        other.iter().for_each(|mark| self.add(mark));
    }

    pub fn iter(&self) -> impl Iterator<Item = Mark> + '_ {
        self.0.iter().copied()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromIterator<Mark> for Marks {
    fn from_iter<I: IntoIterator<Item = Mark>>(marks: I) -> Self {
        let mut all = Self::default();
        marks.into_iter().for_each(|mark| all.add(mark));
        all
    }
}

/// How near some marks are to done, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    Done,
    Running,
    /// The event also covers work queued after the mark, which may itself be waiting for the caller.
    RunningBehindLaterWork,
    /// No event can be recorded or read now: a capture is under way, or the driver is failing.
    Unknown,
}
