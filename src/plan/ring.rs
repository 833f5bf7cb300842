//! Which steps need the ring, and which of them fit in it together.

use std::ops::Range;

use super::layout::{Layout, Seen};
use super::{Placement, Plan};

pub fn streams(layout: &Layout, pages: &[Placement], step: usize) -> bool {
    layout.step_pages[step].iter().any(|&page| pages[page].slot().is_some())
}

/// For each of these segments, whether it cannot be in the ring together with the one before or the one after.
pub fn cramped(layout: &Layout, plan: &Plan, segments: &[Range<usize>]) -> Vec<bool> {
    let mut ring = Ring::new(layout, plan);
    let mut cramped = vec![false; segments.len()];
    for index in 0..segments.len() {
        let next = (index + 1) % segments.len();
        if !ring.holds(segments[index].clone().chain(segments[next].clone())) {
            cramped[index] = true;
            cramped[next] = true;
        }
    }
    cramped
}

pub struct Ring<'a> {
    layout: &'a Layout<'a>,
    pages: &'a [Placement],
    owners: Vec<usize>,
    taken: Seen,
    round: usize,
}

impl<'a> Ring<'a> {
    pub fn new(layout: &'a Layout, plan: &'a Plan) -> Self {
        Self {
            layout,
            pages: &plan.pages,
            owners: vec![0; plan.ring_pages],
            taken: Seen::new(plan.ring_pages),
            round: 0,
        }
    }

    /// Whether all the streamed pages of these steps can be loaded at once.
    pub fn holds(&mut self, steps: impl Iterator<Item = usize>) -> bool {
        self.round += 1;
        steps.flat_map(|step| &self.layout.step_pages[step]).all(|&page| {
            let Some(slot) = self.pages[page].slot() else { return true };
            let owner = std::mem::replace(&mut self.owners[slot], page);
            self.taken.first_in(self.round, slot) || owner == page
        })
    }
}
