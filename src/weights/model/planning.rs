//! Feeds the planner what a model has learned, and puts its plans into force.

use std::sync::Arc;

use super::{HeapUse, Model, Supply};
use crate::arena::Arena;
use crate::error::{Error, ErrorKind, Result};
use crate::plan::{self, Estimate, Plan, PlanCache, Problem, SourceKind, TooSmall};
use crate::size::{Bytes, GIB, MIB};

/// PCIe 4 with sixteen lanes. It stands in until enough has been copied to tell.
const ASSUMED_LINK_SPEED: f64 = 24e9;
const BYTES_TO_KNOW_LINK_SPEED: usize = 256 * MIB;
/// Stands for every budget that holds the whole model, so that they share a plan.
const AMPLE: usize = GIB * GIB;
/// The timings are first trusted after this many passes, and a plan that uses them must be this much faster.
const PASSES_TO_TIME: u64 = 2;
const LEAST_SPEED_UP: f64 = 1.02;

#[derive(Default)]
pub(super) struct Planning {
    cache: PlanCache,
    /// `None` when it must be made again before the next use.
    pub plan: Option<Arc<Plan>>,
    /// For each step, the least compute time seen. Infinite until there is one.
    seen_seconds: Vec<f64>,
    /// What the plans are made with. It is fixed once, so that they can be cached.
    step_seconds: Option<Vec<f64>>,
    /// The count of remaps when the ring last outgrew its plan.
    outgrown_at: Option<u64>,
    least_ring_pages: usize,
}

impl Planning {
    pub fn weights_changed(&mut self) {
        self.cache.clear();
        self.order_changed();
    }

    pub fn order_changed(&mut self) {
        (self.plan, self.seen_seconds, self.step_seconds) = (None, Vec::new(), None);
        (self.outgrown_at, self.least_ring_pages) = (None, 0);
    }

    pub fn streamed_bytes(&self) -> usize {
        self.plan.as_ref().map_or(0, |plan| plan.estimate.streamed_bytes)
    }

    pub fn plans_made(&self) -> u64 {
        self.cache.plans_made()
    }
}

fn too_small(budget: usize, TooSmall { least_budget }: TooSmall) -> Error {
    ErrorKind::OutOfMemory.because(format!(
        "a budget of {} is below the model's largest step; the smallest that works is {} ({least_budget} bytes)",
        Bytes(budget),
        Bytes(least_budget)
    ))
}

impl Model {
    fn pass(&self) -> usize {
        self.schedule.order.len()
    }

    /// Notes an acquire, and says whether the plan is due for a review.
    pub fn note_step(&mut self, ids: &[usize], after_another_model: bool) -> bool {
        // Holding most of the model at once, as for a CUDA graph, says nothing of how it would stream.
        let is_wholesale = ids.len() > 2 && 2 * ids.len() > self.catalog.count();
        if !is_wholesale && self.schedule.learn(ids) {
            self.planning.order_changed();
        }
        // Otherwise a model that has slept would stream until its next review, however much room there is.
        let has_lost_all = self.paging.squeezed && self.held_bytes() == 0;
        self.budget.step(after_another_model) || self.planning.plan.is_none() || has_lost_all
    }

    pub fn heap_need(&mut self, now: HeapUse) -> usize {
        // Beside a full region the heap has had to make do, and it grows as soon as it has room.
        let pent_up = if self.region.is_some() && self.budget.planned == 0 { now.reserved / 2 } else { 0 };
        self.budget.heap_need(now, self.pass()) + pent_up
    }

    pub fn activation_bytes(&self) -> usize {
        self.budget.activation_bytes
    }

    pub(super) fn read_meter(&mut self) {
        let Self { link: Some(link), readings, planning, schedule, catalog, .. } = self else { return };
        let (order, seen) = (&schedule.order, &mut planning.seen_seconds);
        seen.resize(order.len(), f64::INFINITY);
        let is_timing = planning.step_seconds.is_none();
        // Each position is the one after its step. The time between two waits is shared out by size.
        link.meter.read(readings, |from, to, seconds| {
            if is_timing && from.max(to) < order.len() {
                let steps = (0..(to + order.len() - from) % order.len())
                    .map(|step| (from + step + order.len() - 1) % order.len());
                let size =
                    |step| order.step(step).iter().map(|id| catalog.weights[*id].source.len() as f64).sum::<f64>();
                let total = steps.clone().map(size).sum::<f64>().max(1.0);
                steps.for_each(|step| seen[step] = seen[step].min(seconds * size(step) / total));
            }
        });
    }

    fn link_speed(&self) -> f64 {
        let (bytes, seconds) = (self.readings.measured_bytes, self.readings.link_busy.as_secs_f64());
        if bytes >= BYTES_TO_KNOW_LINK_SPEED && seconds > 0.0 { bytes as f64 / seconds } else { ASSUMED_LINK_SPEED }
    }

    fn with_problem<T>(&mut self, budget: usize, solve: impl FnOnce(Problem, &mut PlanCache) -> T) -> T {
        self.schedule.cover(self.catalog.weights.len());
        let describe = |weight: &super::catalog::Weight| plan::Weight {
            offset: weight.offset,
            size: weight.source.len(),
            // Host memory is page-locked as soon as it streams.
            source: if weight.source.is_file() { SourceKind::File } else { SourceKind::Locked },
        };
        let weights: Vec<_> = self.catalog.weights.iter().map(describe).collect();
        let step_seconds = self.planning.step_seconds.as_deref().unwrap_or_default();
        let problem = Problem {
            page_size: self.catalog.page_size,
            weights: &weights,
            order: &self.schedule.order,
            budget,
            activation_bytes: self.budget.activation_bytes,
            least_ring_pages: self.planning.least_ring_pages,
            link_bytes_per_second: self.link_speed(),
            compute_seconds: step_seconds.iter().sum(),
            step_seconds,
        };
        solve(problem, &mut self.planning.cache)
    }

    /// Zero for either figure stands for what has been measured.
    pub fn estimate(
        &mut self,
        budget: Option<usize>,
        supply: Supply,
        compute_seconds: f64,
        link: f64,
    ) -> Result<Estimate> {
        let budget = budget.unwrap_or(self.budget.offer(supply, self.pass(), true));
        self.with_problem(budget, |mut problem, _| {
            if compute_seconds > 0.0 {
                (problem.compute_seconds, problem.step_seconds) = (compute_seconds, &[]);
            }
            problem.link_bytes_per_second = if link > 0.0 { link } else { problem.link_bytes_per_second };
            plan::plan(&problem).map(|plan| plan.estimate).map_err(|refusal| too_small(budget, refusal))
        })
    }

    /// Refuses a limit that no plan can keep. Call `review` next.
    pub fn set_limit(&mut self, limit: Option<usize>) -> Result<()> {
        limit.map_or(Ok(()), |limit| self.plan_for(limit).map(drop).map_err(|refusal| too_small(limit, refusal)))?;
        (self.budget.limit, self.planning.plan) = (limit, None);
        Ok(())
    }

    fn plan_for(&mut self, budget: usize) -> Result<Arc<Plan>, TooSmall> {
        self.with_problem(budget, |problem, cache| {
            let whole = cache.plan(&Problem { budget: AMPLE, ..problem })?;
            let fits = whole.estimate.resident_bytes.saturating_add(problem.activation_bytes) <= budget;
            if fits { Ok(whole) } else { cache.plan(&problem) }
        })
    }

    /// Says whether the first timings have just shown a faster plan.
    fn adopt_timings(&mut self) -> bool {
        let (Some(plan), None) = (self.planning.plan.clone(), &self.planning.step_seconds) else { return false };
        if plan.estimate.streamed_bytes == 0 || self.budget.passes_since_plan(self.pass()) < PASSES_TO_TIME {
            return false;
        }
        let seen = &self.planning.seen_seconds;
        // The host runs ahead of the device, so the timings may not be in yet.
        if 10 * seen.iter().filter(|seconds| seconds.is_finite()).count() < 9 * self.pass() {
            return false;
        }
        self.planning.step_seconds =
            Some(seen.iter().map(|seconds| if seconds.is_finite() { *seconds } else { 0.0 }).collect());
        self.with_problem(self.budget.planned, |problem, cache| {
            cache
                .plan(&problem)
                .is_ok_and(|timed| plan::seconds(&problem, &plan) > LEAST_SPEED_UP * plan::seconds(&problem, &timed))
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

    /// Makes a new plan if one is called for, and says how much more memory it counts on than the model has.
    pub fn review(&mut self, arena: &mut Arena, supply: Supply, greedy: bool) -> Result<usize> {
        self.read_meter();
        let (pass, has_news) = (self.pass(), self.adopt_timings() | self.adopt_ring_size());
        let mut keeps_budget = false;
        if let Some(plan) = &self.planning.plan {
            let Estimate { resident_bytes, ring_bytes, least_budget, .. } = plan.estimate;
            let is_short = supply.plain < resident_bytes + ring_bytes && self.budget.planned > least_budget;
            let offered = self.budget.offer(supply, pass, greedy);
            let can_grow = plan.ring_pages > 0
                && (self.budget.is_worth_growing(offered, plan.used_pages() * self.catalog.page_size, pass)
                    || (greedy && offered > self.budget.planned));
            if self.paging.squeezed || is_short {
                self.budget.note_squeeze(pass);
            } else if !can_grow && !has_news {
                // What was held when the plan came into force, or was mapped for weights held together, can go now.
                if self.held_bytes() > resident_bytes + ring_bytes {
                    self.paging.adopt(arena, &mut self.catalog, plan);
                    self.schedule.restart();
                }
                return Ok(0);
            } else {
                keeps_budget = !can_grow;
            }
        }
        let offered = if keeps_budget { self.budget.planned } else { self.budget.offer(supply, pass, greedy) };
        let (budget, plan) = match self.plan_for(offered) {
            Ok(plan) => (offered, plan),
            // Reclaim may yet find the rest.
            Err(TooSmall { least_budget }) if self.budget.limit.is_none_or(|limit| least_budget <= limit) => {
                (least_budget, self.plan_for(least_budget).map_err(|refusal| too_small(least_budget, refusal))?)
            }
            // One step of the learned order is too large, but the others need not fail for it.
            Err(_) if self.schedule.unlearn() => {
                self.planning.order_changed();
                return self.review(arena, supply, greedy);
            }
            Err(refusal) => return Err(too_small(self.budget.limit.unwrap_or(offered), refusal)),
        };
        tracing::debug!(budget = %Bytes(budget), steps = self.pass(), ring = %Bytes(plan.estimate.ring_bytes), streamed = %Bytes(plan.estimate.streamed_bytes), "planned");
        self.paging.adopt(arena, &mut self.catalog, &plan);
        self.blocker = None;
        self.schedule.set_segments(&plan.segment_ends);
        self.budget.note_plan(budget);
        let wanted = plan.estimate.resident_bytes + plan.estimate.ring_bytes;
        self.planning.plan = Some(plan);
        Ok(wanted.saturating_sub(supply.plain))
    }
}
