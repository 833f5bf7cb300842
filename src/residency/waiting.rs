//! Waiting for queued work, or for another thread, with the lock let go.

use std::time::{Duration, Instant};

use serde_json::json;

use super::clients::Clients;
use super::lock::Locked;
use crate::timeline::{Marks, Progress};
use crate::{os, sync};

pub const LONG_WAIT: Duration = Duration::from_secs(30);
/// The later work may be waiting for this very thread.
const WAIT_BEHIND_LATER_WORK: Duration = Duration::from_secs(3);
/// There is no event to wait for, but a driver call that has failed may work the next time.
const WAIT_FOR_UNKNOWN: Duration = Duration::from_millis(50);
const EVENT_LATENCY: Duration = Duration::from_micros(500);
/// A shorter wait is only an event's latency.
const SHORTEST_STALL: Duration = Duration::from_micros(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    /// For a wait that can be given up at no harm.
    Limited,
    /// Likewise, but it waits as long for a late event as for an exact one.
    Long,
    Endless,
}

impl Patience {
    fn limit(self, progress: Progress) -> Duration {
        match (self, progress) {
            (_, Progress::Unknown) => WAIT_FOR_UNKNOWN,
            (Self::Endless, _) => Duration::MAX,
            (Self::Limited, Progress::RunningBehindLaterWork) => WAIT_BEHIND_LATER_WORK,
            _ => LONG_WAIT,
        }
    }
}

impl<C: Clients> Locked<'_, C> {
    /// Polls until the marks are done, and says whether they are. Even an endless wait gives up on marks that can get
    /// no event, as during a capture.
    pub fn wait(&mut self, marks: &Marks, patience: Patience) -> bool {
        if self.residency.timeline.all_precede(marks, None) {
            return true;
        }
        let start = Instant::now();
        loop {
            let (progress, waited) = (self.residency.timeline.progress(marks), start.elapsed());
            if progress == Progress::Done {
                if let Some(trace) = self.residency.trace.filter(|_| waited > SHORTEST_STALL) {
                    trace.span("stall", "wait for queued work", start, json!({}));
                }
                return true;
            }
            if waited > patience.limit(progress) {
                tracing::warn!(?waited, "gave up waiting for queued work that uses freed memory");
                return false;
            }
            if waited > LONG_WAIT {
                os::tell_user_once!(
                    "a call has waited {} s for queued GPU work that still uses the memory it needs, and goes on \
                     waiting; if that work waits for the calling thread, synchronise before asking for memory",
                    LONG_WAIT.as_secs()
                );
            }
            self.pause(waited);
        }
    }

    /// Polls until another thread has done something, and says whether it did within the limit.
    pub fn wait_until(&mut self, limit: Duration, is_done: impl Fn(&Self) -> bool) -> bool {
        let start = Instant::now();
        while !is_done(self) {
            if sync::has_passed(start, limit) {
                return false;
            }
            self.pause(start.elapsed());
        }
        true
    }

    pub(super) fn pause(&mut self, waited: Duration) {
        // A sleep overshoots by tens of microseconds, which would dominate a short wait.
        self.unlocked(|| match waited.as_micros() {
            ..200 => sync::yield_now(),
            _ => sync::sleep((waited / 16).min(Duration::from_millis(1))),
        });
    }

    /// Waits for memory that has been given up, and returns it to the driver. What is late goes back later.
    pub fn return_memory(&mut self, last_use: &Marks) {
        self.wait(last_use, Patience::Limited);
        self.residency.release_pool();
        self.note_change();
    }

    /// Returns given-up memory without waiting for the program's work. An event just recorded on an idle stream
    /// still takes a moment to complete, so it gets that long.
    pub fn return_finished_memory(&mut self) {
        let (pending, start) = (self.residency.retired_marks(), Instant::now());
        while self.residency.timeline.progress(&pending) != Progress::Done && start.elapsed() < EVENT_LATENCY {
            self.unlocked(sync::yield_now);
        }
        self.residency.release_pool();
    }
}
