//! Chooses which pages change places.
//!
//! For a launch that is slow on the host, in comes what is needed soonest, and out goes what is needed latest. Where
//! launches read across the link instead, the device gets the pages that would pay the most rent.

use std::cmp::Reverse;
use std::collections::VecDeque;

use super::Tick;
use super::habits::Habits;
use crate::size::MIB;

/// Each batch holds the program up for as long as moving this much does.
const OVERHEAD_OF_A_BATCH: usize = 32 * MIB;
/// Pages that are used alike differ in heat by up to this share, as one has had its turn and the other has not.
const NOISE_IN_HEAT: f32 = 0.15;

/// A page that can move.
pub struct Candidate<'a> {
    pub address: usize,
    pub size: usize,
    pub is_on_host: bool,
    pub has_twin: bool,
    pub habits: &'a Habits,
}

/// The pages to move, by address.
#[derive(Debug, Default)]
pub struct Batch {
    pub incoming: Vec<usize>,
    pub outgoing: Vec<usize>,
}

impl Candidate<'_> {
    /// Making a twin is slow and takes host memory, so the same pages go out again and again if they nearly tie.
    fn remoteness(&self, now: Tick) -> Tick {
        let needs_twin = !self.has_twin && !self.habits.is_overdue(now);
        self.habits.distance(now) * if needs_twin { 3 } else { 5 }
    }
}

/// The pages on the device, from the one that is needed latest.
fn by_remoteness<'a, 'b>(pages: &'a [Candidate<'b>], now: Tick) -> Vec<&'a Candidate<'b>> {
    let mut on_device: Vec<_> = pages.iter().filter(|page| !page.is_on_host).collect();
    on_device.sort_by_cached_key(|page| Reverse((page.remoteness(now), page.address)));
    on_device
}

/// The pages whose leaving frees `bytes`, or as many as there are.
pub fn needed_latest(pages: &[Candidate], now: Tick, bytes: usize) -> Vec<usize> {
    let mut left = bytes;
    let is_needed = |page: &&Candidate| {
        let before = left;
        left = left.saturating_sub(page.size);
        before > 0
    };
    by_remoteness(pages, now).into_iter().take_while(is_needed).map(|page| page.address).collect()
}

struct Chooser<'a, 'b> {
    /// In the order in which they leave.
    victims: VecDeque<&'a Candidate<'b>>,
    room: isize,
    batch: Batch,
}

impl Chooser<'_, '_> {
    /// Says whether the page could be given room.
    fn admit(&mut self, page: &Candidate, may_go: impl Fn(&Candidate) -> bool) -> bool {
        let (mut room, mut count) = (self.room - page.size.cast_signed(), 0);
        while room < 0 {
            let Some(victim) = self.victims.get(count).filter(|victim| may_go(victim)) else { return false };
            (room, count) = (room + victim.size.cast_signed(), count + 1);
        }
        self.batch.outgoing.extend(self.victims.drain(..count).map(|victim| victim.address));
        self.batch.incoming.push(page.address);
        self.room = room;
        true
    }
}

/// Brings pages in as far as they fit, and sends none out.
pub fn needed_soonest(pages: &[Candidate], now: Tick, room: isize) -> Batch {
    let mut on_host: Vec<_> = pages.iter().filter(|page| page.is_on_host).collect();
    on_host.sort_by_cached_key(|page| page.habits.distance(now));
    let mut chooser = Chooser { victims: VecDeque::new(), room, batch: Batch::default() };
    on_host.into_iter().for_each(|page| _ = chooser.admit(page, |_| false));
    chooser.batch
}

/// A larger batch shares its overhead among more pages, but the room that it takes must be refilled in every pass.
fn batch_size(on_device: usize, to_fetch: usize) -> usize {
    let balanced = to_fetch.saturating_mul(OVERHEAD_OF_A_BATCH).isqrt();
    // Every batch looks at every page, so their number must not grow with the pages.
    balanced.max(on_device.min(to_fetch) / 16).min(on_device / 4)
}

/// For the launch of this tick. The pages are in the order of their addresses, and `room` is what the device has free.
pub fn for_launch(pages: &[Candidate], now: Tick, room: isize) -> Batch {
    let mut victims = by_remoteness(pages, now);
    let on_device = victims.iter().map(|page| page.size).sum::<usize>().saturating_add_signed(room);
    victims.retain(|page| !page.habits.is_used_at(now));
    let horizon = victims.iter().map(|page| page.habits.distance(now)).max().unwrap_or(Tick::MAX);
    let mut chooser = Chooser { victims: victims.into(), room, batch: Batch::default() };
    let (needed, mut coming): (Vec<_>, Vec<_>) =
        pages.iter().filter(|page| page.is_on_host).partition(|page| page.habits.is_used_at(now));
    let admitted: Vec<_> = needed.into_iter().take_while(|page| chooser.admit(page, |_| true)).collect();
    let Some(last) = admitted.last() else { return chooser.batch };

    let by_address = last.habits.is_unknown(now);
    let all_away = coming.iter().map(|page| page.size).sum();
    if by_address {
        // Programs mostly use their memory in the order in which they allocated it.
        coming.retain(|page| page.address > last.address && page.habits.is_unknown(now));
    } else {
        let is_live = |habits: &Habits| !habits.is_overdue(now) || habits.distance(now) < horizon;
        coming.retain(|page| is_live(page.habits) && page.habits.is_worth_fetching());
        coming.sort_by_key(|page| (page.habits.distance(now), page.address));
    }
    let limit = batch_size(on_device, if by_address { all_away } else { coming.iter().map(|page| page.size).sum() });
    let mut bytes: usize = admitted.iter().map(|page| page.size).sum();
    for (place, page) in (1..).zip(coming) {
        let distance = if by_address { place } else { page.habits.distance(now) };
        bytes += page.size;
        if bytes > limit || !chooser.admit(page, |victim| victim.habits.distance(now) > 2 * distance) {
            break;
        }
    }
    chooser.batch
}

/// Swaps pages as far as the rent that they would have saved lately pays for it.
pub fn by_heat(pages: &[Candidate], room: isize) -> Batch {
    let (mut on_host, mut on_device): (Vec<_>, Vec<_>) = pages.iter().partition(|page| page.is_on_host);
    on_host.sort_by(|left, right| right.habits.heat().total_cmp(&left.habits.heat()));
    on_device.sort_by(|left, right| {
        left.habits.heat().total_cmp(&right.habits.heat()).then(right.address.cmp(&left.address))
    });
    let mut chooser = Chooser { victims: on_device.into(), room, batch: Batch::default() };
    for page in on_host {
        let gain = page.habits.heat() * (1.0 - NOISE_IN_HEAT) - 1.0;
        if gain > 0.0 {
            chooser.admit(page, |victim| victim.habits.heat() < gain);
        }
    }
    chooser.batch
}
