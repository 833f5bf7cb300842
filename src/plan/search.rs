//! Tries a few segment lengths and ring sizes, and keeps the plan that simulates fastest.

use super::groups::Groups;
use super::layout::Layout;
use super::ring_sizes::rings_holding;
use super::simulate::Traffic;
use super::timings::{COPY_SECONDS, Timings};
use super::validate::{self, Prefetch};
use super::{Placement, Plan, ranking, segments, slots};

/// A plan without room for every prefetch wins only where the room would cost more than this.
const CRAMPED_PENALTY: f64 = 1.25;
/// The ratio of streamed to resident pages must change by this factor before the grouping is chosen again.
const REGROUPING_FACTOR: f64 = 1.25;
/// Among plans that hide all their copies, the one that copies least is the safest.
const LINK_TIME_WEIGHT: f64 = 0.02;
/// Unknown compute is taken to last this part of the copies' time: enough to need overlap, but not a large ring.
const UNKNOWN_COMPUTE: f64 = 0.1;
/// A pass this close to its busier stream has no stalls left for a larger ring to remove.
const NO_STALLS: f64 = 1.001;

/// For a model that does not fit, and a budget that holds the `tightest` plan.
pub fn fastest(layout: &Layout, timings: &Timings, least_ring_pages: usize, tightest: Plan) -> Plan {
    let search_within = |budget_pages| Search::new(layout, timings, budget_pages, least_ring_pages);

    // Another grouping streams other pages, and near ties between them fall either way from one budget to the next.
    let mut trial = search_within(rounded_down_budget(layout).max(tightest.ring_pages));
    // Where a few steps take nearly all the time, groups of equal time are few and need a huge ring.
    for fractions in std::iter::once(&timings.step_fractions).chain(&timings.byte_fractions) {
        for count in trial.group_counts() {
            trial.try_usual_rings(&Groups::even(fractions, count));
        }
    }
    let mut search = search_within(layout.budget_pages);
    if let Some(best) = trial.best {
        search.try_usual_rings(&best.groups);
    }
    if let Some(best) = search.best.take_if(|best| best.prefetch == Prefetch::Always) {
        return best.plan;
    }

    let groups = Groups::single_steps(&timings.step_fractions);
    let ranking = ranking::rank(layout, &groups);
    search.try_growing_rings(&groups, &ranking);
    match search.best {
        Some(best) => best.plan,
        None => last_resort(layout, &ranking, search.least_ring_pages, tightest),
    }
}

fn rounded_down_budget(layout: &Layout) -> usize {
    let ratio = (layout.used_pages - layout.budget_pages) as f64 / layout.budget_pages as f64;
    let rounded = REGROUPING_FACTOR.powf(ratio.log(REGROUPING_FACTOR).ceil());
    #[expect(clippy::cast_possible_truncation, reason = "below the number of pages")]
    let pages = (layout.used_pages as f64 / (1.0 + rounded)) as usize;
    pages.min(layout.budget_pages)
}

struct Search<'a> {
    layout: &'a Layout<'a>,
    timings: &'a Timings,
    budget_pages: usize,
    step_seconds: Vec<f64>,
    least_ring_pages: usize,
    best: Option<Candidate>,
}

struct Candidate {
    plan: Plan,
    groups: Groups,
    prefetch: Prefetch,
    score: f64,
}

#[derive(Clone, Copy, PartialEq)]
enum Fit {
    /// Some segment cannot be prefetched, or cannot be loaded at all.
    Cramped,
    Stalling,
    Ample,
}

impl<'a> Search<'a> {
    fn new(layout: &'a Layout, timings: &'a Timings, budget_pages: usize, least_ring_pages: usize) -> Self {
        let least_ring_pages = if least_ring_pages <= budget_pages { least_ring_pages.max(1) } else { 1 };
        let step_seconds = timings.step_seconds.clone();
        let mut search = Self { layout, timings, budget_pages, step_seconds, least_ring_pages, best: None };
        if search.step_seconds.iter().all(|&seconds| seconds == 0.0) {
            let pass_seconds = UNKNOWN_COMPUTE * search.least_link_seconds();
            search.step_seconds = timings.step_fractions.iter().map(|fraction| fraction * pass_seconds).collect();
        }
        search
    }

    /// How many pages must stream to make room for a ring of this size.
    fn streamed_pages(&self, ring_pages: usize) -> usize {
        self.layout.used_pages + ring_pages - self.budget_pages
    }

    fn least_link_seconds(&self) -> f64 {
        self.timings.transfer_seconds(self.streamed_pages(0) * self.layout.page_size)
    }

    /// Simple fractions of the number of steps, which tend to cut a model's repeated blocks alike.
    fn group_counts(&self) -> Vec<usize> {
        // Each group costs a segment and a copy, and the ring costs two groups' bytes. Their sum is least here.
        let ideal = (2.0 * self.least_link_seconds() / (self.timings.segment_seconds() + COPY_SECONDS)).sqrt();
        let ideal = ideal.max(3.0 * self.streamed_pages(0) as f64 / self.budget_pages as f64);
        let halvings =
            std::iter::successors(Some(2 * self.layout.pass_steps), |&count| (count > 2).then_some(count / 2));
        let mut counts: Vec<usize> =
            halvings.flat_map(|count| [count, count * 3 / 4]).filter(|&count| count > 0).collect();
        let distance = |count: usize| (count as f64 / ideal).ln().abs();
        counts.sort_by(|&count, &other| distance(count).total_cmp(&distance(other)));
        counts.truncate(4);
        counts
    }

    /// Two groups are the least that overlap. A little more absorbs the end of the lap, and a third uneven steps.
    fn try_usual_rings(&mut self, groups: &Groups) {
        let ranking = ranking::rank(self.layout, groups);
        let [one, two, three] = rings_holding(self.layout, groups, &ranking, self.budget_pages);
        let sizes = [two, two + 1, two + 2 + two / 16, (two + three) / 2, three, three + 2 + three / 8, 2 * two];
        let mut sizes = sizes.map(|size| size.clamp(self.least_ring_pages, self.budget_pages)).to_vec();
        if two >= self.budget_pages {
            sizes.push(one.max(self.least_ring_pages));
        }
        sizes.sort_unstable();
        sizes.dedup();
        for ring_pages in sizes {
            if self.try_ring(groups, &ranking, ring_pages) == Fit::Ample {
                break;
            }
        }
    }

    fn try_growing_rings(&mut self, groups: &Groups, ranking: &[usize]) {
        let [one, ..] = rings_holding(self.layout, groups, ranking, self.budget_pages);
        let mut ring_pages = one.max(self.least_ring_pages);
        while self.try_ring(groups, ranking, ring_pages) == Fit::Cramped && ring_pages < self.budget_pages {
            ring_pages = (ring_pages + ring_pages.div_ceil(2)).min(self.budget_pages);
        }
    }

    fn try_ring(&mut self, groups: &Groups, ranking: &[usize], ring_pages: usize) -> Fit {
        let layout = self.layout;
        let streamed = &ranking[..self.streamed_pages(ring_pages)];
        let Some(pages) = slots::in_rotation(layout, groups, streamed, ring_pages) else { return Fit::Cramped };
        let mut plan = Plan { pages, ring_pages, ..Plan::default() };
        segments::merge(layout, groups, &mut plan);
        let Some(prefetch) = validate_or_unmerge(layout, &mut plan) else { return Fit::Cramped };

        let traffic = Traffic::new(layout, self.timings, &plan);
        let (seconds, link_seconds) = (traffic.pass_seconds(&self.step_seconds), traffic.link_seconds());
        let (fit, penalty) = match prefetch {
            Prefetch::Cramped => (Fit::Cramped, CRAMPED_PENALTY),
            _ if seconds > NO_STALLS * link_seconds.max(self.step_seconds.iter().sum()) => (Fit::Stalling, 1.0),
            _ => (Fit::Ample, 1.0),
        };
        let score = (seconds + LINK_TIME_WEIGHT * link_seconds) * penalty;
        if self.best.as_ref().is_none_or(|best| score < best.score) {
            self.best = Some(Candidate { plan, groups: groups.clone(), prefetch, score });
        }
        fit
    }
}

pub fn validate_or_unmerge(layout: &Layout, plan: &mut Plan) -> Option<Prefetch> {
    validate::check(layout, plan).ok().or_else(|| {
        plan.segment_ends = segments::unmerged(layout, &plan.pages);
        validate::check(layout, plan).ok()
    })
}

/// Always valid, since making a page resident cannot cause a clash.
fn last_resort(layout: &Layout, ranking: &[usize], least_ring_pages: usize, mut plan: Plan) -> Plan {
    plan.ring_pages = plan.ring_pages.max(least_ring_pages);
    for &page in &ranking[layout.used_pages + plan.ring_pages - layout.budget_pages..] {
        plan.pages[page] = Placement::Resident;
    }
    plan.segment_ends = segments::unmerged(layout, &plan.pages);
    plan
}
