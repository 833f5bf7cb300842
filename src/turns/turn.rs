//! One program's claim to a card: its place in the queue, how long its turn lasts, and whether it is idle. It is pure.

use std::time::{Duration, Instant};

use crate::control::Ticket;

/// Against the time that the swap before it took.
const LENGTH_OF_A_TURN: u32 = 10;
const SHORTEST_TURN: Duration = Duration::from_millis(500);
const LONGEST_TURN: Duration = Duration::from_secs(30);
/// Work that runs on for longer after the last of it was queued may have hung.
pub const LONGEST_DRAIN: Duration = Duration::from_secs(3);
/// A thread that is waiting says so more often than this. One that does not has hung, and holds up nobody.
const LIFE_OF_A_SIGN: Duration = Duration::from_secs(4);
/// For how long the program must have done nothing to count as idle.
const SHORTEST_GRACE: Duration = Duration::from_millis(2);
const FIRST_GRACE: Duration = Duration::from_millis(32);
const LONGEST_GRACE: Duration = Duration::from_secs(1);
/// A program that is back this soon after it gave way was not idle.
const TOO_SOON: Duration = Duration::from_millis(5);

pub struct Turn {
    ticket: Option<Ticket>,
    /// The threads that are waiting for room or filling it.
    takers: usize,
    latest_sign: Instant,
    began: Instant,
    ends: Instant,
    earned: Duration,
    /// The least that the turn lasts once it has earned anything.
    least: Duration,
    latest_work: Instant,
    pub latest_queueing: Instant,
    grace: Duration,
    cut_short: Option<CutShort>,
    /// How long the pause that cut its last turn short has turned out to be.
    pause: Option<Duration>,
}

/// The program gave way in the middle of a turn.
#[derive(Clone, Copy)]
struct CutShort {
    idle_since: Instant,
    /// `None` while it is giving.
    gave: Option<Instant>,
}

impl Turn {
    pub fn new(now: Instant) -> Self {
        Self {
            ticket: None,
            takers: 0,
            latest_sign: now,
            began: now,
            ends: now,
            earned: Duration::ZERO,
            least: SHORTEST_TURN,
            latest_work: now,
            latest_queueing: now,
            grace: FIRST_GRACE,
            cut_short: None,
            pause: None,
        }
    }

    pub fn is_waiting(&self, now: Instant) -> bool {
        self.takers > 0 && now < self.latest_sign + LIFE_OF_A_SIGN
    }

    pub fn idle_for(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.latest_work)
    }

    /// Work that is not new is still running.
    pub fn note_work(&mut self, is_new: bool, now: Instant) {
        self.latest_work = now;
        if is_new {
            self.latest_queueing = now;
        }
    }

    pub fn is_ahead_of(&self, other: Ticket, now: Instant) -> bool {
        let is_busy_in_turn =
            now < self.ends.min(self.latest_queueing + LONGEST_DRAIN) && self.idle_for(now) < self.grace;
        self.ticket.is_some_and(|own| own < other) && (self.is_waiting(now) || is_busy_in_turn)
    }

    /// A program that needs more during its turn keeps its place.
    pub fn begin_taking(&mut self, now: Instant) {
        if let Some(CutShort { idle_since, gave }) = self.cut_short.take() {
            let grace = if gave.is_none_or(|gave| now < gave + TOO_SOON) { self.grace * 8 } else { self.grace / 4 };
            self.grace = grace.clamp(SHORTEST_GRACE, LONGEST_GRACE);
            self.pause = Some(now.saturating_duration_since(idle_since));
        }
        if self.takers == 0 && now >= self.ends {
            self.ticket = None;
        }
        (self.takers, self.latest_sign) = (self.takers + 1, now);
    }

    /// Call in each round of asking. `fresh` is a ticket drawn now.
    pub fn ticket(&mut self, fresh: Ticket, now: Instant) -> Ticket {
        self.latest_sign = now;
        *self.ticket.get_or_insert(fresh)
    }

    /// Call once nobody is ahead. A program that is loading asks for little at a time, and pauses in between. It must
    /// not wait a whole round for each piece.
    pub fn note_wait(&mut self, waited: Duration, neighbours: usize, now: Instant) {
        if let Some(pause) = self.pause.take().filter(|pause| *pause < waited.min(LONGEST_GRACE)) {
            self.grace = (pause * 2).clamp(self.grace, LONGEST_GRACE);
        }
        if now >= self.ends {
            self.least = waited.div_f64((neighbours + 1) as f64).clamp(SHORTEST_TURN, LONGEST_TURN);
        }
    }

    /// `swap` is what it costs to move the memory that was given out, and its own in.
    pub fn earn(&mut self, swap: Duration, now: Instant) {
        if now >= self.ends {
            (self.began, self.earned) = (now, Duration::ZERO);
        }
        self.earned += swap * LENGTH_OF_A_TURN;
        self.ends = self.began + self.earned.clamp(self.least, LONGEST_TURN);
    }

    pub fn end_taking(&mut self, now: Instant) {
        self.takers -= 1;
        self.note_work(true, now);
    }

    /// Ends the turn. One that is waiting keeps its place, which is behind the asker's.
    pub fn begin_giving(&mut self, now: Instant) {
        if self.takers == 0 {
            self.ticket = None;
            let idle_since = self.cut_short.map(|it| it.idle_since).or((now < self.ends).then_some(self.latest_work));
            self.cut_short = idle_since.map(|idle_since| CutShort { idle_since, gave: None });
        }
        self.ends = now;
    }

    pub fn end_giving(&mut self, now: Instant) {
        self.cut_short = self.cut_short.map(|it| CutShort { gave: Some(now), ..it });
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    const MS: Duration = Duration::from_millis(1);

    fn ticket(process: u32) -> Ticket {
        Ticket { drawn: SystemTime::UNIX_EPOCH, process }
    }

    /// It has the ticket 5, and a swap of 100 ms behind it.
    fn take(turn: &mut Turn, now: Instant) {
        turn.begin_taking(now);
        turn.ticket(ticket(5), now);
        turn.earn(100 * MS, now);
        turn.end_taking(now);
    }

    fn in_turn() -> (Turn, Instant) {
        let (now, mut turn) = (Instant::now(), Turn::new(Instant::now()));
        take(&mut turn, now);
        (turn, now)
    }

    #[test]
    fn a_busy_program_keeps_the_card_for_ten_swaps_and_an_idle_one_does_not() {
        let (mut turn, start) = in_turn();
        assert!(turn.is_ahead_of(ticket(6), start + 31 * MS) && !turn.is_ahead_of(ticket(6), start + 33 * MS));
        turn.note_work(true, start + 990 * MS);
        assert!(turn.is_ahead_of(ticket(6), start + 999 * MS) && !turn.is_ahead_of(ticket(6), start + 1001 * MS));
    }

    #[test]
    fn a_long_turn_ends_if_its_work_hangs_and_no_turn_is_endless() {
        for (is_new, ends) in [(false, 3000), (true, 30_000)] {
            let (mut turn, start) = in_turn();
            turn.earn(1_000_000 * MS, start);
            let is_ahead = [ends - 1, ends + 1].map(|later| {
                turn.note_work(is_new, start + later * MS);
                turn.is_ahead_of(ticket(6), start + later * MS)
            });
            assert_eq!(is_ahead, [true, false]);
        }
    }

    #[test]
    fn of_two_that_wait_the_earlier_goes_first_unless_it_has_hung() {
        let (now, mut turn) = (Instant::now(), Turn::new(Instant::now()));
        turn.begin_taking(now);
        turn.ticket(ticket(5), now);
        assert!(turn.is_ahead_of(ticket(6), now + 3000 * MS) && !turn.is_ahead_of(ticket(4), now));
        assert!(!turn.is_ahead_of(ticket(6), now + 5000 * MS));
    }

    #[test]
    fn a_place_is_kept_during_a_turn_and_not_after_it() {
        for (later, place) in [(900, 5), (1100, 9)] {
            let (mut turn, start) = in_turn();
            turn.begin_taking(start + later * MS);
            assert_eq!(turn.ticket(ticket(9), start + later * MS), ticket(place));
        }
    }

    #[test]
    fn a_program_that_keeps_growing_a_little_does_not_keep_the_card() {
        let (mut turn, start) = in_turn();
        turn.earn(MS, start + 900 * MS);
        turn.note_work(true, start + 1005 * MS);
        assert!(turn.is_ahead_of(ticket(6), start + 1009 * MS) && !turn.is_ahead_of(ticket(6), start + 1011 * MS));
    }

    #[test]
    fn a_long_wait_earns_a_share_of_the_time_and_forgives_a_shorter_pause() {
        for (waited, grace, length) in [(6000, 200, 2000), (90, 8, 500)] {
            let (mut turn, start) = in_turn();
            turn.begin_giving(start + 40 * MS);
            turn.end_giving(start + 45 * MS);
            turn.begin_taking(start + 100 * MS);
            let now = start + (100 + waited) * MS;
            turn.note_wait(waited * MS, 2, now);
            turn.earn(MS, now);
            assert_eq!((turn.grace, turn.ends - now), (grace * MS, length * MS));
        }
    }

    #[test]
    fn a_pause_that_was_taken_for_idleness_is_not_taken_for_it_again() {
        for (back_after, grace) in [(1, 256), (50, 8)] {
            let (mut turn, start) = in_turn();
            turn.begin_giving(start + 40 * MS);
            turn.end_giving(start + 140 * MS);
            let back = start + (140 + back_after) * MS;
            take(&mut turn, back);
            assert!(turn.is_ahead_of(ticket(6), back + (grace - 1) * MS));
            assert!(!turn.is_ahead_of(ticket(6), back + (grace + 1) * MS));
        }
    }
}
