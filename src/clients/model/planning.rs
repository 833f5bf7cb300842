//! What a model has learned for its plans, and a copy of it to plan with while the device's lock is let go.

use std::sync::Arc;

use crate::error::{Error, ErrorKind, Result};
use crate::plan::{self, Estimate, Order, Plan, PlanCache, Problem, TooSmall};
use crate::size::{Bytes, GIB};

/// Stands for every budget that holds the whole model, so that they share a plan.
const AMPLE: usize = GIB * GIB;
/// A plan that uses the measured timings must be this much faster.
const LEAST_SPEED_UP: f64 = 1.02;

#[derive(Default)]
pub(super) struct Planning {
    /// The draft has it while there is one.
    pub cache: PlanCache,
    pub plans_made: u64,
    /// `None` when it must be made again before the next use.
    pub plan: Option<Arc<Plan>>,
    /// For each step, the least compute time seen lately. Infinite until there is one.
    pub seen_seconds: Vec<f64>,
    /// What the plans are made with. It seldom changes, so that they can be cached.
    pub step_seconds: Option<Vec<f64>>,
    pub is_timed: bool,
    /// How many steps have been timed since the plan came into force.
    pub samples: usize,
    /// The count of remaps when the ring last outgrew its plan.
    pub outgrown_at: Option<u64>,
    pub least_ring_pages: usize,
}

impl Planning {
    pub fn weights_changed(&mut self) {
        self.cache.clear();
        self.order_changed();
    }

    pub fn order_changed(&mut self) {
        (self.plan, self.seen_seconds, self.step_seconds) = (None, Vec::new(), None);
        (self.outgrown_at, self.least_ring_pages, self.is_timed) = (None, 0, false);
    }

    pub fn streamed_bytes(&self) -> usize {
        self.plan.as_ref().map_or(0, |plan| plan.estimate.streamed_bytes)
    }
}

fn too_small(budget: usize, TooSmall { least_budget }: TooSmall) -> Error {
    ErrorKind::OutOfMemory.because(format!(
        "a budget of {} is below the model's largest step; the smallest that works is {} ({least_budget} bytes)",
        Bytes(budget),
        Bytes(least_budget)
    ))
}

/// Hand it back to `Model::end_draft`.
pub struct Draft {
    pub(super) cache: PlanCache,
    pub(super) page_size: usize,
    pub(super) weights: Vec<plan::Weight>,
    /// Those that are read in place, which have no size in `weights`. The first gains most from being resident.
    pub(super) in_place: Vec<plan::Weight>,
    pub(super) order: Order,
    pub(super) limit: Option<usize>,
    pub(super) activation_bytes: usize,
    pub(super) least_ring_pages: usize,
    pub(super) link_bytes_per_second: f64,
    pub(super) step_seconds: Vec<f64>,
}

impl Draft {
    fn problem(&mut self, budget: usize) -> (Problem<'_>, &mut PlanCache, &[plan::Weight]) {
        let problem = Problem {
            page_size: self.page_size,
            weights: &self.weights,
            order: &self.order,
            budget,
            activation_bytes: self.activation_bytes,
            least_ring_pages: self.least_ring_pages,
            link_bytes_per_second: self.link_bytes_per_second,
            compute_seconds: self.step_seconds.iter().sum(),
            step_seconds: &self.step_seconds,
        };
        (problem, &mut self.cache, &self.in_place)
    }

    /// Zero for either figure stands for what has been measured.
    pub fn estimate(&mut self, budget: usize, compute_seconds: f64, link: f64) -> Result<Estimate> {
        let (mut problem, _, in_place) = self.problem(budget);
        if compute_seconds > 0.0 {
            (problem.compute_seconds, problem.step_seconds) = (compute_seconds, &[]);
        }
        problem.link_bytes_per_second = if link > 0.0 { link } else { problem.link_bytes_per_second };
        let plan = plan::plan(&problem).map_err(|refusal| too_small(budget, refusal))?;
        Ok(plan::with_whole_weights(&plan, &problem, in_place).estimate)
    }

    fn plan_for(&mut self, budget: usize) -> Result<Arc<Plan>, TooSmall> {
        let (problem, cache, in_place) = self.problem(budget);
        let whole = cache.plan(&Problem { budget: AMPLE, ..problem })?;
        let fits = whole.estimate.resident_bytes.saturating_add(problem.activation_bytes) <= budget;
        let plan = if fits { whole } else { cache.plan(&problem)? };
        Ok(if in_place.is_empty() { plan } else { Arc::new(plan::with_whole_weights(&plan, &problem, in_place)) })
    }

    /// Refuses a budget that no plan can keep.
    pub fn plan_within(&mut self, budget: usize) -> Result<Arc<Plan>> {
        self.plan_for(budget).map_err(|refusal| too_small(budget, refusal))
    }

    /// Plans for what is offered, or for the least that works if the model's limit allows that. Gives the budget too.
    pub fn plan_near(&mut self, offered: usize) -> Result<(usize, Arc<Plan>)> {
        match self.plan_for(offered) {
            Ok(plan) => Ok((offered, plan)),
            // Reclaim may yet find the rest.
            Err(TooSmall { least_budget }) if self.limit.is_none_or(|limit| least_budget <= limit) => {
                Ok((least_budget, self.plan_within(least_budget)?))
            }
            Err(refusal) => Err(too_small(self.limit.unwrap_or(offered), refusal)),
        }
    }

    pub fn can_beat(&mut self, budget: usize, plan: &Plan) -> bool {
        let (problem, cache, _) = self.problem(budget);
        let is_faster =
            |timed: Arc<Plan>| plan::seconds(&problem, plan) > LEAST_SPEED_UP * plan::seconds(&problem, &timed);
        cache.plan(&problem).is_ok_and(is_faster)
    }
}
