//! Decides which pages stay resident and how the rest stream through a ring. See `docs/internals/planner.md`.

mod cache;
mod cycles;
mod groups;
mod history;
mod input;
mod layout;
mod lists;
mod order;
mod ranking;
mod ring_sizes;
mod search;
mod segments;
mod simulate;
mod slots;
#[cfg(test)]
mod tests;
mod timings;
mod validate;

pub use cache::PlanCache;
pub use history::History;
pub use input::check_input;
pub use order::Order;

use layout::Layout;
use timings::Timings;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SourceKind {
    /// Page-locked host memory.
    Locked,
    /// Ordinary host memory, which the driver copies several times more slowly.
    Pageable,
    /// A file read through the page cache.
    File,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Weight {
    pub offset: usize,
    pub size: usize,
    pub source: SourceKind,
}

#[derive(Clone, Copy, Debug)]
pub struct Problem<'a> {
    pub page_size: usize,
    /// A weight's index is its id. Weights never overlap.
    pub weights: &'a [Weight],
    /// Ids that name no weight are ignored.
    pub order: &'a Order,
    pub budget: usize,
    /// Comes out of the budget.
    pub activation_bytes: usize,
    /// A wish, dropped if it cannot be met.
    pub least_ring_pages: usize,
    pub link_bytes_per_second: f64,
    /// A whole pass, or 0 if unknown.
    pub compute_seconds: f64,
    /// One for each step, or empty if unknown. Takes precedence over `compute_seconds`.
    pub step_seconds: &'a [f64],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// No weight touches the page.
    Unused,
    Resident,
    /// Aliased onto this slot of the ring.
    Ring(usize),
}

impl Placement {
    pub fn slot(self) -> Option<usize> {
        match self {
            Self::Ring(slot) => Some(slot),
            Self::Unused | Self::Resident => None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Estimate {
    pub least_budget: usize,
    pub resident_bytes: usize,
    pub ring_bytes: usize,
    /// Copied in each pass.
    pub streamed_bytes: usize,
    /// Host memory that the sources occupy. Files cost none.
    pub host_bytes: usize,
    /// File bytes that are read again in each pass.
    pub page_cache_bytes: usize,
    /// Those of them that will not stay in RAM. The planner leaves this to its caller.
    pub storage_bytes: usize,
    /// One pass in steady state.
    pub seconds: f64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// By page, up to the last one used.
    pub pages: Vec<Placement>,
    pub ring_pages: usize,
    /// Exclusive step indexes, ascending; the last is the order's length. A segment may have nothing to load.
    pub segment_ends: Vec<usize>,
    pub estimate: Estimate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TooSmall {
    /// The smallest budget that would work, activations included.
    pub least_budget: usize,
}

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

impl Plan {
    pub fn resident_pages(&self) -> usize {
        self.pages.iter().filter(|&&placement| placement == Placement::Resident).count()
    }

    pub fn used_pages(&self) -> usize {
        self.pages.iter().filter(|&&placement| placement != Placement::Unused).count()
    }

    /// The steps of each segment.
    pub fn segments(&self) -> impl Iterator<Item = std::ops::Range<usize>> {
        lists::ranges(&self.segment_ends)
    }
}
