//! Gives each streamed page a slot of the ring. Two pages of one step never get the same one.

use rustc_hash::FxHashSet;

use super::groups::Groups;
use super::layout::{Layout, Seen};
use super::{Placement, Plan};

/// Streams everything through as few slots as first fit needs. It has no segments yet.
///
/// That is the largest step when each page is used in one stretch. Otherwise it is graph colouring, and may be more.
pub fn tightest(layout: &Layout) -> Plan {
    let mut plan = Plan { pages: vec![Placement::Unused; layout.page_count()], ..Plan::default() };
    // A step has every slot below its `lowest_free`, and those in `taken`.
    let mut lowest_free = vec![0; layout.step_pages.len()];
    let mut taken = FxHashSet::default();
    for &page in layout.step_pages.iter().flatten() {
        if plan.pages[page] != Placement::Unused {
            continue;
        }
        let steps = &layout.page_steps[page];
        let mut slot = steps.iter().map(|&step| lowest_free[step]).max().unwrap_or(0);
        while steps.iter().any(|&step| taken.contains(&(step, slot))) {
            slot += 1;
        }
        for &step in steps {
            taken.insert((step, slot));
            while taken.remove(&(step, lowest_free[step])) {
                lowest_free[step] += 1;
            }
        }
        plan.pages[page] = Placement::Ring(slot);
        plan.ring_pages = plan.ring_pages.max(slot + 1);
    }
    plan
}

/// Deals slots round the ring in order of use, so that each page replaces the one that was used longest ago.
pub fn in_rotation(layout: &Layout, groups: &Groups, streamed: &[usize], ring_pages: usize) -> Option<Vec<Placement>> {
    let mut dealer = Dealer {
        layout,
        ring_pages,
        pages: layout.all_resident(),
        waiting: vec![false; layout.page_count()],
        cursor: 0,
        in_step: Seen::new(ring_pages),
        promised: FxHashSet::default(),
    };
    let mut new_in_step = vec![0; layout.step_pages.len()];
    for &page in streamed {
        dealer.waiting[page] = true;
        new_in_step[layout.page_steps[page][0]] += 1;
    }
    let sizes: Vec<usize> = groups.steps().map(|steps| new_in_step[steps].iter().sum()).collect();
    for (steps, gap) in groups.steps().zip(gaps(&sizes, ring_pages)) {
        dealer.cursor += gap;
        steps.into_iter().try_for_each(|step| dealer.deal(step))?;
    }
    layout.stray_steps().try_for_each(|step| dealer.deal(step))?;
    Some(dealer.pages)
}

/// Slots to skip before each group, so that a pass ends on a whole lap and the next follows it without a clash.
///
/// A gap lengthens the stretch that two neighbours cover, so each takes a part in proportion to the room they leave.
fn gaps(sizes: &[usize], ring_pages: usize) -> Vec<usize> {
    let total: usize = sizes.iter().sum();
    let skipped = total.next_multiple_of(ring_pages) - total;
    let mut previous = sizes.iter().copied().rfind(|&size| size > 0).unwrap_or(0);
    let room_before = |&size: &usize| match size {
        0 => 0,
        _ => ring_pages.saturating_sub(size + std::mem::replace(&mut previous, size)),
    };
    let rooms: Vec<usize> = sizes.iter().map(room_before).collect();
    let all_room = rooms.iter().sum::<usize>().max(skipped).max(1);
    let (mut room_so_far, mut given) = (0, 0);
    let gap = |room: &usize| {
        room_so_far += room;
        let due = skipped * room_so_far / all_room;
        due - std::mem::replace(&mut given, due)
    };
    rooms.iter().map(gap).collect()
}

struct Dealer<'a> {
    layout: &'a Layout<'a>,
    ring_pages: usize,
    pages: Vec<Placement>,
    waiting: Vec<bool>,
    cursor: usize,
    in_step: Seen,
    /// Slots that later steps already have, as (step, slot).
    promised: FxHashSet<(usize, usize)>,
}

impl Dealer<'_> {
    fn deal(&mut self, step: usize) -> Option<()> {
        let pages = &self.layout.step_pages[step];
        for slot in pages.iter().filter_map(|&page| self.pages[page].slot()) {
            self.in_step.first_in(step, slot);
        }
        for &page in pages {
            if !std::mem::take(&mut self.waiting[page]) {
                continue;
            }
            let later_steps = &self.layout.page_steps[page][1..];
            let is_free = |&slot: &usize| {
                !self.in_step.is_in(step, slot)
                    && later_steps.iter().all(|&later| !self.promised.contains(&(later, slot)))
            };
            let slot = (0..self.ring_pages).map(|ahead| (self.cursor + ahead) % self.ring_pages).find(is_free)?;
            self.in_step.first_in(step, slot);
            self.promised.extend(later_steps.iter().map(|&later| (later, slot)));
            self.pages[page] = Placement::Ring(slot);
            self.cursor = slot + 1;
        }
        Some(())
    }
}
