//! Tries a few segment lengths and ring sizes, and keeps the plan that simulates fastest.

use super::groups::Groups;
use super::layout::Layout;
use super::simulate::Traffic;
use super::timings::{COPY_SECONDS, SEGMENT_SECONDS, Timings};
use super::validate::{self, Prefetch};
use super::{Placement, Plan, SourceKind, ranking, segments, slots};

/// A plan without room for every prefetch wins only where the room would cost more than this.
const CRAMPED_PENALTY: f64 = 1.25;
/// Another grouping streams other pages, so it must be this much faster to replace the first.
const REGROUPING_PENALTY: f64 = 1.004;
/// Among plans that hide all their copies, the one that copies least is the safest.
const LINK_TIME_WEIGHT: f64 = 0.02;

/// For a model that does not fit, and a budget that holds the `tightest` plan.
pub fn fastest(layout: &Layout, timings: &Timings, least_ring_pages: usize, tightest: Plan) -> Plan {
    let mut search = Search {
        layout,
        timings,
        step_seconds: expected_step_seconds(layout, timings),
        least_ring_pages: if least_ring_pages <= layout.budget_pages { least_ring_pages.max(1) } else { 1 },
        best: None,
    };
    for (index, count) in group_counts(layout, timings).into_iter().enumerate() {
        search.try_usual_rings(&Groups::even(timings, count), if index == 0 { 1.0 } else { REGROUPING_PENALTY });
    }
    if search.has_room() {
        return search.best.map_or(tightest, |best| best.plan);
    }

    let groups = Groups::single_steps(timings);
    let ranking = ranking::rank(layout, &groups);
    search.try_growing_rings(&groups, &ranking);
    match search.best {
        Some(best) => best.plan,
        None => last_resort(layout, &ranking, search.least_ring_pages, tightest),
    }
}

struct Search<'a> {
    layout: &'a Layout<'a>,
    timings: &'a Timings,
    step_seconds: Vec<f64>,
    least_ring_pages: usize,
    best: Option<Candidate>,
}

struct Candidate {
    plan: Plan,
    prefetch: Prefetch,
    score: f64,
}

impl Search<'_> {
    fn has_room(&self) -> bool {
        self.best.as_ref().is_some_and(|best| best.prefetch == Prefetch::Always)
    }

    /// Two groups are the least that overlap. A little more absorbs the end of the lap, and a third uneven steps.
    fn try_usual_rings(&mut self, groups: &Groups, penalty: f64) {
        let ranking = ranking::rank(self.layout, groups);
        let [one, two, three] = rings_holding(self.layout, groups, &ranking);
        let sizes = [two, two + 1, two + 2 + two / 16, (two + three) / 2, three, three + 2 + three / 8, 2 * two];
        let mut sizes = sizes.map(|size| size.clamp(self.least_ring_pages, self.layout.budget_pages)).to_vec();
        if two >= self.layout.budget_pages {
            sizes.push(one.max(self.least_ring_pages));
        }
        sizes.sort_unstable();
        sizes.dedup();
        for ring_pages in sizes {
            self.try_ring(groups, &ranking, ring_pages, penalty);
        }
    }

    fn try_growing_rings(&mut self, groups: &Groups, ranking: &[usize]) {
        let [one, ..] = rings_holding(self.layout, groups, ranking);
        let mut ring_pages = one.max(self.least_ring_pages);
        while self.try_ring(groups, ranking, ring_pages, 1.0) != Some(Prefetch::Always)
            && ring_pages < self.layout.budget_pages
        {
            ring_pages = (ring_pages + ring_pages.div_ceil(2)).min(self.layout.budget_pages);
        }
    }

    fn try_ring(&mut self, groups: &Groups, ranking: &[usize], ring_pages: usize, penalty: f64) -> Option<Prefetch> {
        let layout = self.layout;
        let pages = slots::in_rotation(layout, groups, &ranking[..layout.streamed_pages(ring_pages)], ring_pages)?;
        let mut plan = Plan { pages, ring_pages, ..Plan::default() };
        segments::merge(layout, groups, &mut plan);
        let prefetch = validate_or_unmerge(layout, &mut plan)?;

        let traffic = Traffic::new(layout, self.timings, &plan);
        let seconds = traffic.pass_seconds(&self.step_seconds) + LINK_TIME_WEIGHT * traffic.link_seconds();
        let score = seconds * penalty * if prefetch == Prefetch::Cramped { CRAMPED_PENALTY } else { 1.0 };
        if self.best.as_ref().is_none_or(|best| score < best.score) {
            self.best = Some(Candidate { plan, prefetch, score });
        }
        Some(prefetch)
    }
}

pub fn validate_or_unmerge(layout: &Layout, plan: &mut Plan) -> Option<Prefetch> {
    validate::check(layout, plan).ok().or_else(|| {
        plan.segment_ends = segments::unmerged(layout, &plan.pages);
        validate::check(layout, plan).ok()
    })
}

fn least_link_seconds(layout: &Layout, timings: &Timings) -> f64 {
    timings.transfer_seconds(layout.streamed_pages(0) * layout.page_size, SourceKind::Locked)
}

/// Unknown compute is taken to last as long as the copies, which is where overlap is hardest and matters most.
fn expected_step_seconds(layout: &Layout, timings: &Timings) -> Vec<f64> {
    if timings.step_seconds.iter().any(|&seconds| seconds > 0.0) {
        return timings.step_seconds.clone();
    }
    let pass_seconds = least_link_seconds(layout, timings);
    timings.step_fractions.iter().map(|fraction| fraction * pass_seconds).collect()
}

/// The most promising first. They come from a ladder that the budget does not move, which keeps residency steady.
fn group_counts(layout: &Layout, timings: &Timings) -> Vec<usize> {
    // Each group costs a segment and a copy, and the ring costs two groups' bytes. Their sum is least here.
    let ideal = (2.0 * least_link_seconds(layout, timings) / (SEGMENT_SECONDS + COPY_SECONDS)).sqrt();
    let ideal = ideal.max(3.0 * layout.streamed_pages(0) as f64 / layout.budget_pages as f64);
    let halvings = std::iter::successors(Some(2 * layout.pass_steps), |&count| (count > 2).then_some(count / 2));
    let mut counts: Vec<usize> = halvings.flat_map(|count| [count, count * 3 / 4]).filter(|&count| count > 0).collect();
    let distance = |count: usize| (count as f64 / ideal).ln().abs();
    counts.sort_by(|&count, &other| distance(count).total_cmp(&distance(other)));
    counts.truncate(4);
    counts
}

/// The smallest rings that hold any one, two and three consecutive groups, or the whole budget if none does.
///
/// A larger ring leaves fewer pages resident and so makes the groups larger. One sweep of the ranking settles both.
fn rings_holding(layout: &Layout, groups: &Groups, ranking: &[usize]) -> [usize; 3] {
    let count = groups.len();
    let in_pass = groups.steps().enumerate().flat_map(|(group, steps)| steps.map(move |_| group));
    let group_of: Vec<usize> = in_pass.chain(count..count + layout.stray_steps().len()).collect();
    let mut sizes = vec![0; count + layout.stray_steps().len()];
    let mut needs = [0; 3];
    let mut rings = [layout.budget_pages; 3];
    for (index, &page) in ranking.iter().enumerate() {
        for steps in layout.page_steps[page].chunk_by(|&step, &next| group_of[step] == group_of[next]) {
            let group = group_of[steps[0]];
            sizes[group] += 1;
            let near = |shift: usize| if group < count { sizes[(group + 2 * count + shift - 2) % count] } else { 0 };
            let around = [near(0), near(1), sizes[group], near(3), near(4)];
            for (reach, need) in needs.iter_mut().enumerate() {
                let windows = around[2 - reach..=2 + reach].windows(reach + 1);
                *need = windows.map(|window| window.iter().sum()).fold(*need, usize::max);
            }
        }
        let ring_pages = (index + 1).saturating_sub(layout.streamed_pages(0));
        for (ring, need) in rings.iter_mut().zip(needs) {
            if need <= ring_pages {
                *ring = ring_pages.min(*ring);
            }
        }
        if rings[2] <= ring_pages {
            break;
        }
    }
    rings
}

/// Always valid, since making a page resident cannot cause a clash.
fn last_resort(layout: &Layout, ranking: &[usize], least_ring_pages: usize, mut plan: Plan) -> Plan {
    plan.ring_pages = plan.ring_pages.max(least_ring_pages);
    for &page in &ranking[layout.streamed_pages(plan.ring_pages)..] {
        plan.pages[page] = Placement::Resident;
    }
    plan.segment_ends = segments::unmerged(layout, &plan.pages);
    plan
}
