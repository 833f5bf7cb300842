//! Plays a plan on one copy stream and one compute stream, with a host that keeps ahead of both.

use std::ops::Range;

use super::layout::{Layout, Use};
use super::timings::{COPY_SECONDS, Timings};
use super::{Plan, SourceKind};

const WARM_PASSES: usize = 2;
const TIMED_PASSES: usize = 2;

/// What one steady pass copies.
#[derive(Default)]
pub struct Traffic {
    pub streamed_bytes: usize,
    /// Bytes that are read twice in a pass count once.
    pub file_bytes: usize,
    loads: Vec<Load>,
}

struct Load {
    steps: Range<usize>,
    link_seconds: f64,
    /// How many steps before the segment's first is the last one to use a slot that it takes.
    lead: Option<usize>,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    page: Option<usize>,
    /// When the page took the slot, and its last use. Both count steps from 1, across passes.
    taken_at: usize,
    used_at: usize,
}

/// Each piece is copied when its own weight is needed.
struct Ring<'a> {
    layout: &'a Layout<'a>,
    timings: &'a Timings,
    plan: &'a Plan,
    slots: Vec<Slot>,
    piece_copied_at: Vec<usize>,
}

impl Traffic {
    pub fn new(layout: &Layout, timings: &Timings, plan: &Plan) -> Self {
        let pieces = layout.weight_pages.iter().map(Range::len).sum();
        let mut ring = Ring {
            layout,
            timings,
            plan,
            slots: vec![Slot::default(); plan.ring_pages],
            piece_copied_at: vec![0; pieces],
        };
        // The first pass fills the ring; every later one finds it as the second does.
        ring.play(1);
        ring.play(1 + layout.pass_steps)
    }

    pub fn link_seconds(&self) -> f64 {
        self.loads.iter().map(|load| load.link_seconds).sum()
    }

    pub fn pass_seconds(&self, step_seconds: &[f64]) -> f64 {
        let mut step_ends: Vec<f64> = Vec::with_capacity(step_seconds.len() * (WARM_PASSES + TIMED_PASSES));
        let (mut link, mut compute, mut warm_at) = (0.0_f64, 0.0_f64, 0.0);
        for pass in 0..WARM_PASSES + TIMED_PASSES {
            if pass == WARM_PASSES {
                warm_at = compute;
            }
            for load in &self.loads {
                if load.link_seconds > 0.0 {
                    let last_user = load.lead.and_then(|lead| step_ends.len().checked_sub(lead));
                    link = link.max(last_user.map_or(0.0, |step| step_ends[step])) + load.link_seconds;
                    compute = compute.max(link);
                }
                for seconds in &step_seconds[load.steps.clone()] {
                    compute += seconds;
                    step_ends.push(compute);
                }
            }
        }
        ((compute - warm_at) / TIMED_PASSES as f64).max(self.link_seconds())
    }
}

impl Ring<'_> {
    fn play(&mut self, pass_start: usize) -> Traffic {
        let mut traffic = Traffic::default();
        let mut uses = self.layout.uses.iter().peekable();
        for steps in self.plan.segments() {
            let mut load = Load { steps: steps.clone(), link_seconds: 0.0, lead: None };
            while let Some(used) = uses.next_if(|used| used.step < steps.end) {
                self.load_weight(used, pass_start, &mut load, &mut traffic);
            }
            if load.link_seconds > 0.0 {
                load.link_seconds += self.timings.segment_seconds();
            }
            traffic.loads.push(load);
        }
        traffic
    }

    fn load_weight(&mut self, used: &Use, pass_start: usize, load: &mut Load, traffic: &mut Traffic) {
        let (now, source) = (pass_start + used.step, used.weight.source);
        let mut run_end = None;
        for (piece, page) in (used.first_piece..).zip(used.pages.clone()) {
            let Some(slot) = self.plan.pages[page].slot() else { continue };
            let slot = &mut self.slots[slot];
            if slot.page != Some(page) {
                let lead = (pass_start + load.steps.start).saturating_sub(slot.used_at).max(1);
                load.lead = Some(load.lead.map_or(lead, |least| least.min(lead)));
                (slot.page, slot.taken_at) = (Some(page), now);
            }
            slot.used_at = now;
            let copied_at = self.piece_copied_at[piece];
            if copied_at >= slot.taken_at {
                continue;
            }
            self.piece_copied_at[piece] = now;

            let bytes = self.layout.bytes_in_page(used.weight, page);
            traffic.streamed_bytes += bytes;
            if source == SourceKind::File && copied_at < pass_start {
                traffic.file_bytes += bytes;
            }
            load.link_seconds += self.timings.transfer_seconds(bytes);
            if run_end.replace(page + 1) != Some(page) {
                load.link_seconds += COPY_SECONDS;
            }
        }
    }
}
