//! Looking out for memory that other programs take and give back, on the device and on the host.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Runtime;
use super::device::{Device, Locked, State};
use super::reclaim::Requester;
use crate::trace::Trace;

const TIME_BETWEEN_ROUNDS: Duration = Duration::from_millis(200);
const TIME_BETWEEN_LOOKS: Duration = Duration::from_millis(50);
const LONGEST_WAIT_AT_EXIT: Duration = Duration::from_secs(1);

pub(super) struct Watch {
    /// Starts a thread that calls `keep_watch`.
    starter: fn(),
    started: Once,
    must_stop: AtomicBool,
    /// Held for the length of a round, so that the exit can wait for it.
    round: Mutex<()>,
}

impl Default for Watch {
    fn default() -> Self {
        Self::with(|| ())
    }
}

impl Watch {
    fn with(starter: fn()) -> Self {
        Self { starter, started: Once::new(), must_stop: AtomicBool::new(false), round: Mutex::new(()) }
    }

    pub fn for_child(&self) -> Self {
        Self::with(self.starter)
    }

    pub fn start(&self) {
        self.started.call_once(self.starter);
    }
}

impl Runtime {
    /// `starter` is called when the first device is set up, and must have a thread call `keep_watch`.
    pub fn watched_by(self, starter: fn()) -> Self {
        Self { watch: Watch::with(starter), ..self }
    }

    pub fn keep_watch(&self) {
        loop {
            std::thread::sleep(TIME_BETWEEN_ROUNDS);
            let _round = self.watch.round.lock();
            if self.watch.must_stop.load(Ordering::SeqCst) {
                return;
            }
            self.look_around();
        }
    }

    /// Call before the driver shuts down.
    pub fn stop_watching(&self) {
        self.watch.must_stop.store(true, Ordering::SeqCst);
        drop(self.watch.round.try_lock_for(LONGEST_WAIT_AT_EXIT));
    }

    /// One round of the watch.
    pub fn look_around(&self) {
        for mut state in self.devices_in_use().map(Device::lock) {
            state.look(Requester::Background);
            let State { arena, plain, ordered, .. } = &mut *state;
            plain.spill.tidy(arena);
            ordered.spill.tidy(arena);
            arena.release_pool();
            state.refusals.tell(false);
            state.sharing.tell_of_unopened(false);
            state.trace_memory();
        }
        self.open_trace().into_iter().for_each(Trace::flush);
        if self.host.take_refusal() || self.host.excess() > 0 {
            self.free_host_memory(0);
        }
        self.report_drops();
    }
}

impl Locked<'_> {
    /// A pass over resident weights allocates nothing, so it would never notice that the headroom has gone.
    pub fn look_now_and_then(&mut self) {
        if self.last_look.elapsed() > TIME_BETWEEN_LOOKS {
            self.last_look = Instant::now();
            self.look(Requester::Api);
        }
    }

    fn look(&mut self, requester: Requester) {
        match usize::try_from(self.arena.room().soft) {
            Ok(room) => self.regions.regain(room),
            Err(_) => self.settle_shortfall(requester),
        }
    }
}
