//! Learns the order of a pass from a stream of steps, with no word of where passes begin.
//!
//! While steps follow the known cycle nothing is stored. After a surprise they are kept, and searched for a cycle each
//! time that their number doubles.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use rustc_hash::FxHashMap;

use super::{Order, cycles};

/// The first order is guessed as soon as this many steps in a row come again.
const FIRST_MATCH: usize = 4;
const LEAST_PATIENCE: usize = 16;
/// Following the cycle for this many times the patience undoes one doubling of it.
const CALM_FACTOR: usize = 64;
pub(super) const MOST_STEPS: usize = 1 << 19;
const MOST_IDS: usize = 1 << 21;

#[derive(Default)]
pub struct History {
    /// Fingerprints of the last order returned, in its least rotation.
    cycle: Vec<u64>,
    state: State,
    /// How many steps to watch after a surprise before the first search.
    patience: usize,
}

enum State {
    Following { next: usize, calm_steps: usize },
    Watching(Window),
}

impl Default for State {
    fn default() -> Self {
        Self::Watching(Window::default())
    }
}

#[derive(Default)]
struct Window {
    steps: Order,
    fingerprints: Vec<u64>,
    searched_at: usize,
    /// Where each run of `FIRST_MATCH` steps began. Kept only until there is a first order.
    run_starts: FxHashMap<u64, usize>,
}

/// One pass, as indexes into the window.
struct Found {
    steps: Vec<usize>,
    /// Which of them comes next, unless other steps come between them.
    next: Option<usize>,
}

impl History {
    /// Returns an order when it differs, beyond rotation, from the last one returned.
    pub fn push(&mut self, step: &[usize]) -> Option<Order> {
        let fingerprint = fingerprint(step);
        if let State::Following { next, calm_steps } = &mut self.state {
            if self.cycle[*next] == fingerprint {
                *next = (*next + 1) % self.cycle.len();
                *calm_steps += 1;
                if *calm_steps >= CALM_FACTOR * self.patience.max(self.cycle.len()) {
                    (self.patience, *calm_steps) = (self.patience / 2, 0);
                }
                return None;
            }
            self.state = State::default();
        }
        let State::Watching(window) = &mut self.state else { return None };
        window.steps.push(step);
        window.fingerprints.push(fingerprint);

        let is_first = self.cycle.is_empty();
        let is_full = window.steps.len() >= MOST_STEPS || window.steps.id_count() >= MOST_IDS;
        let is_due = window.steps.len() >= (2 * window.searched_at).max(self.patience).max(LEAST_PATIENCE);
        let mut found = if is_first { window.first_guess() } else { None };
        if found.is_none() && (is_due || is_full) {
            found = window.search();
        }
        let order = found.and_then(|found| self.adopt(found));
        if is_full && matches!(self.state, State::Watching(_)) {
            self.state = State::default();
        }
        order
    }

    fn adopt(&mut self, Found { mut steps, next }: Found) -> Option<Order> {
        let State::Watching(window) = &self.state else { return None };
        let period = steps.len();
        let as_seen: Vec<_> = steps.iter().map(|&index| window.steps.step(index)).collect();
        let rotation = cycles::least_rotation(&as_seen);
        steps.rotate_left(rotation);
        let cycle: Vec<_> = steps.iter().map(|&index| window.fingerprints[index]).collect();
        // The first guess starts where the pass did. Later ones have one spelling each, so that cached plans match.
        let order = if self.cycle.is_empty() {
            Some(as_seen.into_iter().collect())
        } else {
            (cycle != self.cycle).then(|| steps.iter().map(|&index| window.steps.step(index)).collect())
        };
        self.cycle = cycle;
        if let Some(next) = next {
            // A false alarm doubles it too, so that a surprise which recurs is in the end seen as part of the cycle.
            self.patience = (2 * self.patience.max(period)).min(MOST_STEPS);
            self.state = State::Following { next: (next + period - rotation) % period, calm_steps: 0 };
        }
        order
    }
}

impl Window {
    fn first_guess(&mut self) -> Option<Found> {
        let start = self.fingerprints.len().checked_sub(FIRST_MATCH)?;
        let earlier = self.run_starts.insert(fingerprint(&self.fingerprints[start..]), start)?;
        Some(Found { steps: (earlier..start).collect(), next: Some(FIRST_MATCH % (start - earlier)) })
    }

    fn search(&mut self) -> Option<Found> {
        let count = self.fingerprints.len();
        self.searched_at = count;
        match cycles::final_period(&self.fingerprints, 2) {
            Some(period) => Some(Found { steps: (count - period..count).collect(), next: Some(0) }),
            None => cycles::cycle_among_noise(&self.fingerprints).map(|steps| Found { steps, next: None }),
        }
    }
}

/// A collision can only make a plan slower.
fn fingerprint<Item: std::hash::Hash>(items: &[Item]) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(items)
}
