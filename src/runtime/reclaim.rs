//! Meets the needs of the lower layers: waits for queued work, and takes memory back, cheapest first.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::device::{Locked, State};
use crate::arena::{Claim, HostShortage, Marks, Need, Progress, QueueId, Shortfall};
use crate::driver::DriverError;
use crate::graph::Ticket;
use crate::size::{Bytes, MIB};
use crate::sync;
use crate::weights::{Callbacks, PageOut, Reach, Region, Victims};

const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// The later work may be waiting for this very thread, which the bare driver would not have blocked.
const LONGEST_WAIT_BEHIND_LATER_WORK: Duration = Duration::from_secs(3);
const LONGEST_WAIT_FOR_UNKNOWN: Duration = Duration::from_millis(50);
const EVENT_LATENCY: Duration = Duration::from_micros(500);

const MOST_ROUNDS: usize = 256;
/// From this round on a request keeps the lock while it waits, so that other threads stop taking what it frees.
const ROUNDS_BEFORE_HOLDING: usize = 12;
/// What is released, a round at a time, to a driver that keeps answering "not ready".
const OFFERINGS: [usize; 5] = [64 * MIB, 128 * MIB, 256 * MIB, 512 * MIB, 1024 * MIB];

sync::per_thread!(static IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

pub(super) fn in_callback() -> bool {
    IN_CALLBACK.with(Cell::get)
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Requester {
    /// A hooked call, whose caller may hold locks that a callback needs.
    Hook {
        queue: Option<QueueId>,
        graph: Option<Ticket>,
    },
    Api,
    /// vramp's own thread, which runs none of the program's page-out callbacks.
    Background,
    /// It may take only from lower priorities, and it misses sooner than eat into the headroom.
    Fault {
        region: u64,
        end: usize,
    },
}

impl Requester {
    fn terms(self, shortfall: Shortfall) -> Shortfall {
        match self {
            Self::Fault { .. } => Shortfall { required: shortfall.wanted, ..shortfall },
            Self::Hook { .. } | Self::Api | Self::Background => shortfall,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Failure {
    NoRoom,
    NoHostRoom(HostShortage),
    Asleep,
    /// The memory is there, but the work that uses it did not end in time.
    Busy,
    Addresses(DriverError),
    NotReady(DriverError),
    Driver(DriverError),
    Callback {
        offset: usize,
    },
}

enum Reclaimed {
    Bytes(usize),
    /// Another thread got in the way, so it is worth trying again.
    Contended,
}

impl Locked<'_> {
    /// Tries `attempt` until it succeeds or nothing more can be done for it.
    pub fn persist<T>(
        &mut self,
        requester: Requester,
        attempt: impl FnMut(&mut State, Claim) -> Result<T, Need>,
    ) -> Result<T, Failure> {
        self.persist_within(requester, matches!(requester, Requester::Fault { .. }), attempt)
    }

    /// One that has somewhere else to go `spares_headroom`, and fails sooner than eat into it.
    pub fn persist_within<T>(
        &mut self,
        requester: Requester,
        spares_headroom: bool,
        mut attempt: impl FnMut(&mut State, Claim) -> Result<T, Need>,
    ) -> Result<T, Failure> {
        let queue = if let Requester::Hook { queue, .. } = requester { queue } else { None };
        let mut claim = Claim { queue, keep_headroom: true, can_wait: true, on_host: false };
        let (mut offerings, mut fragments_left) = (OFFERINGS.iter(), true);
        let maps_before = self.arena.counts.maps;
        let (mut round, mut patient) = (0, false);
        let result = loop {
            round += 1;
            let hold = round > ROUNDS_BEFORE_HOLDING;
            let is_fault = matches!(requester, Requester::Fault { .. });
            if self.arena.is_asleep() {
                break Err(Failure::Asleep);
            }
            match attempt(self, claim) {
                Ok(value) => break Ok(value),
                Err(_) if round >= MOST_ROUNDS => break Err(Failure::Busy),
                Err(Need::Completion(marks)) if self.wait_for(&marks, hold, patient) => {}
                Err(Need::Completion(_)) if claim.can_wait => claim.can_wait = false,
                Err(Need::Completion(_)) => break Err(Failure::Busy),
                Err(Need::Memory(shortfall)) => match self.reclaim(requester, requester.terms(shortfall)) {
                    Err(failure) => break Err(failure),
                    Ok(Reclaimed::Bytes(1..) | Reclaimed::Contended) => {}
                    Ok(_) if claim.keep_headroom && !spares_headroom => claim.keep_headroom = false,
                    Ok(_) if std::mem::take(&mut fragments_left) && self.wait_for_fragments(requester, claim, hold) => {
                    }
                    // With nothing else left, long work is likelier than work that waits for this thread.
                    Ok(_) if !(claim.can_wait || is_fault || patient) && self.is_behind_later_work() => {
                        (claim.can_wait, patient) = (true, true);
                    }
                    Ok(_) => break Err(if claim.can_wait { Failure::NoRoom } else { Failure::Busy }),
                },
                Err(Need::Readiness(error)) => match offerings.next().filter(|_| !self.mapping_is_stuck) {
                    Some(&bytes) if self.offer(requester, bytes, hold) => {}
                    _ => {
                        self.mapping_is_stuck |= offerings.len() + 1 < OFFERINGS.len();
                        break Err(Failure::NotReady(error));
                    }
                },
                Err(Need::HostMemory(shortage)) => break Err(Failure::NoHostRoom(shortage)),
                Err(Need::Addresses(error)) => break Err(Failure::Addresses(error)),
                Err(Need::Driver(error)) => break Err(Failure::Driver(error)),
            }
        };
        self.mapping_is_stuck &= result.is_err() || self.arena.counts.maps == maps_before;
        if self.arena.has_pooled_pages() {
            self.arena.release_pool();
        }
        self.trace_memory();
        result
    }

    /// Reclaims down to the cap and the headroom, as far as that is possible.
    pub fn settle_shortfall(&mut self, requester: Requester) {
        self.reclaim_towards(requester, 0);
    }

    /// Makes room for as many of `bytes` as it can.
    pub fn reclaim_towards(&mut self, requester: Requester, bytes: usize) {
        let _ = self.persist(requester, |state, claim| {
            state.arena.make_room(bytes, claim).map_err(|need| match need {
                Need::Memory(shortfall) => Need::Memory(Shortfall { required: 0, ..shortfall }),
                other => other,
            })
        });
    }

    /// Polls until the marks are done, and says whether they were in time.
    pub fn wait(&mut self, marks: &Marks, hold_lock: bool) -> bool {
        self.wait_for(marks, hold_lock, false)
    }

    fn is_behind_later_work(&mut self) -> bool {
        let pending = self.arena.retired_marks();
        self.arena.timeline.progress(&pending) == Progress::RunningBehindLaterWork
    }

    fn wait_for(&mut self, marks: &Marks, hold_lock: bool, patient: bool) -> bool {
        let start = Instant::now();
        loop {
            let patience = match self.arena.timeline.progress(marks) {
                Progress::Done => {
                    self.trace_stall(start);
                    return true;
                }
                Progress::Running => LONGEST_WAIT,
                Progress::RunningBehindLaterWork if patient => LONGEST_WAIT,
                Progress::RunningBehindLaterWork => LONGEST_WAIT_BEHIND_LATER_WORK,
                Progress::Unknown => LONGEST_WAIT_FOR_UNKNOWN,
            };
            let waited = start.elapsed();
            if waited > patience {
                tracing::warn!(?waited, "gave up waiting for queued work that uses freed memory");
                return false;
            }
            // A sleep overshoots by tens of microseconds, which would dominate a short wait.
            let pause = || match waited.as_micros() {
                ..200 => sync::yield_now(),
                _ => sync::sleep((waited / 16).min(Duration::from_millis(1))),
            };
            if hold_lock { pause() } else { self.unlocked(pause) }
        }
    }

    /// Waits for memory that has been given up, and returns it to the driver.
    pub fn return_memory(&mut self, last_use: &Marks) {
        self.wait(last_use, false);
        self.arena.release_pool();
        self.trace_memory();
    }

    /// Returns given-up memory without waiting for the program's work. An event just recorded on an idle stream
    /// still takes a moment to complete, so it gets that long.
    pub fn return_finished_memory(&mut self) {
        let (pending, start) = (self.arena.retired_marks(), Instant::now());
        while self.arena.timeline.progress(&pending) != Progress::Done && start.elapsed() < EVENT_LATENCY {
            self.unlocked(sync::yield_now);
        }
        self.arena.release_pool();
    }

    /// The callbacks that may run now, given those that the caller could stand.
    pub fn allowed_callbacks(&self, tolerated: Callbacks) -> Callbacks {
        let is_barred = in_callback() || self.arena.timeline.is_capturing() || self.arena.is_asleep();
        if is_barred { Callbacks::None } else { tolerated }
    }

    /// Frees memory from the cheapest source that has any, and says how much. The caller then tries again, which
    /// measures the shortfall afresh. A request that cannot fit takes nothing.
    fn reclaim(&mut self, requester: Requester, shortfall: Shortfall) -> Result<Reclaimed, Failure> {
        // A shortfall that stands before the request is another program's doing, or a lower cap's, and may pass.
        let watermarks = (self.arena.ledger.room().soft < 0).then(|| self.regions.watermarks());
        let reclaimed = self.take_cheapest(requester, shortfall);
        watermarks.into_iter().for_each(|watermarks| self.regions.note_yielded(watermarks));
        reclaimed
    }

    fn take_cheapest(&mut self, requester: Requester, shortfall: Shortfall) -> Result<Reclaimed, Failure> {
        let Shortfall { required, wanted } = shortfall;
        let (reach, first, last, queue, asks) = match requester {
            Requester::Hook { queue, graph } => {
                (Reach::Everywhere, Callbacks::None, Callbacks::SafeInHooks, queue, graph)
            }
            Requester::Api => (Reach::Everywhere, Callbacks::All, Callbacks::All, None, None),
            Requester::Background => (Reach::Everywhere, Callbacks::None, Callbacks::None, None, None),
            Requester::Fault { region, end } => {
                (Reach::Below { region, end }, Callbacks::All, Callbacks::All, None, None)
            }
        };
        let [first, last] =
            [first, last].map(|callbacks| Victims { reach, callbacks: self.allowed_callbacks(callbacks) });
        let takes_from_passes = required > 0 && !matches!(requester, Requester::Fault { .. });

        let State { arena, plain, ordered, graphs, regions, models, .. } = &mut **self;
        let weights = regions.evictable(last, required) + models.evictable(required, None);
        if weights < required {
            let in_passes = if takes_from_passes { graphs.idle(true, asks) } else { 0 };
            if weights + plain.idle() + ordered.idle() + graphs.idle(false, asks) + in_passes < required {
                return Ok(self.await_page_outs());
            }
        }
        let mut freed = plain.shed(arena, wanted);
        freed += ordered.shed(arena, wanted.saturating_sub(freed), queue);
        if freed == 0 {
            freed = graphs.shed(arena, wanted, false, asks);
        }
        if freed == 0 {
            freed = self.evict(first, wanted)?;
        }
        if freed == 0 {
            let State { arena, models, .. } = &mut **self;
            freed = models.evict(arena, wanted, None);
        }
        if freed == 0 && takes_from_passes {
            let State { arena, graphs, .. } = &mut **self;
            freed = graphs.shed(arena, required, true, asks);
        }
        if freed == 0 && last.callbacks != first.callbacks {
            freed = self.evict(last, wanted)?;
        }
        tracing::debug!(required = %Bytes(required), wanted = %Bytes(wanted), freed = %Bytes(freed), "reclaimed");
        // Pages that were used during their callbacks have stayed, but others may go.
        Ok(match freed {
            0 if self.regions.evictable(last, wanted) > 0 => Reclaimed::Contended,
            0 => self.await_page_outs(),
            _ => Reclaimed::Bytes(freed),
        })
    }

    /// Pages whose callbacks another thread is running are on their way, though nobody can choose them.
    fn await_page_outs(&mut self) -> Reclaimed {
        if in_callback() || !self.regions.iter().any(Region::is_paging_out) {
            return Reclaimed::Bytes(0);
        }
        self.unlocked(|| sync::sleep(Duration::from_millis(2)));
        Reclaimed::Contended
    }

    /// Moves weights to the arena's pool, and says how many bytes.
    pub fn evict(&mut self, victims: Victims, bytes: usize) -> Result<usize, Failure> {
        let State { arena, regions, .. } = &mut **self;
        let eviction = regions.evict(arena, victims, bytes);
        let mut outcome = Ok(eviction.evicted);
        for page in &eviction.page_outs {
            outcome = outcome.and_then(|freed| self.save(page).map(|()| freed));
            let State { arena, regions, .. } = &mut **self;
            let evicted = regions.end_page_out(arena, page, outcome.is_ok());
            outcome = outcome.map(|freed| freed + evicted);
        }
        outcome
    }

    fn save(&mut self, page: &PageOut) -> Result<(), Failure> {
        if !self.wait(&page.last_use, false) {
            return Err(Failure::Busy);
        }
        let saved = self.unlocked(|| {
            IN_CALLBACK.with(|flag| flag.set(true));
            let saved = (page.callback)(page.offsets.start, page.offsets.len());
            IN_CALLBACK.with(|flag| flag.set(false));
            saved
        });
        if saved { Ok(()) } else { Err(Failure::Callback { offset: page.offsets.start }) }
    }

    /// Waits for frees of less than a page, which only their own stream can use until then. Says whether any came.
    fn wait_for_fragments(&mut self, requester: Requester, claim: Claim, hold: bool) -> bool {
        let pending: Marks = self.plain.pending_frees().chain(self.ordered.pending_frees(claim.queue)).collect();
        claim.can_wait
            && !pending.is_empty()
            && matches!(requester, Requester::Hook { .. })
            && self.wait(&pending, hold)
    }

    /// Returns up to `bytes` to the driver, and says whether that or waiting may have helped.
    fn offer(&mut self, requester: Requester, bytes: usize, hold: bool) -> bool {
        let mut freed = 0;
        while freed < bytes {
            match self.reclaim(requester, Shortfall { required: 0, wanted: bytes - freed }) {
                Ok(Reclaimed::Bytes(more @ 1..)) => freed += more,
                _ => break,
            }
        }
        let pending = self.arena.retired_marks();
        self.wait(&pending, hold);
        self.arena.release_pool();
        freed > 0 || !pending.is_empty()
    }
}
