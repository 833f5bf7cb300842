//! Finds the misses that save enough memory and delay a pass least.
//!
//! With a price on each byte saved, that is a shortest path through the steps. The price is found by bisection.

use std::collections::BTreeMap;
use std::ops::Range;

use super::input::{Shortage, When};
use super::profile::{Missed, Profile, SECONDS_PER_MISS, Step};

/// A step's choices are about this many sizes, however many weights it has.
const SIZES_PER_STEP: usize = 32;
const BISECTIONS: usize = 12;
/// Weights that are no further apart than this, which is their alignment, have none between them.
const WIDEST_PADDING: usize = 512;
/// Each limit on the buffers that is tried is this much above the last.
const BUFFER_GROWTH: f64 = 1.15;
/// Smaller buffers leave more for the weights in the program's next turn, so larger ones must be this much faster.
const LEAST_SPEED_UP: f64 = 1.01;

/// Some of one step's weights.
#[derive(Clone, Default)]
struct Choice {
    weights: Vec<Range<usize>>,
    missed: Missed,
    saved: usize,
}

type Path<'a> = Vec<(usize, &'a Choice)>;

/// The time of a pass, and the holes that give it.
pub fn best(profile: &Profile, shortage: Shortage, when: When) -> Option<(f64, Vec<Range<usize>>)> {
    let choices: Vec<_> = profile.steps.iter().map(|step| choices_of(step, shortage.grain)).collect();
    let mut sizes: Vec<_> = choices.iter().flatten().map(|choice| choice.missed.bytes).collect();
    sizes.sort_unstable_by(|one, other| other.cmp(one));
    sizes.dedup_by(|next, kept| *next as f64 * BUFFER_GROWTH > *kept as f64);
    let timed = sizes.into_iter().rev().filter_map(|buffer| {
        let held = if when == When::Now { buffer.max(shortage.buffer_bytes) } else { buffer };
        let needed = (shortage.bytes + 2 * held).saturating_sub(2 * shortage.buffer_bytes);
        let path = saving(needed, |price| cheapest(profile, &choices, buffer, price), profile, shortage.grain)?;
        Some((profile.seconds(path.iter().map(|(step, choice)| (*step, choice.missed))), path))
    });
    let (seconds, path) = timed.reduce(|kept, next| if next.0 * LEAST_SPEED_UP < kept.0 { next } else { kept })?;
    Some((seconds, holes_of(&path, shortage.grain)))
}

/// From the smallest. Each size is made of the largest weights that give it.
fn choices_of(step: &Step, grain: usize) -> Vec<Choice> {
    let mut weights: Vec<_> = step.weights.iter().map(|weight| (weight, whole_grains(weight, grain).len())).collect();
    weights.retain(|(_, saved)| *saved > 0);
    weights.sort_by_key(|(weight, _)| std::cmp::Reverse(weight.len()));
    let unit = (weights.iter().map(|(weight, _)| weight.len()).sum::<usize>() / SIZES_PER_STEP).max(1);
    let mut by_size = BTreeMap::from([(0, Choice::default())]);
    for (weight, saved) in weights {
        for mut choice in by_size.values().cloned().collect::<Vec<_>>() {
            choice.weights.push(weight.clone());
            choice.missed = Missed { bytes: choice.missed.bytes + weight.len(), count: choice.weights.len() };
            choice.saved += saved;
            by_size.entry(choice.missed.bytes.div_ceil(unit)).or_insert(choice);
        }
    }
    by_size.into_values().skip(1).collect()
}

fn holes_of(path: &[(usize, &Choice)], grain: usize) -> Vec<Range<usize>> {
    let mut weights: Vec<_> = path.iter().flat_map(|(_, choice)| &choice.weights).collect();
    weights.sort_by_key(|weight| weight.start);
    // Neighbours are joined, which saves the grain that they share.
    let runs = weights.chunk_by(|one, next| next.start <= one.end.next_multiple_of(WIDEST_PADDING));
    runs.map(|run| whole_grains(&(run[0].start..run[run.len() - 1].end), grain)).collect()
}

fn whole_grains(range: &Range<usize>, grain: usize) -> Range<usize> {
    range.start.next_multiple_of(grain)..range.end / grain * grain
}

/// A path that saves just enough, from those that `at_price` gives.
fn saving<'a>(needed: usize, at_price: impl Fn(f64) -> Path<'a>, profile: &Profile, grain: usize) -> Option<Path<'a>> {
    let is_enough = |path: &Path| holes_of(path, grain).iter().map(ExactSizeIterator::len).sum::<usize>() >= needed;
    // At this price even a weight that saves one grain of its three is worth its whole copy.
    let mut high = 4.0 * (profile.seconds_per_byte + SECONDS_PER_MISS / grain as f64);
    let (mut low, mut scant, mut ample) = (0.0, Path::new(), Some(at_price(high)).filter(is_enough)?);
    for _ in 0..BISECTIONS {
        let price = f64::midpoint(low, high);
        match at_price(price) {
            path if is_enough(&path) => (high, ample) = (price, path),
            path => (low, scant) = (price, path),
        }
    }
    // Blocks that are alike all change at one price, so the first few follow one path and the rest the other.
    let joined_at = |cut: &usize| -> Path {
        let (early, late) = (ample.iter().filter(|it| it.0 < *cut), scant.iter().filter(|it| it.0 >= *cut));
        early.chain(late).copied().collect()
    };
    let cuts = Vec::from_iter(0..=profile.steps.len());
    cuts.get(cuts.partition_point(|cut| !is_enough(&joined_at(cut)))).map(joined_at)
}

/// The cheapest path whose last miss is in one step.
#[derive(Clone, Copy)]
struct End<'a> {
    step: usize,
    choice: &'a Choice,
    cost: f64,
    /// An index among the ends, as is `cheapest_yet`.
    before: Option<usize>,
    /// `None` if no path up to here beats having no miss.
    cheapest_yet: Option<usize>,
}

fn cheapest<'a>(profile: &Profile, choices: &'a [Vec<Choice>], buffer: usize, price: f64) -> Path<'a> {
    let mut ends: Vec<End> = Vec::new();
    for (step, choices) in choices.iter().enumerate() {
        let cost_of = |end: Option<usize>| end.map_or(0.0, |end| ends[end].cost);
        let start_of = |end: Option<usize>| end.map_or(0.0, |end| profile.steps[ends[end].step].start);
        let extend = |choice: &'a Choice| {
            // Every miss that is early enough hides this copy wholly, so only the cheapest of those counts.
            let hidden_from = profile.steps[step].start - choice.missed.bytes as f64 * profile.seconds_per_byte;
            let near = ends.partition_point(|end| profile.steps[end.step].start <= hidden_from);
            let far = near.checked_sub(1).and_then(|last| ends[last].cheapest_yet);
            let ways = [far].into_iter().chain((near..ends.len()).map(Some));
            let gain = price * choice.saved as f64;
            ways.map(move |before| {
                let cost = cost_of(before) + profile.delay(step, choice.missed, start_of(before)) - gain;
                End { step, choice, cost, before, cheapest_yet: None }
            })
        };
        let allowed = choices.iter().take_while(|choice| choice.missed.bytes <= buffer);
        if let Some(end) = allowed.flat_map(extend).min_by(|one, other| one.cost.total_cmp(&other.cost)) {
            let earlier = ends.last().and_then(|last| last.cheapest_yet);
            let cheapest_yet = if end.cost < cost_of(earlier) { Some(ends.len()) } else { earlier };
            ends.push(End { cheapest_yet, ..end });
        }
    }
    let backwards = std::iter::successors(ends.last().and_then(|last| last.cheapest_yet), |end| ends[*end].before);
    let mut path: Path = backwards.map(|end| (ends[end].step, ends[end].choice)).collect();
    path.reverse();
    path
}
