//! Finds repetition in a sequence.

use std::cmp::{Ordering, Reverse};

use rustc_hash::FxHashMap;

/// Fewer sightings than this could be chance.
const LEAST_RECURRENCES: usize = 8;

/// The period that explains the longest end of `items`, if it covers half of them and is seen `repeats` times.
pub fn final_period(items: &[u64], repeats: usize) -> Option<usize> {
    let count = items.len();
    let from_end = |index: usize| items[count - 1 - index];
    // The Z algorithm, backwards: `matched[period]` final items equal those that came `period` earlier.
    let mut matched = vec![0; count / repeats + 1];
    let mut known = 0..0;
    for period in 1..matched.len() {
        let mut length = if period < known.end { matched[period - known.start].min(known.end - period) } else { 0 };
        while period + length < count && from_end(length) == from_end(period + length) {
            length += 1;
        }
        matched[period] = length;
        if period + length > known.end {
            known = period..period + length;
        }
    }
    let covered = |period: usize| period + matched[period];
    (1..matched.len())
        .filter(|&period| covered(period) >= (repeats * period).max(count / 2))
        .max_by_key(|&period| (covered(period), Reverse(period)))
}

/// The indexes of the last cycle that the frequent items make once the rarer ones between them are dropped.
pub fn cycle_among_noise(items: &[u64]) -> Option<Vec<usize>> {
    let mut counts = FxHashMap::<u64, usize>::default();
    for &item in items {
        *counts.entry(item).or_default() += 1;
    }
    let mut kept: Vec<usize> = (0..items.len()).collect();
    let mut least_count = LEAST_RECURRENCES;
    loop {
        let before = kept.len();
        kept.retain(|&index| counts[&items[index]] >= least_count);
        if kept.len() <= items.len() / 8 {
            return None;
        }
        if kept.len() < before {
            let frequent: Vec<u64> = kept.iter().map(|&index| items[index]).collect();
            if let Some(period) = final_period(&frequent, LEAST_RECURRENCES) {
                return Some(kept.split_off(kept.len() - period));
            }
        }
        least_count *= 2;
    }
}

/// Where the rotation that sorts first starts. All rotations of a cycle agree on it.
pub fn least_rotation<Item: Ord>(items: &[Item]) -> usize {
    let count = items.len();
    let (mut best, mut rival, mut equal) = (0, 1, 0);
    while rival < count && equal < count {
        match items[(best + equal) % count].cmp(&items[(rival + equal) % count]) {
            Ordering::Equal => equal += 1,
            Ordering::Less => (rival, equal) = (rival + equal + 1, 0),
            Ordering::Greater => {
                best = rival.max(best + equal + 1);
                (rival, equal) = (best + 1, 0);
            }
        }
    }
    best
}
