//! When the things that a tree does not hold were last wanted. A wrong answer costs only time.

use std::hash::{BuildHasher, Hash};

use rustc_hash::{FxBuildHasher, FxHashMap};

const MOST_KEYS: usize = 1 << 16;

pub fn key_of(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

#[derive(Default)]
pub struct History(FxHashMap<u64, u64>);

impl History {
    pub fn last_wanted(&self, key: u64) -> Option<u64> {
        self.0.get(&key).copied()
    }

    pub fn note(&mut self, key: u64, visit: u64) {
        if self.0.len() >= MOST_KEYS {
            // Any half but the older, so that some of a very long cycle is still here when it comes round.
            let mut is_kept = false;
            self.0.retain(|_, _| {
                is_kept = !is_kept;
                is_kept
            });
        }
        self.0.insert(key, visit);
    }
}
