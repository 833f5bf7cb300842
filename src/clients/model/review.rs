//! When a model needs a new plan, and putting one into force.

use std::sync::Arc;

use super::Model;
use super::budget::{Activations, Supply};
use super::catalog::Weight;
use super::meter::Readings;
use super::planning::Draft;
use crate::plan::{self, Estimate, Plan, SourceKind};
use crate::residency::Residency;
use crate::size::{Bytes, MIB};

/// PCIe 4 with sixteen lanes. It stands in until enough has been copied to tell.
const ASSUMED_LINK_SPEED: f64 = 24e9;
const BYTES_TO_KNOW_LINK_SPEED: f64 = 200.0 * MIB as f64;
/// The timings are first trusted after this many passes.
const PASSES_TO_TIME: usize = 2;
/// The factor by which a pass's compute must change for it to be planned with anew.
const LEAST_CHANGE: f64 = 1.5;
/// A larger change of the budget may come from an input of another size.
const CHANGE_OF_INPUT: usize = 64 * MIB;

impl Model {
    fn pass(&self) -> usize {
        self.schedule.order.len()
    }

    /// Notes an acquire, and says whether the plan is due for a review.
    pub fn note_step(&mut self, ids: &[usize], after_another_model: bool) -> bool {
        // Holding most of the model at once, as for a CUDA graph, says nothing of how it would stream.
        let is_wholesale = ids.len() > 2 && 2 * ids.len() > self.catalog.count();
        // Nor do the steps that are left beside the leases.
        if !is_wholesale && !self.has_leases() && self.schedule.learn(ids) {
            self.planning.order_changed();
        }
        // Otherwise a model that has slept would stream until its next review, however much room there is.
        let has_lost_all = self.paging.squeezed && self.held_bytes() == 0;
        self.budget.step(after_another_model) || self.planning.plan.is_none() || has_lost_all
    }

    pub fn note_activations(&mut self, now: Activations) {
        self.budget.note_activations(now, self.pass());
    }

    pub fn activations_need(&self, now: Activations) -> usize {
        // Beside their full host they have had to make do, and they grow as soon as they have room.
        let pent_up = if self.is_guest && self.budget.planned == 0 { now.reserved / 2 } else { 0 };
        self.budget.activations_need(now) + pent_up
    }

    pub fn activation_bytes(&self) -> usize {
        self.budget.activation_bytes
    }

    pub fn read_meter(&mut self) {
        let Self { link: Some(link), readings, planning, schedule, catalog, .. } = self else { return };
        let (order, seen, samples) = (&schedule.order, &mut planning.seen_seconds, &mut planning.samples);
        seen.resize(order.len(), f64::INFINITY);
        let is_timing = !planning.is_timed;
        // Each position is the one after its step. The time between two waits is shared out by size.
        link.meter.read(readings, |from, to, seconds| {
            if is_timing && from.max(to) < order.len() {
                let steps = (0..(to + order.len() - from) % order.len())
                    .map(|step| (from + step + order.len() - 1) % order.len());
                let size = |step| {
                    order.step(step).iter().map(|id| catalog.weights[*id].streamable_bytes() as f64).sum::<f64>()
                };
                let total = steps.clone().map(size).sum::<f64>().max(1.0);
                *samples += steps.len();
                steps.for_each(|step| seen[step] = seen[step].min(seconds * size(step) / total));
            }
        });
    }

    fn link_speed(&self) -> f64 {
        let Readings { recent_bytes, recent_seconds, .. } = self.readings;
        let is_known = recent_bytes >= BYTES_TO_KNOW_LINK_SPEED && recent_seconds > 0.0;
        if is_known { recent_bytes / recent_seconds } else { ASSUMED_LINK_SPEED }
    }

    pub fn begin_draft(&mut self) -> Draft {
        self.schedule.cover(self.catalog.weights.len());
        let describe = |weight: &Weight| plan::Weight {
            offset: weight.offset,
            size: weight.source.len(),
            // Host memory is page-locked as soon as it streams.
            source: if weight.source.is_file() { SourceKind::File } else { SourceKind::Locked },
        };
        let may_be_resident = |weight: &&Weight| weight.may_be_resident_in_place() == Some(true);
        let mut in_place: Vec<_> = self.catalog.weights.iter().filter(may_be_resident).collect();
        in_place.sort_by(|one, other| other.share.unwrap_or(0.0).total_cmp(&one.share.unwrap_or(0.0)));
        let streamable = |weight: &Weight| plan::Weight { size: weight.streamable_bytes(), ..describe(weight) };
        Draft {
            cache: std::mem::take(&mut self.planning.cache),
            page_size: self.catalog.page_size,
            weights: self.catalog.weights.iter().map(streamable).collect(),
            in_place: in_place.into_iter().map(describe).collect(),
            order: self.schedule.order.clone(),
            limit: self.budget.limit,
            activation_bytes: self.budget.activation_bytes,
            least_ring_pages: self.planning.least_ring_pages,
            link_bytes_per_second: self.link_speed(),
            step_seconds: self.planning.step_seconds.clone().unwrap_or_default(),
        }
    }

    pub fn end_draft(&mut self, draft: Draft) {
        (self.planning.plans_made, self.planning.cache) = (draft.cache.plans_made(), draft.cache);
    }

    /// The budget that it would get if it took all that it could.
    pub fn largest_budget(&self, supply: Supply) -> usize {
        self.budget.offer(supply, self.pass(), true)
    }

    /// How much more it would take for nothing to stream.
    pub fn lacking(&self, supply: Supply) -> usize {
        let weights = match &self.planning.plan {
            Some(plan) if !plan.is_partial() => return 0,
            Some(plan) => (plan.used_pages() + plan.pages_left_out) * self.catalog.page_size,
            None => self
                .catalog
                .weights
                .iter()
                .map(Weight::streamable_bytes)
                .sum::<usize>()
                .next_multiple_of(self.catalog.page_size),
        };
        let whole = (weights + self.budget.activation_bytes).min(self.budget.limit.unwrap_or(usize::MAX));
        whole.saturating_sub(self.largest_budget(supply))
    }

    /// Review it next.
    pub fn set_limit(&mut self, limit: Option<usize>) {
        (self.budget.limit, self.planning.plan) = (limit, None);
    }

    /// It plans with the first timings. It takes them again after its memory has changed, which an input of another
    /// size causes. If they are news, this gives the budget and the plan for them to beat.
    pub fn adopt_timings(&mut self) -> Option<(usize, Arc<Plan>)> {
        let plan = self.planning.plan.clone().filter(|_| !self.planning.is_timed)?;
        if plan.estimate.streamed_bytes == 0 || self.budget.passes_since_plan(self.pass()) < PASSES_TO_TIME as u64 {
            return None;
        }
        let seen = &self.planning.seen_seconds;
        // The host runs ahead of the device, so the timings may not be in yet. A plan's first pass waits for the host.
        let is_covered = 10 * seen.iter().filter(|seconds| seconds.is_finite()).count() >= 9 * self.pass();
        if !is_covered || self.planning.samples < PASSES_TO_TIME * self.pass() {
            return None;
        }
        let seen: Vec<_> = seen.iter().map(|seconds| if seconds.is_finite() { *seconds } else { 0.0 }).collect();
        let change = |earlier: &Vec<f64>| (seen.iter().sum::<f64>() / earlier.iter().sum::<f64>()).ln().abs();
        let is_news = self.planning.step_seconds.as_ref().is_none_or(|earlier| change(earlier) > LEAST_CHANGE.ln());
        self.planning.is_timed = true;
        is_news.then(|| {
            self.planning.step_seconds = Some(seen);
            (self.budget.planned, plan)
        })
    }

    /// Says whether the ring has outgrown its plan a second time, which shows that the program holds more at once.
    fn adopt_ring_size(&mut self) -> bool {
        let pages = self.paging.ring_bytes() / self.catalog.page_size;
        let is_outgrown = self.planning.plan.as_ref().is_some_and(|plan| (1..pages).contains(&plan.ring_pages));
        let is_again = is_outgrown
            && self.planning.outgrown_at.replace(self.paging.remaps).is_some_and(|then| then < self.paging.remaps);
        let is_news = is_again && pages > self.planning.least_ring_pages;
        if is_news {
            self.planning.least_ring_pages = pages + pages / 2;
        }
        is_news
    }

    /// Gives the budget to plan for, if a new plan is called for.
    pub fn review(
        &mut self,
        residency: &mut Residency,
        supply: Supply,
        greedy: bool,
        can_be_faster: bool,
    ) -> Option<usize> {
        let (pass, has_news) = (self.pass(), can_be_faster | self.adopt_ring_size());
        self.describe(residency);
        if self.has_lingering_leases() {
            self.end_leases(residency);
        }
        let Some(plan) = self.planning.plan.clone() else { return Some(self.budget.offer(supply, pass, greedy)) };
        let Estimate { resident_bytes, ring_bytes, least_budget, .. } = plan.estimate;
        if self.paging.squeezed || (supply.plain < resident_bytes + ring_bytes && self.budget.planned > least_budget) {
            self.budget.note_squeeze(pass);
            return Some(self.budget.offer(supply, pass, greedy));
        }
        let offered = self.budget.offer(supply, pass, greedy);
        let whole = (plan.used_pages() + plan.pages_left_out) * self.catalog.page_size;
        let can_grow = self.budget.is_worth_growing(offered, whole, pass) || (greedy && offered > self.budget.planned);
        if plan.is_partial() && can_grow {
            return Some(offered);
        }
        // What was held when the plan came into force, or was mapped for weights held together, can go now.
        if !has_news && self.held_bytes() > resident_bytes + ring_bytes {
            self.conform(residency, &plan);
            self.schedule.restart();
        }
        has_news.then_some(offered.max(self.budget.planned))
    }

    /// Goes back to the order of declaration, and says whether there was a learned one.
    pub fn unlearn(&mut self) -> bool {
        self.schedule.unlearn().then(|| self.planning.order_changed()).is_some()
    }

    /// Puts a plan into force, and says how much memory it counts on.
    pub fn adopt(&mut self, residency: &mut Residency, budget: usize, plan: Arc<Plan>) -> usize {
        let Estimate { resident_bytes, ring_bytes, streamed_bytes, seconds, .. } = plan.estimate;
        tracing::debug!(budget = %Bytes(budget), steps = self.pass(), ring = %Bytes(ring_bytes), streamed = %Bytes(streamed_bytes), seconds, "planned");
        self.end_leases(residency);
        self.planning.plan = Some(plan.clone());
        self.conform(residency, &plan);
        self.blocker = None;
        self.schedule.set_segments(&plan.segment_ends);
        if budget.abs_diff(self.budget.planned) > CHANGE_OF_INPUT {
            (self.planning.is_timed, self.planning.seen_seconds) = (false, Vec::new());
        }
        self.planning.samples = 0;
        self.budget.note_plan(budget);
        resident_bytes + ring_bytes
    }

    fn conform(&mut self, residency: &mut Residency, plan: &Plan) {
        let resident = self.paging.resident_bytes();
        self.paging.adopt(residency, &mut self.catalog, plan);
        residency.owners.note_dropped(self.id, resident - self.paging.resident_bytes());
        self.describe(residency);
    }
}
