//! A growable set of small integers, worked on a range at a time.

use std::ops::Range;

#[derive(Clone, Debug, Default)]
pub struct Bits(Vec<u64>);

/// The first and last words that a non-empty range touches, each with the mask of the range's bits in it.
#[inline(always)]
fn ends(range: &Range<usize>) -> [(usize, u64); 2] {
    let last = range.end - 1;
    [(range.start / 64, u64::MAX << (range.start % 64)), (last / 64, u64::MAX >> (63 - last % 64))]
}

/// Calls `visit` with each word that a non-empty range touches and the range's bits in it, until it returns true.
#[inline(always)]
fn any_word(range: &Range<usize>, mut visit: impl FnMut(usize, u64) -> bool) -> bool {
    let [(mut word, mut mask), (last, tail)] = ends(range);
    while word < last {
        if visit(word, mask) {
            return true;
        }
        (word, mask) = (word + 1, u64::MAX);
    }
    visit(last, mask & tail)
}

#[inline(always)]
fn each_word(range: &Range<usize>, mut visit: impl FnMut(usize, u64)) {
    any_word(range, |word, mask| {
        visit(word, mask);
        false
    });
}

impl Bits {
    #[inline(always)]
    pub fn word(&self, index: usize) -> u64 {
        self.0.get(index).copied().unwrap_or(0)
    }

    #[inline(always)]
    pub fn insert(&mut self, range: &Range<usize>) {
        if self.0.len() * 64 < range.end {
            self.extend_to(range.end);
        }
        each_word(range, |word, mask| self.0[word] |= mask);
    }

    #[cold]
    fn extend_to(&mut self, end: usize) {
        self.0.resize(end.div_ceil(64), 0);
    }

    #[inline(always)]
    pub fn remove(&mut self, range: &Range<usize>) {
        each_word(range, |word, mask| {
            if let Some(word) = self.0.get_mut(word) {
                *word &= !mask;
            }
        });
    }

    #[inline(always)]
    pub fn overlaps(&self, range: &Range<usize>) -> bool {
        !self.0.is_empty() && any_word(range, |word, mask| self.word(word) & mask != 0)
    }

    pub fn count_in(&self, range: &Range<usize>) -> usize {
        let mut count = 0;
        each_word(range, |word, mask| count += (self.word(word) & mask).count_ones() as usize);
        count
    }

    pub fn merge(&mut self, other: &Bits) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(word, other)| *word |= other);
    }
}

/// The runs of clear bits in `within`, where `word` gives each 64 bits. A run longer than `longest` is split.
pub fn clear_runs(
    within: Range<usize>,
    longest: usize,
    word: impl Fn(usize) -> u64,
) -> impl Iterator<Item = Range<usize>> {
    let first = move |mut at: usize, end: usize, flip: u64| {
        while at < end {
            let rest = (word(at / 64) ^ flip) >> (at % 64);
            if rest != 0 {
                return end.min(at + rest.trailing_zeros() as usize);
            }
            at = (at / 64 + 1) * 64;
        }
        end
    };
    let mut at = within.start;
    std::iter::from_fn(move || {
        let start = first(at, within.end, u64::MAX);
        at = first(start, within.end.min(start.saturating_add(longest)), 0);
        (start < at).then_some(start..at)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn bits_agree_with_a_list_of_flags(edits in prop::collection::vec((0..200usize, 1..100usize, any::<bool>()), 0..12)) {
            let (mut bits, mut flags) = (Bits::default(), [true; 300]);
            bits.insert(&(0..300));
            for (start, length, set) in edits {
                let range = start..start + length;
                prop_assert_eq!(bits.count_in(&range), flags[range.clone()].iter().filter(|flag| **flag).count());
                prop_assert_eq!(bits.overlaps(&range), flags[range.clone()].contains(&true));
                if set { bits.insert(&range) } else { bits.remove(&range) }
                flags[range].fill(set);
            }
            let runs: Vec<_> = clear_runs(5..290, usize::MAX, |word| bits.word(word)).collect();
            prop_assert!(runs.windows(2).all(|pair| pair[0].end < pair[1].start));
            prop_assert!(runs.into_iter().flatten().eq((5..290).filter(|bit| !flags[*bit])));
        }
    }
}
