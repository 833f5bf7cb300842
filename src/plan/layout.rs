//! Which steps touch which pages.

use std::ops::Range;

use super::lists::Lists;
use super::{Placement, Problem, Weight};

/// One use of a weight in a pass. A *piece* is the part of one weight in one page.
pub struct Use {
    pub step: usize,
    pub weight: Weight,
    pub pages: Range<usize>,
    /// Pieces are numbered in order of their first use.
    pub first_piece: usize,
}

/// Steps from `pass_steps` on are *stray*: one for each weight that the order omits, which must still fit if asked for.
pub struct Layout<'a> {
    pub page_size: usize,
    pub weights: &'a [Weight],
    pub weight_pages: Vec<Range<usize>>,
    pub pass_steps: usize,
    pub step_weights: Lists,
    pub step_pages: Lists,
    pub page_steps: Lists,
    /// In order and self-contained, so that a simulation reads memory in sequence whatever the addresses.
    pub uses: Vec<Use>,
    pub used_pages: usize,
    /// What is left for resident pages and the ring.
    pub budget_pages: usize,
}

impl<'a> Layout<'a> {
    pub fn new(problem: &Problem<'a>) -> Self {
        let Problem { page_size, weights, order, .. } = *problem;
        let pages_of = |weight: &Weight| match weight.size {
            0 => 0..0,
            size => weight.offset / page_size..(weight.offset + size).div_ceil(page_size),
        };
        let weight_pages: Vec<_> = weights.iter().map(pages_of).collect();
        let page_count = weight_pages.iter().map(|pages| pages.end).max().unwrap_or(0);

        let mut step_weights = Lists::default();
        let mut seen = Seen::new(weights.len());
        for (step, ids) in order.steps().enumerate() {
            step_weights.push(ids.iter().copied().filter(|&id| id < weights.len() && seen.first_in(step, id)));
        }
        for id in (0..weights.len()).filter(|&id| !seen.ever(id)) {
            step_weights.push([id]);
        }

        let mut step_pages = Lists::default();
        let mut seen = Seen::new(page_count);
        for (step, ids) in step_weights.iter().enumerate() {
            let pages = ids.iter().flat_map(|&id| weight_pages[id].clone());
            step_pages.push(pages.filter(|&page| seen.first_in(step, page)));
        }

        let (mut uses, mut first_pieces, mut pieces) = (Vec::new(), vec![None; weights.len()], 0);
        for (step, ids) in step_weights.iter().take(order.len()).enumerate() {
            uses.extend(ids.iter().map(|&id| {
                let pages = weight_pages[id].clone();
                let first_piece = *first_pieces[id].get_or_insert_with(|| {
                    pieces += pages.len();
                    pieces - pages.len()
                });
                Use { step, weight: weights[id], pages, first_piece }
            }));
        }

        Self {
            page_size,
            weights,
            weight_pages,
            pass_steps: order.len(),
            page_steps: step_pages.transposed(page_count),
            step_weights,
            step_pages,
            uses,
            used_pages: (0..page_count).filter(|&page| seen.ever(page)).count(),
            budget_pages: problem.budget.saturating_sub(problem.activation_bytes) / page_size,
        }
    }

    pub fn page_count(&self) -> usize {
        self.page_steps.len()
    }

    pub fn stray_steps(&self) -> Range<usize> {
        self.pass_steps..self.step_pages.len()
    }

    pub fn all_resident(&self) -> Vec<Placement> {
        let placement = |steps: &[usize]| if steps.is_empty() { Placement::Unused } else { Placement::Resident };
        self.page_steps.iter().map(placement).collect()
    }

    pub fn bytes_in_page(&self, Weight { offset, size, .. }: Weight, page: usize) -> usize {
        (offset + size).min((page + 1) * self.page_size) - offset.max(page * self.page_size)
    }

    /// The number of separate times that a pass uses the page. Consecutive steps count once.
    pub fn visits(&self, page: usize) -> usize {
        let steps = &self.page_steps[page];
        let in_pass = &steps[..steps.partition_point(|&step| step < self.pass_steps)];
        in_pass.chunk_by(|&step, &next| step + 1 == next).count()
    }
}

/// Drops repeats within each of a series of rounds, with nothing to clear between them.
pub struct Seen(Vec<usize>);

impl Seen {
    const NEVER: usize = usize::MAX;

    pub fn new(item_limit: usize) -> Self {
        Self(vec![Self::NEVER; item_limit])
    }

    pub fn first_in(&mut self, round: usize, item: usize) -> bool {
        std::mem::replace(&mut self.0[item], round) != round
    }

    pub fn is_in(&self, round: usize, item: usize) -> bool {
        self.0[item] == round
    }

    pub fn ever(&self, item: usize) -> bool {
        self.0[item] != Self::NEVER
    }
}
