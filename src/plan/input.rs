//! Checks a problem that comes from outside, since the planner takes its input on trust.

use super::Problem;
use crate::error::{ErrorKind, Result};

fn require(holds: bool, rule: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(ErrorKind::InvalidArgument.because(rule)) }
}

/// Gives the number of pages that the weights span.
pub fn check_input(problem: &Problem, most_pages: usize) -> Result<usize> {
    let Problem { page_size, weights, order, link_bytes_per_second, .. } = *problem;
    require((1..=1 << 32).contains(&page_size), "`page_size` must be from 1 byte to 4 GiB")?;
    require(link_bytes_per_second.is_finite() && link_bytes_per_second >= 1.0, "`link_bytes_per_second` must be set")?;
    let mut times = problem.step_seconds.iter().chain([&problem.compute_seconds]);
    require(times.all(|time| (0.0..=1e9).contains(time)), "a time must be from 0 to 1e9 seconds")?;
    require(order.steps().flatten().all(|id| *id < weights.len()), "the order names a weight that does not exist")?;

    let mut spans: Vec<_> =
        weights.iter().map(|weight| (weight.offset, weight.offset.saturating_add(weight.size))).collect();
    let pages_of = |(start, end): (usize, usize)| end.div_ceil(page_size) - start / page_size;
    let named = order.steps().flatten().fold(0usize, |sum, id| sum.saturating_add(pages_of(spans[*id])));
    spans.sort_unstable();
    require(spans.iter().all(|(start, end)| start < end), "a weight has no bytes")?;
    require(spans.windows(2).all(|pair| pair[0].1 <= pair[1].0), "two weights overlap")?;
    let spanned = spans.last().map_or(0, |(_, end)| end.div_ceil(page_size));
    if spanned.max(named) > most_pages {
        return Err(ErrorKind::LimitExceeded.because(format!("a problem may have {most_pages} pages at most")));
    }
    Ok(spanned)
}
