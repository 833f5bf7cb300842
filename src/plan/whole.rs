//! Spends what a plan leaves of its budget on weights that gain only if all their pages are resident.

use super::{Placement, Plan, Problem, Weight};

/// The plan with as many of `wanted` as fit, taken in order. A plan that streams has nothing left over.
pub fn with_whole_weights(plan: &Plan, problem: &Problem, wanted: &[Weight]) -> Plan {
    let (mut plan, page_size) = (plan.clone(), problem.page_size);
    let budget_pages = problem.budget.saturating_sub(problem.activation_bytes) / page_size;
    let mut spare_pages = if plan.ring_pages > 0 { 0 } else { budget_pages.saturating_sub(plan.resident_pages()) };
    for weight in wanted {
        let pages = weight.offset / page_size..(weight.offset + weight.size).div_ceil(page_size);
        plan.pages.resize(plan.pages.len().max(pages.end), Placement::Unused);
        let lacking = plan.pages[pages.clone()].iter().filter(|page| **page != Placement::Resident).count();
        if lacking <= spare_pages {
            plan.pages[pages].fill(Placement::Resident);
            plan.estimate.resident_bytes += lacking * page_size;
            spare_pages -= lacking;
        } else {
            plan.pages_left_out += lacking;
        }
        plan.estimate.host_bytes += weight.size;
    }
    plan
}
