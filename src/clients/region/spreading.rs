//! When a region times a pass, changes which weights miss, and takes a change back.

use std::ops::Range;

use super::passes::Passes;
use crate::driver::Driver;
use crate::plan::spread::{self, Change, TimedStep, When};

/// After a pass that showed nothing to gain.
const PASSES_OF_REST: usize = 16;
/// After a change that had to be taken back. It doubles each time.
const PASSES_BARRED: Range<usize> = 32..1024;
const MOST_SLOWING: f64 = 1.01;

/// Which of a region's addresses get no memory.
#[derive(Clone, Default)]
pub struct Layout {
    /// Offsets in ascending order.
    pub holes: Vec<Range<usize>>,
    /// Pages from here up are not faulted in.
    pub watermark: usize,
}

/// What to do after a timed pass.
pub enum Review {
    /// With the size that the program's buffers have grown to.
    Plan(Vec<TimedStep>, usize),
    GoBack(Layout),
}

pub struct Spreading {
    pub passes: Passes,
    /// The layout before the latest change, and the time of a pass with it, until one with the new layout is timed.
    trial: Option<(Layout, f64)>,
    /// Holes to change to when the next turn begins, and the time of a pass without them.
    postponed: Option<(Vec<Range<usize>>, f64)>,
    /// No pass has ended in this turn.
    pub is_first_pass: bool,
    /// This turn has had faults but no timed pass, so nothing has shown that the holes still suit.
    is_unchecked: bool,
    has_faulted: bool,
    /// What the rest of the program held at the latest timed pass. It is likely to want that again.
    pub held_beside: usize,
    buffer_bytes: usize,
    resting: usize,
    barred: usize,
    next_bar: usize,
}

fn seconds_of(pass: &[TimedStep]) -> f64 {
    pass.last().map_or(0.0, |last| last.began)
}

impl Spreading {
    pub fn new(driver: &'static Driver) -> Self {
        let passes = Passes::new(driver);
        Self {
            passes,
            trial: None,
            postponed: None,
            is_first_pass: true,
            is_unchecked: false,
            has_faulted: false,
            held_beside: 0,
            buffer_bytes: 0,
            resting: 0,
            barred: 0,
            next_bar: PASSES_BARRED.start,
        }
    }

    /// The program may now run another size of input, with new buffers. Gives the holes to change to, if any.
    pub fn begin_turn(&mut self, present: Layout, must_close: bool) -> Option<Vec<Range<usize>>> {
        self.passes.restart();
        (self.buffer_bytes, self.resting, self.is_first_pass) = (0, 0, true);
        self.has_faulted = false;
        if std::mem::take(&mut self.is_unchecked) || must_close {
            (self.trial, self.postponed) = (None, None);
            return Some(Vec::new());
        }
        let (holes, seconds) = self.postponed.take()?;
        self.trial = Some((present, seconds));
        Some(holes)
    }

    /// Call before each fault.
    pub fn review(&mut self, range: &Range<usize>, may_read_events: bool) -> Option<Review> {
        self.is_unchecked |= !std::mem::replace(&mut self.has_faulted, true);
        if let Some(has_missed) = self.passes.end_at(range) {
            (self.resting, self.barred) = (self.resting.saturating_sub(1), self.barred.saturating_sub(1));
            self.passes.is_timing = has_missed && self.resting + self.barred == 0;
            self.is_first_pass = false;
            self.trial.take_if(|_| !has_missed);
        }
        let pass = may_read_events.then(|| self.passes.take_timed())??;
        self.is_unchecked = false;
        self.buffer_bytes = self.buffer_bytes.max(spread::buffer_bytes(&pass));
        match self.trial.take() {
            Some((earlier, seconds)) if seconds_of(&pass) > seconds * MOST_SLOWING => {
                (self.barred, self.next_bar) = (self.next_bar, PASSES_BARRED.end.min(2 * self.next_bar));
                self.passes.is_timing = false;
                Some(Review::GoBack(earlier))
            }
            _ => Some(Review::Plan(pass, self.buffer_bytes)),
        }
    }

    /// Takes in what the planner made of a pass with the `present` layout. Gives the holes to change to now, if any.
    pub fn conclude(
        &mut self,
        present: Layout,
        pass: &[TimedStep],
        change: Option<Change>,
    ) -> Option<Vec<Range<usize>>> {
        self.postponed = None;
        match change {
            Some(Change { holes, when: When::Now }) => {
                self.trial = Some((present, seconds_of(pass)));
                self.passes.note_upload();
                return Some(holes);
            }
            Some(Change { holes, when: When::NextTurn }) => self.postponed = Some((holes, seconds_of(pass))),
            None => {}
        }
        (self.resting, self.passes.is_timing) = (PASSES_OF_REST, false);
        None
    }
}
