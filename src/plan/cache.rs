//! Remembers recent plans, so that passes which alternate do not plan again.

use std::sync::Arc;

use super::{Order, Plan, Problem, TooSmall};

pub(super) const CAPACITY: usize = 16;

/// The plans of one model. The weights and the link speed are not in the key: `clear` it when they change.
#[derive(Default)]
pub struct PlanCache {
    /// The most recently used is last.
    entries: Vec<Entry>,
    plans_made: u64,
}

struct Entry {
    numbers: Numbers,
    order: Order,
    outcome: Result<Arc<Plan>, TooSmall>,
}

#[derive(PartialEq)]
struct Numbers {
    sizes: [usize; 4],
    /// As bits, so that a NaN equals itself.
    seconds: Vec<u64>,
}

impl PlanCache {
    pub fn plan(&mut self, problem: &Problem) -> Result<Arc<Plan>, TooSmall> {
        let numbers = Numbers {
            sizes: [problem.page_size, problem.budget, problem.activation_bytes, problem.least_ring_pages],
            seconds: problem.step_seconds.iter().chain([&problem.compute_seconds]).map(|time| time.to_bits()).collect(),
        };
        let entry =
            match self.entries.iter().position(|entry| entry.numbers == numbers && entry.order == *problem.order) {
                Some(index) => self.entries.remove(index),
                None => {
                    let outcome = super::plan(problem).map(Arc::new);
                    self.plans_made += u64::from(outcome.is_ok());
                    Entry { numbers, order: problem.order.clone(), outcome }
                }
            };
        if self.entries.len() == CAPACITY {
            self.entries.remove(0);
        }
        let outcome = entry.outcome.clone();
        self.entries.push(entry);
        outcome
    }

    pub fn clear(&mut self) {
        self.entries.clear();
    }

    /// Refusals are not counted, and `clear` does not reset it.
    pub fn plans_made(&self) -> u64 {
        self.plans_made
    }
}
