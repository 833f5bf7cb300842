//! When a model's plan is made again, and for how much memory.

use crate::size::MIB;

const STEPS_BETWEEN_REVIEWS: u64 = 32;
/// Budgets are multiples of this, so that a small change finds the same plan.
const GRAIN: usize = 8 * MIB;
/// A new plan remaps most of what is streamed, so a smaller gain is not worth it at once.
const LEAST_GAIN: usize = 96 * MIB;
/// What an allocator may lose to whole pages, however little it holds.
const PAGE_ROUNDING: usize = 32 * MIB;
const MOST_TAKEN_FOR_A_RING: usize = 512 * MIB;
const MOST_PATIENCE: u64 = 64;

/// What the device could give a model now.
#[derive(Clone, Copy)]
pub struct Supply {
    /// Its own memory and what is free, less what the activations will want back after a trim.
    pub plain: usize,
    /// Idle pages that the latest passes had no use for.
    pub idle: usize,
    /// What those that it outranks could give up.
    pub rivals: usize,
}

/// The program's stream-ordered memory: the most that was in use lately, and the pages that it has now.
#[derive(Clone, Copy, Default)]
pub struct Activations {
    pub used: usize,
    pub reserved: usize,
}

impl Activations {
    /// The most that is left to them after a peak of `used` bytes. Pages that are taken from an allocator at rest strand
    /// their neighbours, and it then grows larger than before.
    pub fn allowance(used: usize) -> usize {
        used + used / 2 + PAGE_ROUNDING
    }

    fn max(self, other: Self) -> Self {
        Self { used: self.used.max(other.used), reserved: self.reserved.max(other.reserved) }
    }
}

#[derive(Default)]
pub struct Budget {
    /// The caller's.
    pub limit: Option<usize>,
    pub activation_bytes: usize,
    /// What the plan in force was made for.
    pub planned: usize,
    steps: u64,
    planned_at: u64,
    /// When its leases last had to end.
    disturbed_at: u64,
    /// When another model last ran.
    turn_began_at: u64,
    /// Left free, since whatever took memory may take more.
    margin: usize,
    /// Passes to wait before growing. It doubles whenever growth has to be undone.
    patience: u64,
    has_grown: bool,
    /// The most that the activations have had: in this span of passes, and in the one before.
    peaks: [Activations; 2],
    span_began_at: u64,
}

impl Budget {
    /// Says whether a review is due.
    pub fn step(&mut self, after_another_model: bool) -> bool {
        self.steps += 1;
        if after_another_model {
            self.turn_began_at = self.steps;
        }
        self.steps.is_multiple_of(STEPS_BETWEEN_REVIEWS)
    }

    pub fn passes_since_plan(&self, pass: usize) -> u64 {
        (self.steps - self.planned_at) / pass.max(1) as u64
    }

    pub fn passes_since_disturbance(&self, pass: usize) -> u64 {
        (self.steps - self.disturbed_at.max(self.planned_at)) / pass.max(1) as u64
    }

    pub fn note_disturbance(&mut self) {
        self.disturbed_at = self.steps;
    }

    /// Takes in their peak since the last review.
    pub fn note_activations(&mut self, now: Activations, pass: usize) {
        if self.steps - self.span_began_at > 2 * pass as u64 {
            (self.peaks, self.span_began_at) = ([Activations::default(), self.peaks[0]], self.steps);
        }
        self.peaks[0] = self.peaks[0].max(now);
    }

    pub fn peak(&self) -> Activations {
        self.peaks[0].max(self.peaks[1])
    }

    /// What should be left to the activations.
    pub fn activations_need(&self, now: Activations) -> usize {
        let peak = self.peak().max(now);
        peak.reserved.min(Activations::allowance(peak.used))
    }

    /// What a plan may count on. Models that take turns each keep what they have, and a `greedy` one takes it all.
    pub fn offer(&self, supply: Supply, pass: usize, greedy: bool) -> usize {
        let runs_alone = self.steps - self.turn_began_at > (pass as u64).saturating_mul(self.patience.max(1));
        let fair_ring = MOST_TAKEN_FOR_A_RING.min((supply.plain + supply.idle + supply.rivals) / 4);
        let for_a_ring = fair_ring.saturating_sub(supply.plain + supply.idle);
        let taken = if greedy || runs_alone { supply.rivals } else { supply.rivals.min(for_a_ring) };
        let offered = (supply.plain + supply.idle + taken).saturating_sub(self.margin) / GRAIN * GRAIN;
        offered.min(self.limit.unwrap_or(usize::MAX))
    }

    /// Call when the plan in force has lost memory, before asking for a new offer.
    pub fn note_squeeze(&mut self, pass: usize) {
        let is_repeated = (1..64).contains(&self.passes_since_plan(pass));
        self.margin = if is_repeated { (2 * self.margin).min(self.planned / 16).max(GRAIN) } else { GRAIN };
        if std::mem::take(&mut self.has_grown) {
            self.patience = (2 * self.patience).clamp(2, MOST_PATIENCE);
        }
    }

    /// With `whole` bytes, nothing would stream.
    pub fn is_worth_growing(&self, offered: usize, whole: usize, pass: usize) -> bool {
        let (passes, gain) = (self.passes_since_plan(pass), offered.saturating_sub(self.planned));
        let has_run_alone = self.turn_began_at <= self.planned_at;
        // A small gain counts once the passes that have gone without it have copied as much as a new plan costs.
        let has_paid =
            has_run_alone && gain > 2 * GRAIN && gain as u64 * passes >= whole.saturating_sub(self.planned) as u64 / 8;
        let is_large = offered >= (whole + self.activation_bytes).min(self.planned + LEAST_GAIN.max(self.planned / 32));
        (is_large || has_paid) && passes >= self.patience.max(1)
    }

    pub fn note_plan(&mut self, budget: usize) {
        self.has_grown |= self.planned > 0 && budget > self.planned;
        (self.planned, self.planned_at) = (budget, self.steps);
    }
}
