//! Orders and estimates, and the planner by itself.

use super::convert::{list, read_sized, write_sized};
use super::errors::{vramp_error_t, without_driver};
use crate::clients::model::MOST_WEIGHTS;
use crate::error::{ErrorKind, Result};
use crate::plan::{self, Estimate, Order, Placement, Problem, SourceKind, Weight};
use crate::size::Bytes;

/// A weight's number. Each model counts from zero, in the order of declaration.
pub type vramp_weight_t = usize;

/// The most weights, counting repeats, that an order can name.
pub const VRAMP_MAX_ORDER: usize = 16777216;

/// The most pages that a problem's weights may span, and that its order may name, counting repeats.
pub const VRAMP_MAX_PLAN_PAGES: usize = 16777216;

/// In a plan, a page that has memory of its own.
pub const VRAMP_PLAN_RESIDENT: i64 = -1;
/// In a plan, a page that no weight touches.
pub const VRAMP_PLAN_UNUSED: i64 = -2;

/// What a plan would do.
#[repr(C)]
pub struct vramp_estimate_t {
    /// Set this to the size of the struct before the call.
    pub struct_size: usize,
    /// The smallest budget that would work at all.
    pub least_budget: usize,
    pub resident_bytes: usize,
    pub ring_bytes: usize,
    /// Copied in each pass. Zero means that the model fits.
    pub streamed_bytes: usize,
    /// Host memory that the sources occupy. Files take none.
    pub host_bytes: usize,
    /// File bytes that are read again in each pass, and so should fit in the page cache.
    pub page_cache_bytes: usize,
    /// One pass, once the resident weights are loaded.
    pub pass_ns: u64,
    /// The part of `page_cache_bytes` that will not stay in RAM. Reading it counts towards `pass_ns`.
    pub storage_bytes: usize,
}

/// A model for `vramp_plan`. Its weights lie in a row of pages, and are copied from page-locked memory.
#[repr(C)]
pub struct vramp_problem_t {
    /// Set this to the size of the struct.
    pub struct_size: usize,
    /// The unit in which memory is given out, up to 4 GiB.
    pub page_size: usize,
    pub weight_count: usize,
    /// Where each weight starts. Weights may share a page, but no byte.
    pub offsets: *const usize,
    pub sizes: *const usize,
    /// The steps of a pass, as for `vramp_model_set_order`.
    pub order: *const vramp_weight_t,
    pub step_sizes: *const usize,
    pub step_count: usize,
    /// The device memory for weights, resident and streamed.
    pub budget: usize,
    pub link_bytes_per_second: f64,
    /// A pass with every weight resident, or zero if that is unknown.
    pub compute_seconds: f64,
    /// The time of each step, which takes precedence, or null.
    pub step_seconds: *const f64,
}

pub(super) unsafe fn read_order(weights: *const usize, step_sizes: *const usize, step_count: usize) -> Result<Order> {
    // SAFETY: each pointer is null or to a list of the length given.
    let sizes = (!step_sizes.is_null())
        .then(|| unsafe { list(step_sizes, step_count, VRAMP_MAX_ORDER, "step_sizes") })
        .transpose()?;
    let count = sizes.map_or(step_count, |sizes| sizes.iter().fold(0, |sum, size| size.saturating_add(sum)));
    // SAFETY: as above.
    let (mut rest, mut order) = (unsafe { list(weights, count, VRAMP_MAX_ORDER, "weights") }?, Order::default());
    for step in 0..step_count {
        let ids = rest.split_off(..sizes.map_or(1, |sizes| sizes[step])).filter(|ids| !ids.is_empty());
        order.push(ids.ok_or_else(|| ErrorKind::InvalidArgument.because(format!("step {step} has no weight")))?);
    }
    Ok(order)
}

impl From<Estimate> for vramp_estimate_t {
    fn from(found: Estimate) -> Self {
        let time = std::time::Duration::try_from_secs_f64(found.seconds).ok();
        Self {
            struct_size: size_of::<Self>(),
            least_budget: found.least_budget,
            resident_bytes: found.resident_bytes,
            ring_bytes: found.ring_bytes,
            streamed_bytes: found.streamed_bytes,
            host_bytes: found.host_bytes,
            page_cache_bytes: found.page_cache_bytes,
            storage_bytes: found.storage_bytes,
            pass_ns: time.and_then(|time| time.as_nanos().try_into().ok()).unwrap_or(u64::MAX),
        }
    }
}

/// Decides which pages stay on the device and how the rest share a ring, for an engine that does its own allocation
/// and copying. It needs no GPU and no driver.
///
/// Each of `pages` receives `VRAMP_PLAN_RESIDENT`, `VRAMP_PLAN_UNUSED`, or the page of the ring that it is copied to before
/// each use. No step needs one page of the ring twice. `pages` may be null, for the estimate alone. A budget that is too
/// small gives `VRAMP_ERROR_OUT_OF_MEMORY`, and the message has the smallest that would work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_plan(
    problem: *const vramp_problem_t,
    pages: *mut i64,
    page_count: usize,
    estimate: *mut vramp_estimate_t,
) -> vramp_error_t {
    // SAFETY: each pointer is null, or valid for the length given, and zero is valid for every field.
    without_driver(|| unsafe {
        let given = read_sized(problem, "problem")?;
        let [offsets, sizes] = [(given.offsets, "problem->offsets"), (given.sizes, "problem->sizes")]
            .map(|(first, name)| list(first, given.weight_count, MOST_WEIGHTS, name));
        let weight = |(&offset, &size)| Weight { offset, size, source: SourceKind::Locked };
        let timed_steps = if given.step_seconds.is_null() { 0 } else { given.step_count };
        let problem = Problem {
            page_size: given.page_size,
            weights: &offsets?.iter().zip(sizes?).map(weight).collect::<Vec<_>>(),
            order: &read_order(given.order, given.step_sizes, given.step_count)?,
            budget: given.budget,
            activation_bytes: 0,
            least_ring_pages: 0,
            link_bytes_per_second: given.link_bytes_per_second,
            compute_seconds: given.compute_seconds,
            step_seconds: list(given.step_seconds, timed_steps, VRAMP_MAX_ORDER, "problem->step_seconds")?,
        };
        let written = if pages.is_null() { 0 } else { list(pages, page_count, VRAMP_MAX_PLAN_PAGES, "pages")?.len() };
        let spanned = plan::check_input(&problem, VRAMP_MAX_PLAN_PAGES)?;
        if !pages.is_null() && written < spanned {
            let rule = format!("`page_count` must be at least {spanned}, the pages that the weights span");
            return Err(ErrorKind::InvalidArgument.because(rule));
        }
        let plan = plan::plan(&problem).map_err(|refusal| {
            let (budget, least) = (Bytes(problem.budget), refusal.least_budget);
            ErrorKind::OutOfMemory.because(format!("a budget of {budget} is too small; the least is {least} bytes"))
        })?;
        write_sized(estimate, "estimate", &plan.estimate.into())?;
        for page in 0..written {
            pages.add(page).write(match plan.pages.get(page) {
                Some(Placement::Resident) => VRAMP_PLAN_RESIDENT,
                Some(Placement::Ring(slot)) => slot.cast_signed() as i64,
                Some(Placement::Unused) | None => VRAMP_PLAN_UNUSED,
            });
        }
        Ok(())
    })
}
