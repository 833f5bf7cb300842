//! One stream's epochs, and the events that end them.

use std::collections::VecDeque;

use super::drain::{Drain, Synchronisers};
use super::marks::Progress;
use crate::driver::{Driver, DriverResult, Event, Stream, StreamKey};

/// A queue with this many unfinished events is polled, then thinned.
const MOST_CHECKPOINTS: usize = 512;

#[derive(Clone, Copy)]
pub(super) struct Checkpoint {
    epoch: u64,
    pub event: Event,
    is_late: bool,
}

impl Checkpoint {
    /// Whether the event follows the marks of this epoch with no other work in between.
    pub fn is_exact_for(&self, epoch: u64) -> bool {
        !self.is_late && self.epoch == epoch
    }
}

#[derive(Default)]
pub(super) struct Queue {
    pub key: StreamKey,
    /// False once the stream is gone. The slot is reused when its work is done, and its epochs carry on.
    pub is_open: bool,
    /// Threads that hold its id while they wait with the lock let go.
    pub waiters: usize,
    pub epoch: u64,
    pub done: u64,
    /// Whether the current epoch has been marked, so that an event is owed.
    pub is_owed: bool,
    checkpoints: VecDeque<Checkpoint>,
    spare_events: Vec<Event>,
    drain: Option<Drain>,
}

impl Queue {
    pub fn new() -> Self {
        Self { epoch: 1, ..Self::default() }
    }

    pub fn reopen(&mut self, driver: &Driver, key: StreamKey) {
        if self.key.context != key.context {
            self.spare_events.drain(..).for_each(|event| _ = driver.destroy_event(event));
        }
        (self.key, self.is_open) = (key, true);
    }

    /// Its context is gone, with all its work and its events.
    pub fn abandon(&mut self) {
        *self = Self { waiters: self.waiters, done: self.epoch, epoch: self.epoch + 1, ..Self::default() };
    }

    pub fn latest_marked(&self) -> u64 {
        self.epoch - u64::from(!self.is_owed)
    }

    pub fn is_idle(&self) -> bool {
        !self.is_owed && self.checkpoints.is_empty() && self.drain.is_none() && self.waiters == 0
    }

    pub fn is_draining(&self) -> bool {
        self.drain.as_ref().is_some_and(|drain| drain.outcome().is_none())
    }

    /// The first event that comes after the marks of an epoch.
    pub fn covering(&self, epoch: u64) -> Option<Checkpoint> {
        self.checkpoints.get(self.checkpoints.partition_point(|checkpoint| checkpoint.epoch < epoch)).copied()
    }

    /// Ends the epoch with an event on `stream`, or on the whole context for `None`.
    pub fn seal(&mut self, driver: &Driver, stream: Option<Stream>, is_late: bool) -> DriverResult {
        if self.checkpoints.len() >= MOST_CHECKPOINTS {
            let _ = self.poll(driver);
            self.thin();
        }
        let context = self.key.context;
        driver.within(context, || {
            let event = self.spare_events.pop().map_or_else(|| driver.create_event(), Ok)?;
            match stream {
                Some(stream) => driver.record_event(event, stream),
                None => driver.record_context(event, context),
            }
            .inspect_err(|_| self.spare_events.push(event))?;
            self.checkpoints.push_back(Checkpoint { epoch: self.epoch, event, is_late });
            (self.epoch, self.is_owed) = (self.epoch + 1, false);
            Ok(())
        })
    }

    /// Ends the epoch with a drain, unless one is under way.
    pub fn seal_by_draining(&mut self, driver: &'static Driver, synchronisers: &Synchronisers) {
        if self.drain.is_none() {
            self.drain = Some(Drain::start(driver, self.key.context, self.epoch, synchronisers));
            (self.epoch, self.is_owed) = (self.epoch + 1, false);
        }
    }

    /// Drops every second event of a long queue. Their marks finish with the next one instead.
    fn thin(&mut self) {
        let mut behind = self.checkpoints.len();
        if behind > MOST_CHECKPOINTS / 2 {
            self.checkpoints.retain(|checkpoint| {
                behind -= 1;
                let keep = behind.is_multiple_of(2);
                self.spare_events.extend((!keep).then_some(checkpoint.event));
                keep
            });
        }
    }

    pub fn progress(&mut self, driver: &Driver, epoch: u64) -> Progress {
        let (was_draining, is_readable) = (self.drain.is_some(), self.poll(driver));
        match self.covering(epoch) {
            _ if epoch <= self.done => Progress::Done,
            _ if !is_readable => Progress::Unknown,
            Some(checkpoint) if checkpoint.is_exact_for(epoch) => Progress::Running,
            None if !was_draining => Progress::Unknown,
            _ => Progress::RunningBehindLaterWork,
        }
    }

    /// Takes in what has finished, and says whether the driver answered.
    pub fn poll(&mut self, driver: &Driver) -> bool {
        if let Some(drain) = self.drain.take_if(|drain| drain.outcome().is_some()) {
            if drain.outcome() == Some(false) {
                self.is_owed = true;
                return false;
            }
            self.done = self.done.max(drain.epoch);
        }
        // Always relaxed: a capture on another device forbids the query too.
        let complete = if self.checkpoints.is_empty() { Ok(0) } else { driver.relaxed(|| self.count_complete(driver)) };
        for checkpoint in self.checkpoints.drain(..complete.unwrap_or(0)) {
            self.done = self.done.max(checkpoint.epoch);
            self.spare_events.push(checkpoint.event);
        }
        complete.is_ok()
    }

    /// Events complete in order and a query is dear, so it tries the newest and then bisects.
    fn count_complete(&self, driver: &Driver) -> DriverResult<usize> {
        let (mut complete, mut unsure_end) = (0, self.checkpoints.len());
        let mut probe = unsure_end - 1;
        while complete < unsure_end {
            if driver.event_is_complete(self.checkpoints[probe].event)? {
                complete = probe + 1;
            } else {
                unsure_end = probe;
            }
            probe = complete.midpoint(unsure_end);
        }
        Ok(complete)
    }
}
