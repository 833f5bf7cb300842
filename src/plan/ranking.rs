//! The order in which pages give up residency.
//!
//! A plan streams a prefix of the ranking, so a small change of budget moves few pages.

use std::cmp::{Ordering, Reverse};
use std::collections::BinaryHeap;

use super::groups::Groups;
use super::layout::Layout;

/// Its multiples, modulo 1, spread evenly over any run of groups.
const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;

#[derive(Clone, Copy, Default)]
struct Rank {
    /// Streaming the page would grow the ring by more than it saves.
    outsize: bool,
    /// Link time for each pass, in copies of a page.
    cost: usize,
    /// How many pages a usual group streams by the time that this one does.
    level: f64,
}

impl Rank {
    fn compare(&self, other: &Self) -> Ordering {
        let tier = |rank: &Self| if rank.outsize { usize::MAX } else { rank.cost };
        tier(self).cmp(&tier(other)).then(self.level.total_cmp(&other.level))
    }
}

/// Every used page, the first to stream first.
pub fn rank(layout: &Layout, groups: &Groups) -> Vec<usize> {
    let mut ranker = Ranker::new(layout);
    ranker.rank_pass(groups);
    ranker.rank_strays();
    ranker.keep_runs_whole();
    let mut ranked: Vec<_> = ranker.ranks.iter().enumerate().filter_map(|(page, &rank)| Some((rank?, page))).collect();
    ranked.sort_by(|(rank, _), (other, _)| rank.compare(other));
    ranked.into_iter().map(|(_, page)| page).collect()
}

struct Ranker<'a> {
    layout: &'a Layout<'a>,
    weights_in_page: Vec<usize>,
    ranks: Vec<Option<Rank>>,
}

impl<'a> Ranker<'a> {
    fn new(layout: &'a Layout) -> Self {
        let mut weights_in_page = vec![0; layout.page_count()];
        for page in layout.weight_pages.iter().cloned().flatten() {
            weights_in_page[page] += 1;
        }
        Self { layout, weights_in_page, ranks: vec![None; layout.page_count()] }
    }

    /// A page belongs to the group that uses it first.
    fn rank_pass(&mut self, groups: &Groups) {
        let layout = self.layout;
        let outsize_level = 2.0 * layout.used_pages as f64 / groups.shares.iter().sum::<f64>();
        let (mut ids, mut pages) = (Vec::new(), Vec::new());
        for (group, steps) in groups.steps().enumerate() {
            // The largest weight first, and shared pages last, make the fewest copies.
            ids.extend(steps.flat_map(|step| &layout.step_weights[step]).copied());
            ids.sort_by_key(|&id| Reverse(layout.weights[id].size));
            for id in ids.drain(..) {
                for page in layout.weight_pages[id].clone() {
                    if self.ranks[page].is_none() {
                        self.ranks[page] = Some(Rank::default());
                        pages.push((layout.visits(page), page));
                    }
                }
            }
            pages.sort_by_key(|&(cost, page)| (cost, self.weights_in_page[page] > 1));
            for (index, (cost, page)) in pages.drain(..).enumerate() {
                let level = (index as f64 + dither(group)) / groups.shares[group];
                self.ranks[page] = Some(Rank { outsize: level > outsize_level, cost, level });
            }
        }
    }

    /// Pages that no pass uses cost nothing to stream, but the ring must be able to hold each such weight.
    fn rank_strays(&mut self) {
        let layout = self.layout;
        let mut sizes: BinaryHeap<_> = layout.stray_steps().map(|step| layout.step_pages[step].len()).collect();
        sizes.pop();
        // Past the second largest, each page streamed needs a slot to itself.
        let free_pages = sizes.pop().unwrap_or(0);
        for step in layout.stray_steps() {
            for (index, &page) in layout.step_pages[step].iter().enumerate() {
                let position = index as f64 + dither(step);
                self.ranks[page].get_or_insert(if index < free_pages {
                    Rank { outsize: false, cost: 0, level: position }
                } else {
                    // It grows with the ring, which holds two groups' shares.
                    Rank { outsize: false, cost: 1, level: position / 2.0 }
                });
            }
        }
    }

    /// A weight streams from its start, so a neighbour must not take its last page early and split the copy.
    fn keep_runs_whole(&mut self) {
        for pages in self.layout.weight_pages.iter().filter(|pages| pages.len() > 2) {
            for page in pages.start + 2..pages.end {
                if let (Some(previous), Some(rank)) = (self.ranks[page - 1], &mut self.ranks[page])
                    && rank.compare(&previous).is_lt()
                {
                    *rank = previous;
                }
            }
        }
    }
}

/// Staggers the groups, so that the pages of an incomplete level are spread over the whole pass.
fn dither(index: usize) -> f64 {
    ((index + 1) as f64 * GOLDEN_RATIO).fract()
}
