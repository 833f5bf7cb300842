//! One device's books: what vramp holds, what others hold, and what room is left.

use std::time::{Duration, Instant};

/// The driver's free-memory figure is assumed to trail vramp's own changes by no more than the past spans. More of them
/// would keep another program waiting for over a second.
const SPAN: Duration = Duration::from_millis(150);
const PAST_SPANS: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    pub cap: Option<usize>,
    pub headroom: usize,
    /// Like the headroom, but what others hold counts towards it.
    pub reserve: usize,
}

/// Bytes that can still be taken. A negative figure is a standing shortfall.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    /// Before the cap or the device refuses.
    pub hard: isize,
    /// Before eating into the headroom or the reserve. Never more than `hard`.
    pub soft: isize,
}

/// The least and most that vramp held during a span of time.
#[derive(Clone, Copy)]
struct Swing {
    low: usize,
    high: usize,
}

impl Swing {
    fn at(held: usize) -> Self {
        Self { low: held, high: held }
    }

    fn widened(self, other: Self) -> Self {
        Self { low: self.low.min(other.low), high: self.high.max(other.high) }
    }
}

pub struct Ledger {
    pub total: usize,
    pub limits: Limits,
    /// Set aside for driver calls that are under way.
    pub promised: usize,
    /// Whether the programs that hold the rest of the device may give way.
    pub is_shared: bool,
    /// What vramp should come down to, while it gives way to one of them.
    pub goal: Option<usize>,
    held: usize,
    peak: usize,
    /// The estimate of what is held by other programs, and by this one around vramp.
    foreign: usize,
    last_free_reading: isize,
    /// The current span, then the past ones.
    swings: [Swing; 1 + PAST_SPANS],
    span_start: Instant,
}

impl Ledger {
    pub fn new(total: usize, free: isize, limits: Limits, now: Instant) -> Self {
        let (foreign, swings) = (total.saturating_add_signed(-free), [Swing::at(0); _]);
        Self {
            total,
            limits,
            promised: 0,
            is_shared: false,
            goal: None,
            held: 0,
            peak: 0,
            foreign,
            last_free_reading: free,
            swings,
            span_start: now,
        }
    }

    pub fn held(&self) -> usize {
        self.held
    }

    pub fn committed(&self) -> usize {
        self.held.saturating_add(self.promised)
    }

    pub fn foreign(&self) -> usize {
        self.foreign
    }

    pub fn peak(&self) -> usize {
        self.peak
    }

    pub fn forget_peak(&mut self) {
        self.peak = self.held;
    }

    /// The most that vramp could ever hold.
    pub fn budget(&self) -> usize {
        self.limits.cap.map_or(self.total, |cap| cap.min(self.total))
    }

    /// The most that vramp could hold beside what others keep.
    pub fn attainable(&self) -> usize {
        self.budget().min(self.total.saturating_sub(if self.is_shared { 0 } else { self.foreign }))
    }

    pub fn charge(&mut self, bytes: usize, now: Instant) {
        self.set_held(self.held + bytes, now);
    }

    pub fn credit(&mut self, bytes: usize, now: Instant) {
        self.set_held(self.held - bytes, now);
    }

    fn set_held(&mut self, held: usize, now: Instant) {
        self.age(now);
        self.held = held;
        self.peak = self.peak.max(held);
        self.swings[0] = self.swings[0].widened(Swing::at(held));
    }

    fn age(&mut self, now: Instant) {
        for _ in 0..self.swings.len() {
            if now < self.span_start + SPAN {
                return;
            }
            self.swings.rotate_right(1);
            (self.swings[0], self.span_start) = (Swing::at(self.held), self.span_start + SPAN);
        }
        self.span_start = now;
    }

    /// Takes in the driver's figure. It may be stale, so it moves the estimate of foreign memory only as far as
    /// vramp's own recent changes cannot explain.
    pub fn observe(&mut self, free: isize, now: Instant) {
        self.age(now);
        let moved = std::mem::replace(&mut self.last_free_reading, free) != free;
        let used = self.total.saturating_add_signed(-free);
        // A figure that has moved to exactly where the books expect it has caught up.
        if moved && used == self.foreign + self.held {
            self.believe_next_reading();
        }
        let Swing { low, high } = self.swings.into_iter().fold(Swing::at(self.held), Swing::widened);
        self.foreign = self.foreign.clamp(used.saturating_sub(high), used.saturating_sub(low));
    }

    /// The next reading could be taken for a stale one, so a release that vramp caused is booked at once.
    pub fn note_foreign_release(&mut self, bytes: usize) {
        self.foreign = self.foreign.saturating_sub(bytes);
    }

    pub fn believe_next_reading(&mut self) {
        self.swings = [Swing::at(self.held); _];
    }

    /// What the device has beyond the headroom and the reserve, whatever the cap.
    pub fn spare_on_device(&self) -> isize {
        let beyond_goal = self.goal.map_or(isize::MAX, |goal| goal.cast_signed() - self.held.cast_signed());
        self.spare_beside(self.foreign).min(beyond_goal)
    }

    fn spare_beside(&self, foreign: usize) -> isize {
        let left_alone = (foreign + self.limits.headroom.min(self.total)).max(self.limits.reserve.min(self.total));
        self.total.cast_signed() - (self.held + left_alone).cast_signed()
    }

    fn under_cap(&self) -> isize {
        self.budget().cast_signed().saturating_sub_unsigned(self.committed())
    }

    /// The soft room, if nothing else were on the device.
    pub fn room_if_alone(&self) -> isize {
        self.under_cap().min(self.spare_beside(0))
    }

    pub fn room(&self) -> Room {
        let under_cap = self.under_cap();
        let on_device = self.total.cast_signed() - (self.foreign + self.held).cast_signed();
        Room {
            // When the estimate and the driver disagree, the driver gets the chance to refuse.
            hard: under_cap.min(on_device.max(self.last_free_reading)),
            soft: under_cap.min(self.spare_on_device()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ledger(cap: Option<usize>) -> (Ledger, Instant) {
        let now = Instant::now();
        (Ledger::new(1000, 900, Limits { cap, headroom: 50, reserve: 0 }, now), now)
    }

    #[test]
    fn headroom_is_not_taken_out_of_the_cap() {
        assert_eq!(ledger(Some(400)).0.room(), Room { hard: 400, soft: 400 });
        assert_eq!(ledger(None).0.room(), Room { hard: 900, soft: 850 });
    }

    #[test]
    fn what_others_hold_counts_towards_the_reserve() {
        for (reserve, soft) in [(150, 850), (400, 600), (usize::MAX, 0)] {
            let (mut ledger, _) = ledger(None);
            ledger.limits.reserve = reserve;
            assert_eq!(ledger.room(), Room { hard: 900, soft });
        }
    }

    #[test]
    fn a_stale_reading_is_not_mistaken_for_another_program() {
        let (mut ledger, now) = ledger(None);
        ledger.charge(600, now);
        ledger.observe(900, now + Duration::from_millis(1));
        assert_eq!(ledger.room().soft, 250);
        ledger.credit(600, now);
        ledger.observe(900, now + Duration::from_millis(2));
        ledger.observe(300, now + Duration::from_millis(400));
        assert_eq!(ledger.room().soft, 850);
    }

    #[test]
    fn another_program_is_noticed_once_the_reading_has_caught_up() {
        let (mut ledger, now) = ledger(None);
        ledger.charge(600, now);
        ledger.observe(300, now);
        ledger.observe(20, now);
        assert_eq!(ledger.room(), Room { hard: 20, soft: -30 });
    }

    #[test]
    fn a_difference_is_put_down_to_lag_for_over_half_a_second_and_believed_well_within_one() {
        for start in (0..2000).step_by(70).map(Duration::from_millis) {
            let (mut ledger, now) = ledger(None);
            ledger.charge(600, now + start);
            ledger.credit(600, now + start);
            for (later, room) in [(590, 850), (750, 250)] {
                ledger.observe(300, now + start + Duration::from_millis(later));
                assert_eq!(ledger.room().soft, room);
            }
        }
    }
}
