//! Cuts a pass into groups of steps that take about equally long. Each group streams one segment.

use std::ops::Range;

use super::lists::ranges;

/// An outsize group streams no more than this many usual shares, so that it does not set the ring's size.
const LARGEST_SHARE: f64 = 1.0;
const SMALLEST_SHARE: f64 = 1e-3;

#[derive(Clone)]
pub struct Groups {
    pub ends: Vec<usize>,
    /// How much each streams, where a usual group streams 1.
    pub shares: Vec<f64>,
}

impl Groups {
    /// At most `count` groups. A step joins the one in which its middle falls.
    pub fn even(fractions: &[f64], count: usize) -> Self {
        let mut ends = Vec::new();
        let (mut elapsed, mut current) = (0.0, 0.0);
        for (step, fraction) in fractions.iter().enumerate() {
            // Just off the middle, so that rounding cannot cut identical blocks differently.
            let group = ((elapsed + 0.499 * fraction) * count as f64).floor();
            if step > 0 && group > current {
                ends.push(step);
            }
            current = group;
            elapsed += fraction;
        }
        ends.push(fractions.len());
        Self::new(fractions, ends, count)
    }

    pub fn single_steps(fractions: &[f64]) -> Self {
        let count = fractions.len();
        Self::new(fractions, (1..=count).collect(), count)
    }

    fn new(fractions: &[f64], ends: Vec<usize>, count: usize) -> Self {
        let share = |steps: Range<usize>| fractions[steps].iter().sum::<f64>() * count as f64;
        let shares = ranges(&ends).map(|steps| share(steps).clamp(SMALLEST_SHARE, LARGEST_SHARE)).collect();
        Self { ends, shares }
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn steps(&self) -> impl Iterator<Item = Range<usize>> {
        ranges(&self.ends)
    }
}
