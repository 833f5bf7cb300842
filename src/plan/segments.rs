//! Cuts a pass into the segments that are loaded as one.
//!
//! Resident steps between two segments form one of their own, so that they neither wait for a load nor hold its slots.

use std::ops::Range;

use super::groups::Groups;
use super::layout::Layout;
use super::ring::{cramped, streams};
use super::{Placement, Plan};

/// One segment for each step that streams.
pub fn unmerged(layout: &Layout, pages: &[Placement]) -> Vec<usize> {
    let streaming = (0..layout.pass_steps).filter(|&step| streams(layout, pages, step));
    ends_around(layout, streaming.map(|step| step..step + 1))
}

/// One segment for each group, except where that would leave it or a neighbour no room to be prefetched.
pub fn merge(layout: &Layout, groups: &Groups, plan: &mut Plan) {
    let streaming = |steps: Range<usize>| steps.filter(|&step| streams(layout, &plan.pages, step));
    let trimmed = |steps: Range<usize>| Some(streaming(steps.clone()).next()?..streaming(steps).next_back()? + 1);
    let merged: Vec<_> = groups.steps().filter_map(trimmed).collect();
    let cramped = cramped(layout, plan, &merged);

    let mut kept = Vec::new();
    for (steps, cramped) in merged.into_iter().zip(cramped) {
        if cramped {
            kept.extend(streaming(steps).map(|step| step..step + 1));
        } else {
            kept.push(steps);
        }
    }
    plan.segment_ends = ends_around(layout, kept.into_iter());
}

fn ends_around(layout: &Layout, segments: impl Iterator<Item = Range<usize>>) -> Vec<usize> {
    let bounds = segments.flat_map(|steps| [steps.start, steps.end]).chain([layout.pass_steps]);
    let mut ends: Vec<_> = bounds.filter(|&end| end > 0).collect();
    ends.dedup();
    ends
}
