//! Brings the device to rest, so that pages can move.
//!
//! Running work may be waiting for work that the gate holds back, or for this very thread. So the wait is given up once
//! the device stops getting on, and is not tried again for a while.

use std::time::{Duration, Instant};

use serde_json::json;

use super::clients::Clients;
use super::lock::Locked;
use super::movable::Setback;
use super::table::Residency;
use crate::gate::Closure;
use crate::timeline::{Marks, Progress, QueueId};
use crate::{gate, sync};

/// For how many seconds the device may stand still. It may only be running a long kernel, so each setback doubles this.
pub(super) const FIRST_PATIENCE: u32 = 1;
pub(super) const MOST_PATIENCE: u32 = 8;
const MEMORY_OF_A_SETBACK: Duration = Duration::from_secs(600);
/// A stream holds about a thousand launches, and there is a milestone for every few.
const MOST_MILESTONES: usize = 256;
/// The device stands idle for as long as a sleep overshoots.
const TIME_TO_YIELD: Duration = Duration::from_millis(20);

impl Residency {
    /// Whether anything that lasts keeps the pages where they are. The user is told once.
    pub fn is_stuck_for_good(&self) -> bool {
        !(self.paging.is_on && self.paging.gate.is_installed())
            || gate::bypass()
                .inspect(|why| {
                    gate::tell_of_bypass(format_args!(
                        "spilled pages now stay on the host, which can be many times slower, since {why}"
                    ))
                })
                .is_some()
    }

    pub(super) fn is_free_to_move(&self) -> bool {
        // Waiting for a context would destroy a capture.
        !self.is_stuck_for_good()
            && !self.timeline.is_capturing()
            && self.is_awake()
            && self.paging.torn.is_empty()
            && !self.paging.is_unfinished
    }

    pub(super) fn is_pausing(&self) -> bool {
        self.paging.setback.as_ref().is_some_and(|setback| Instant::now() < setback.pause_ends)
    }

    /// Whether a move is worth trying now. It is not while the work that spoilt the last one is still running.
    pub fn may_move(&mut self) -> bool {
        let Self { paging, timeline, .. } = self;
        let is_over = |setback: &Setback| timeline.progress(&setback.unfinished) == Progress::Done;
        paging.setback.as_ref().is_none_or(is_over) && self.is_free_to_move() && !self.is_pausing()
    }

    /// Call on a stream that the caller is using and that is not capturing.
    pub fn add_milestone(&mut self, queue: QueueId) {
        self.pass_milestones();
        if self.paging.milestones.len() < MOST_MILESTONES {
            self.paging.milestones.push_back(self.timeline.mark(queue, true));
        }
    }

    /// Says whether the device has reached any.
    fn pass_milestones(&mut self) -> bool {
        let Self { paging, timeline, .. } = self;
        let (before, mut behind) = (paging.milestones.len(), Vec::new());
        paging.milestones.retain(|mark| {
            let stays = behind.contains(&mark.queue) || timeline.progress_of(*mark) != Progress::Done;
            behind.extend((stays && !behind.contains(&mark.queue)).then_some(mark.queue));
            stays
        });
        paging.milestones.len() < before
    }

    fn patience(&self) -> u32 {
        self.paging
            .setback
            .as_ref()
            .filter(|setback| setback.pause_ends.elapsed() < MEMORY_OF_A_SETBACK)
            .map_or(FIRST_PATIENCE, |setback| setback.patience)
    }

    fn note_setback(&mut self, unfinished: Marks) {
        let (second, waited) = (Duration::from_secs(1), self.patience());
        // The longer the wait that was lost, the smaller its share of the time.
        let pause = if waited == FIRST_PATIENCE { Duration::ZERO } else { second * waited * waited };
        tracing::info!(?pause, "the device did not come to rest, so no page has moved");
        self.trace.inspect(|trace| trace.instant("paging", "no rest", json!({})));
        self.paging.setback =
            Some(Setback { unfinished, pause_ends: Instant::now() + pause, patience: MOST_PATIENCE.min(2 * waited) });
    }
}

impl<C: Clients> Locked<'_, C> {
    /// Waits for some of the program's work, and says whether it has finished.
    pub fn await_program(&mut self, work: Marks) -> bool {
        self.await_work(work, FIRST_PATIENCE)
    }

    fn await_work(&mut self, work: Marks, least_patience: u32) -> bool {
        let is_done = self.await_while_busy(least_patience, |table| table.timeline.progress(&work) == Progress::Done);
        if !is_done {
            self.residency.note_setback(work);
        }
        is_done
    }

    /// Says whether nothing runs, and nothing can start while the gate stays closed.
    pub(super) fn come_to_rest(&mut self, closure: &Closure, least_patience: u32) -> bool {
        if !self.await_while_busy(least_patience, |_| closure.is_clear()) {
            self.residency.note_setback(Marks::default());
            return false;
        }
        // A capture begins, and a bypass is noted, only with a pass.
        if gate::look_for_bypass().is_some() | !self.residency.is_free_to_move() {
            return false;
        }
        let (others, timeline) = (self.residency.paging.gate.contexts(), &mut self.residency.timeline);
        let mut work = timeline.mark_device();
        let others: Vec<_> =
            others.into_iter().filter(|it| timeline.contexts_with_access().all(|own| own != *it)).collect();
        others.into_iter().for_each(|context| work.add(timeline.mark_context(context)));
        self.await_work(work, least_patience)
    }

    fn await_while_busy(&mut self, least_patience: u32, mut is_done: impl FnMut(&mut Residency) -> bool) -> bool {
        let (start, mut latest_progress) = (Instant::now(), Instant::now());
        while !is_done(&mut self.residency) {
            if sync::has_passed(
                latest_progress,
                Duration::from_secs(self.residency.patience().max(least_patience).into()),
            ) {
                if !self.residency.pass_milestones() {
                    return false;
                }
                latest_progress = Instant::now();
            }
            self.unlocked(|| {
                if start.elapsed() < TIME_TO_YIELD { sync::yield_now() } else { sync::sleep(TIME_TO_YIELD / 100) }
            });
        }
        true
    }
}
