//! From a problem to a plan and its estimate.

use super::layout::Layout;
use super::timings::Timings;
use super::{Estimate, Plan, Problem, SourceKind, TooSmall, search, segments, simulate, slots, validate};

/// Plans for the budget. A model that fits is all resident and has no ring.
pub fn plan(problem: &Problem) -> Result<Plan, TooSmall> {
    let layout = Layout::new(problem);
    let tightest = slots::tightest(&layout);
    let least_budget = (tightest.ring_pages * problem.page_size).saturating_add(problem.activation_bytes);
    if problem.budget < least_budget {
        return Err(TooSmall { least_budget });
    }

    let timings = Timings::new(problem, &layout);
    let mut plan = if layout.used_pages <= layout.budget_pages {
        let pages = layout.all_resident();
        Plan { segment_ends: segments::unmerged(&layout, &pages), pages, ..Plan::default() }
    } else {
        search::fastest(&layout, &timings, problem.least_ring_pages, tightest)
    };
    debug_assert!(validate::check(&layout, &plan).is_ok());

    let traffic = simulate::Traffic::new(&layout, &timings, &plan);
    let in_host_memory = problem.weights.iter().filter(|weight| weight.source != SourceKind::File);
    plan.estimate = Estimate {
        storage_bytes: 0,
        least_budget,
        resident_bytes: plan.resident_pages() * problem.page_size,
        ring_bytes: plan.ring_pages * problem.page_size,
        streamed_bytes: traffic.streamed_bytes,
        host_bytes: in_host_memory.map(|weight| weight.size).sum(),
        page_cache_bytes: traffic.file_bytes,
        seconds: traffic.pass_seconds(&timings.step_seconds),
    };
    Ok(plan)
}

/// One steady pass of `plan` under this problem's timings. The plan must be for the same weights and order.
pub fn seconds(problem: &Problem, plan: &Plan) -> f64 {
    let layout = Layout::new(problem);
    let timings = Timings::new(problem, &layout);
    simulate::Traffic::new(&layout, &timings, plan).pass_seconds(&timings.step_seconds)
}
