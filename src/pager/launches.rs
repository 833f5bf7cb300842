//! Weighs one launch: reading its host pages where they lie, against moving them first.

use super::costs::{Costs, Kind};
use super::hints::{Lists, Touch};
use crate::driver::Context;
use crate::forecast::{self, Batch, Candidate, Tick};
use crate::residency::Residency;
use crate::size::MIB;
use crate::timeline::Lane;

/// Less than this cannot be timed.
const SMALLEST_PROBE: usize = MIB;
/// What a launch that has not been timed is taken to cost, against bringing its pages in: it reads each byte once.
const USUAL_RATIO: f32 = 0.8;
/// Moving must be clearly cheaper, since reading across the link holds nothing up and takes no room.
const RATIO_WORTH_A_MOVE: f32 = 1.25;
/// Likewise, counting the launches that are expected to use the pages next.
const RATIO_WORTH_A_MOVE_AHEAD: f32 = 1.75;
/// After such a sample, the same kernel and grid on other arrays is not worth a probe.
const RATIO_BEYOND_DOUBT: f32 = 2.0;
/// What holding the gate costs, however little moves.
const SECONDS_OF_A_HOLD: f32 = 0.0003;
/// The pages' places are reviewed once those in use on the host have cost this many times as much as moving them.
const RENT_BETWEEN_REVIEWS: f32 = 2.0;
/// A review looks at every page, so it must be rare however few are on the host.
const SECONDS_BETWEEN_REVIEWS: f32 = 0.02;
const LAUNCHES_BETWEEN_MILESTONES: u64 = 16;

#[derive(Clone, Copy)]
pub struct Launch {
    /// Tells one kernel or CUDA graph from the others.
    pub kernel: u64,
    pub blocks: u64,
    /// The driver may load it during this launch, which would spoil its timing.
    pub is_new: bool,
}

pub enum Verdict {
    Go,
    /// Ask again once the lane's work has finished, since that will show what this kind of launch costs.
    AwaitProbe,
    MoveFirst(Batch),
}

/// What the host's pages have cost since the last review.
#[derive(Default)]
struct Bill {
    since: Tick,
    /// Each page is counted once.
    bytes_used: usize,
    seconds_reading: f32,
    seconds_moving: f32,
}

#[derive(Default)]
pub struct Pager {
    costs: Costs,
    bill: Bill,
    pub lists: Lists,
    /// In launches.
    since_milestone: u64,
    /// The tick at the watch's last round.
    watched: Tick,
}

fn magnitude(number: u64) -> u32 {
    number.checked_ilog2().unwrap_or(0)
}

impl Pager {
    /// No capture may be open.
    pub fn weigh(
        &mut self,
        residency: &mut Residency,
        lane: Lane,
        launch: Launch,
        touches: &[Touch],
        may_wait: bool,
    ) -> Verdict {
        let away = touches.iter().filter(|touch| touch.is_on_host);
        let (on_host, to_move) = away.fold((0, 0), |(bytes, size), touch| (bytes + touch.bytes, size + touch.size));
        let all: usize = touches.iter().map(|touch| touch.bytes).sum();
        let sizes =
            [magnitude(launch.blocks), magnitude(all as u64), magnitude((on_host as u64 / 1024).saturating_pow(2))];
        let (kind, moving) = (Kind { kernel: launch.kernel, sizes }, residency.paging.pace.of_a_swap());
        let (mut measured, mut is_probe) = (None, false);
        if on_host >= SMALLEST_PROBE {
            // It may take long.
            self.since_milestone = LAUNCHES_BETWEEN_MILESTONES;
            self.costs.close_probes(lane, kind);
            self.costs.collect(residency);
            measured = self
                .costs
                .of_kind(kind)
                .or(self.costs.of_its_like(kind).filter(|cost| *cost > RATIO_BEYOND_DOUBT * moving));
            if measured.is_none() && may_wait && self.costs.is_being_measured(kind, lane) && residency.may_move() {
                return Verdict::AwaitProbe;
            }
            is_probe = !launch.is_new && self.costs.is_probe_due(kind, measured.map(|reading| reading / moving));
        }
        let usual = USUAL_RATIO * residency.paging.pace.inward();
        // A kernel that has never found its pages on the host may read little of them. Making them cooler finds out.
        let expected = self.costs.of_kernel(launch.kernel).unwrap_or(usual / 2.0);
        let ahead = self.note_uses(residency, launch, touches, expected / moving);

        let (reading, now) = (measured.unwrap_or(usual) * on_host as f32, residency.paging.now);
        let cost = moving * to_move as f32 + SECONDS_OF_A_HOLD;
        let is_urgent = !is_probe
            && (reading > RATIO_WORTH_A_MOVE * cost || reading + ahead * moving > RATIO_WORTH_A_MOVE_AHEAD * cost);
        let batch =
            is_urgent.then(|| choose(residency, |pages, room| forecast::for_launch(pages, now, room))).flatten();
        match &batch {
            Some(_) => self.bill.seconds_moving += moving * to_move as f32,
            None => self.bill.seconds_reading += reading,
        }
        if is_probe {
            self.costs.begin_probe(residency, lane, kind, on_host);
            return Verdict::Go;
        }
        batch.or_else(|| self.review(residency)).map_or(Verdict::Go, Verdict::MoveFirst)
    }

    /// `ratio` is what the kernel costs on host pages, against moving them. It gives what the next uses of the host pages
    /// are expected to cost, in bytes moved.
    fn note_uses(&mut self, residency: &mut Residency, launch: Launch, touches: &[Touch], ratio: f32) -> f32 {
        let (paging, mut ahead) = (&mut residency.paging, 0.0);
        paging.now += u64::from(!touches.is_empty());
        for &Touch { start, size, array, bytes, is_on_host } in touches {
            let (now, Some((_, page))) = (paging.now, paging.around(start)) else { continue };
            if is_on_host && !page.habits.is_used_after(self.bill.since) {
                self.bill.bytes_used += size;
            }
            page.habits.note_use(now, launch.kernel, array, ratio.min(RATIO_WORTH_A_MOVE) * bytes as f32 / size as f32);
            ahead += if is_on_host { page.habits.rent_ahead() * size as f32 } else { 0.0 };
        }
        ahead
    }

    fn review(&mut self, residency: &mut Residency) -> Option<Batch> {
        let Bill { since, bytes_used, seconds_reading, seconds_moving } = self.bill;
        let due = RENT_BETWEEN_REVIEWS * residency.paging.pace.of_a_swap() * bytes_used as f32;
        if seconds_reading + seconds_moving < due.max(SECONDS_BETWEEN_REVIEWS) {
            return None;
        }
        // While launches bring their own pages in, no place is kept for long.
        let batch = (seconds_reading > seconds_moving).then(|| choose(residency, forecast::by_heat)).flatten();
        residency.paging.cool(since);
        self.bill = Bill { since: residency.paging.now, ..Bill::default() };
        batch
    }

    /// Call just before the launch. If it says that the launch is being timed, call `end` just after.
    pub fn begin(&mut self, residency: &mut Residency, lane: Lane) -> bool {
        self.since_milestone += 1;
        if self.since_milestone >= LAUNCHES_BETWEEN_MILESTONES {
            self.since_milestone = 0;
            residency.add_milestone(lane.queue);
        }
        self.costs.record(residency, lane)
    }

    pub fn end(&mut self, residency: &Residency, lane: Lane) {
        self.costs.record(residency, lane);
    }

    /// Call in each round of the watch. Says whether nothing has been launched since the last.
    pub fn has_rested(&mut self, residency: &Residency) -> bool {
        std::mem::replace(&mut self.watched, residency.paging.now) == residency.paging.now
    }

    pub fn forget_context(&mut self, context: Context) {
        self.costs.forget_context(context);
    }
}

/// `choice` is given the pages and the device's room.
fn choose(residency: &mut Residency, choice: impl FnOnce(&[Candidate], isize) -> Batch) -> Option<Batch> {
    let room = residency.may_move().then(|| residency.room().soft.saturating_add_unsigned(residency.pooled_bytes()))?;
    Some(choice(&residency.candidates(), room)).filter(|batch| !batch.incoming.is_empty())
}
