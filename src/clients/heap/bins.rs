//! Size classes for free segments, with a bitmap that finds the next occupied one in constant time.

use crate::arena::ALIGNMENT;

/// Each doubling of size is split into 2^4 classes.
const STEP_BITS: u32 = 4;
const WORDS: usize = 15;

pub(super) const NONE: usize = usize::MAX;

/// The first segment of each class's list.
pub(super) struct Bins {
    heads: [usize; WORDS * 64],
    occupied: [u64; WORDS],
    occupied_words: u64,
}

#[inline(always)]
pub(super) fn class_of(size: usize) -> usize {
    let units = size / ALIGNMENT;
    let shift = (units | 1 << STEP_BITS).ilog2() - STEP_BITS;
    ((shift as usize) << STEP_BITS) + (units >> shift)
}

impl Bins {
    pub fn new() -> Self {
        Self { heads: [NONE; WORDS * 64], occupied: [0; WORDS], occupied_words: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.occupied_words == 0
    }

    #[inline(always)]
    pub fn head(&self, class: usize) -> usize {
        self.heads[class]
    }

    #[inline(always)]
    pub fn set_head(&mut self, class: usize, segment: usize) {
        self.heads[class] = segment;
        let (word, bit) = (class / 64, 1 << (class % 64));
        if segment == NONE {
            self.occupied[word] &= !bit;
            self.occupied_words &= !(u64::from(self.occupied[word] == 0) << word);
        } else {
            self.occupied[word] |= bit;
            self.occupied_words |= 1 << word;
        }
    }

    /// The first occupied class that is `class` or larger.
    #[inline(always)]
    pub fn occupied_from(&self, class: usize) -> Option<usize> {
        let word = class / 64;
        let here = self.occupied.get(word)? >> (class % 64);
        if here != 0 {
            return Some(class + here.trailing_zeros() as usize);
        }
        let later = self.occupied_words >> (word + 1);
        let word = word + 1 + later.trailing_zeros() as usize;
        (later != 0).then(|| word * 64 + self.occupied[word].trailing_zeros() as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_never_fall_as_sizes_grow_and_every_size_has_one() {
        let classes: Vec<_> = (1..5000).map(|units| class_of(units * ALIGNMENT)).collect();
        assert!(classes.windows(2).all(|pair| pair[1] == pair[0] || pair[1] == pair[0] + 1));
        assert!(class_of(usize::MAX) < WORDS * 64);
    }

    #[test]
    fn the_next_occupied_class_is_found_across_words() {
        let mut bins = Bins::new();
        bins.set_head(3, 0);
        bins.set_head(700, 1);
        assert_eq!([0, 3, 4, 701].map(|class| bins.occupied_from(class)), [Some(3), Some(3), Some(700), None]);
        bins.set_head(700, NONE);
        assert_eq!(bins.occupied_from(4), None);
    }
}
