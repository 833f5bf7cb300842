//! Where a model is in its order of use, and how far ahead the prefetch has got.

use std::ops::Range;

use crate::plan::{History, Order};

/// A program that leaves out this many steps still counts as following the order.
const MOST_SKIPPED: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    /// The order of declaration.
    Assumed,
    Learned,
    Declared,
}

pub struct Schedule {
    pub order: Order,
    origin: Origin,
    history: History,
    /// For each weight, the steps that use it.
    uses: Vec<smallvec::SmallVec<[usize; 1]>>,
    segment_ends: Vec<usize>,
    /// The step that is expected next.
    position: usize,
    /// How many steps from there have been prefetched.
    ahead: usize,
    /// Counts predicted steps. It leaps when the prediction fails, which lets go of all that was prefetched.
    turn: u64,
    /// The most steps that the prefetch may be ahead. Wasted prefetches cut it, and each predicted step doubles it.
    reach: usize,
}

impl Schedule {
    pub fn new() -> Self {
        let (order, history, uses, segment_ends) = Default::default();
        Self {
            order,
            origin: Origin::Assumed,
            history,
            uses,
            segment_ends,
            position: 0,
            ahead: 0,
            turn: 1,
            reach: usize::MAX,
        }
    }

    pub fn turn(&self) -> u64 {
        self.turn
    }

    pub fn position(&self) -> usize {
        self.position
    }

    /// An empty order goes back to learning.
    pub fn declare(&mut self, order: Order) {
        (self.origin, self.history) =
            (if order.is_empty() { Origin::Assumed } else { Origin::Declared }, History::default());
        self.set(order);
    }

    /// Goes back to the order of declaration, and says whether there was a learned one.
    pub fn unlearn(&mut self) -> bool {
        (self.origin == Origin::Learned).then(|| (self.set(Order::default()), self.origin = Origin::Assumed)).is_some()
    }

    fn set(&mut self, order: Order) {
        self.restart();
        (self.order, self.position, self.reach) = (order, 0, usize::MAX);
    }

    /// Forgets what has been prefetched.
    pub fn restart(&mut self) {
        self.turn += std::mem::take(&mut self.ahead) as u64 + 1;
    }

    /// Says whether a new order has been learned.
    pub fn learn(&mut self, step: &[usize]) -> bool {
        let learned = (self.origin != Origin::Declared).then(|| self.history.push(step)).flatten();
        learned.map(|order| (self.set(order), self.origin = Origin::Learned)).is_some()
    }

    /// Call before planning.
    pub fn cover(&mut self, weights: usize) {
        if self.origin == Origin::Assumed {
            (self.order.len()..weights).for_each(|id| self.order.push(&[id]));
        }
        self.uses = vec![smallvec::SmallVec::new(); weights];
        for (index, step) in self.order.steps().enumerate() {
            step.iter().for_each(|id| self.uses[*id].push(index));
        }
    }

    pub fn set_segments(&mut self, ends: &[usize]) {
        self.segment_ends = ends.to_vec();
        self.restart();
    }

    /// Moves past the step that uses this weight next, if the order has one.
    pub fn advance(&mut self, weight: usize) {
        let (uses, length) = (&self.uses[weight], self.order.len());
        let Some(&found) = uses.get(uses.partition_point(|step| *step < self.position)).or(uses.first()) else {
            return;
        };
        // The weights of one step may be acquired one at a time.
        if found != self.position && uses.binary_search(&((self.position + length - 1) % length)).is_ok() {
            return;
        }
        let passed = (found + length - self.position) % length + 1;
        self.reach = if passed <= 1 + MOST_SKIPPED {
            self.reach.saturating_mul(2).max(1)
        } else {
            self.reach.min(self.ahead) / 4
        };
        (self.position, self.ahead) = ((found + 1) % length, self.ahead.saturating_sub(passed));
        self.turn += passed as u64;
    }

    /// The steps of the next segment to prefetch, unless the prefetch is a whole pass ahead, or as far as it may be.
    pub fn next_segment(&self) -> Option<Range<usize>> {
        let allowed = self.reach.checked_sub(self.ahead).filter(|steps| *steps > 0 && self.ahead < self.order.len())?;
        let first = (self.position + self.ahead) % self.order.len();
        let end = self.segment_ends.get(self.segment_ends.partition_point(|end| *end <= first))?;
        Some(first..first.saturating_add(allowed).min(*end))
    }

    /// Each weight of the next segment, with the turn at which it is due.
    pub fn dues(&self, segment: Range<usize>) -> impl Iterator<Item = (usize, u64)> + '_ {
        let turns = self.turn + self.ahead as u64..;
        segment.zip(turns).flat_map(|(step, turn)| self.order.step(step).iter().map(move |id| (*id, turn)))
    }

    pub fn pass_segment(&mut self, segment: Range<usize>) {
        self.ahead += segment.len();
    }
}
