//! Those who keep memory at fixed addresses, what they say of it, and the order in which they lose it.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut, Range};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::extents::ExtentId;

pub const MOST_DEVICES: usize = 64;

/// The number in the program's handle: a serial number times `MOST_DEVICES`, plus its device's.
pub type OwnerId = u64;

/// Saves `length` bytes at `offset` before their page is evicted, and says whether it managed to.
pub type PageOutCallback = Arc<dyn Fn(usize, usize) -> bool + Send + Sync>;

/// Where an owner's bytes can be had again.
#[derive(Clone)]
pub enum Home {
    /// Nowhere, so they are never evicted.
    Nothing,
    /// The program sees that they are gone, and uploads them.
    Program,
    /// Likewise, once its callback has saved them. One that `runs_in_hooks` needs no lock that an allocating thread holds.
    Callback { save: PageOutCallback, runs_in_hooks: bool },
    /// vramp loads them itself.
    Source,
}

/// The lowest loses its memory first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    /// As the program has set it. A guest comes just after its host.
    Priority { level: i64, is_guest: bool },
    /// For those that have no priority: when each last ran.
    Recency(i64),
}

pub struct Owner {
    /// What it is called while it has no name.
    noun: &'static str,
    pub name: Option<Box<str>>,
    pub home: Home,
    pub addresses: Range<usize>,
    /// Pressure leaves the extents below this address alone.
    pub floor: usize,
    /// What it would hold if everything fitted.
    pub full_size: usize,
    /// Set while it streams anyway, so that losing a little more costs it little. It is the most that the program's
    /// allocations have lately used beside it.
    pub streams_beside: Option<usize>,
    pub(super) rank: Rank,
    /// The one that has borrowed its addresses, and shares its priority.
    pub(super) guest: Option<OwnerId>,
    /// By start, each with its end.
    pub(super) extents: BTreeMap<usize, (usize, ExtentId)>,
    pub(super) bytes: usize,
    pub(super) evicted_bytes: usize,
}

impl Owner {
    pub fn new(noun: &'static str, home: Home, addresses: Range<usize>) -> Self {
        Self {
            noun,
            name: None,
            home,
            floor: addresses.start,
            full_size: addresses.len(),
            addresses,
            streams_beside: None,
            rank: Rank::Recency(0),
            guest: None,
            extents: BTreeMap::new(),
            bytes: 0,
            evicted_bytes: 0,
        }
    }

    /// Names can repeat, so each ends with a number that no other has.
    pub fn label(&self, id: OwnerId) -> String {
        format!("{} #{}", self.name.as_deref().unwrap_or(self.noun), id / MOST_DEVICES as u64)
    }

    /// What its extents hold.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn evicted_bytes(&self) -> usize {
        self.evicted_bytes
    }

    pub fn guest(&self) -> Option<OwnerId> {
        self.guest
    }

    /// The extents that reach into a range, highest first.
    pub(super) fn within(&self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, ExtentId)> {
        let below_end = self.extents.range(..range.end).rev().map(|(start, (end, id))| (*start..*end, *id));
        below_end.take_while(move |(addresses, _)| addresses.end > range.start)
    }
}

#[derive(Default)]
pub struct Owners {
    all: FxHashMap<OwnerId, Owner>,
    ranked: BTreeMap<Rank, OwnerId>,
    /// Counts changes of rank, so that each gets a number beyond all the others.
    clock: i64,
    evicted_bytes: usize,
    /// The bytes that each has lost since the program was last told.
    untold_losses: BTreeMap<OwnerId, usize>,
}

impl Owners {
    /// It gets the highest priority.
    pub fn add_with_priority(&mut self, id: OwnerId, owner: Owner) {
        let level = self.tick();
        self.add(id, owner, Rank::Priority { level, is_guest: false });
    }

    /// It counts as having waited longest.
    pub fn add_without_priority(&mut self, id: OwnerId, owner: Owner) {
        let rank = Rank::Recency(-self.tick());
        self.add(id, owner, rank);
    }

    /// It has its host's name and priority.
    pub fn add_as_guest(&mut self, id: OwnerId, owner: Owner, host: OwnerId) {
        self[host].guest = Some(id);
        let Rank::Priority { level, .. } = self[host].rank else { unreachable!("a host has a priority") };
        self.add(id, Owner { name: self[host].name.clone(), ..owner }, Rank::Priority { level, is_guest: true });
    }

    fn add(&mut self, id: OwnerId, owner: Owner, rank: Rank) {
        self.ranked.insert(rank, id);
        self.all.insert(id, Owner { rank, ..owner });
    }

    /// It must have no extents left.
    pub fn remove(&mut self, id: OwnerId) {
        if let Some(host) = self.host_of(id) {
            self[host].guest = None;
        }
        self.untold_losses.remove(&id);
        self.all.remove(&id).map(|owner| self.ranked.remove(&owner.rank));
    }

    pub fn host_of(&self, id: OwnerId) -> Option<OwnerId> {
        let Rank::Priority { level, is_guest: true } = self.get(id)?.rank else { return None };
        self.ranked.get(&Rank::Priority { level, is_guest: false }).copied()
    }

    fn tick(&mut self) -> i64 {
        self.clock += 1;
        self.clock
    }

    fn set_rank(&mut self, id: OwnerId, rank: Rank) {
        let old = std::mem::replace(&mut self[id].rank, rank);
        self.ranked.remove(&old);
        self.ranked.insert(rank, id);
    }

    /// Gives it the highest priority, or the lowest.
    pub fn prioritize(&mut self, id: OwnerId, is_highest: bool) {
        let level = if is_highest { self.tick() } else { -self.tick() };
        self.set_rank(id, Rank::Priority { level, is_guest: false });
        if let Some(guest) = self[id].guest {
            self.set_rank(guest, Rank::Priority { level, is_guest: true });
        }
    }

    pub fn note_running(&mut self, id: OwnerId) {
        if matches!(self[id].rank, Rank::Recency(_)) {
            let now = self.tick();
            self.set_rank(id, Rank::Recency(now));
        }
    }

    pub fn get(&self, id: OwnerId) -> Option<&Owner> {
        self.all.get(&id)
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// From the lowest rank.
    pub fn iter(&self) -> impl Iterator<Item = (OwnerId, &Owner)> {
        self.ranked.values().map(|id| (*id, &self[*id]))
    }

    /// By all the owners that there have been.
    pub fn evicted_bytes(&self) -> usize {
        self.evicted_bytes
    }

    pub(super) fn note_evicted(&mut self, id: OwnerId, bytes: usize) {
        self[id].evicted_bytes += bytes;
        self.evicted_bytes += bytes;
        self.note_dropped(id, bytes);
    }

    /// For a loss that the program should hear of.
    pub fn note_dropped(&mut self, id: OwnerId, bytes: usize) {
        if bytes > 0 {
            *self.untold_losses.entry(id).or_default() += bytes;
        }
    }

    pub fn take_losses(&mut self) -> BTreeMap<OwnerId, usize> {
        std::mem::take(&mut self.untold_losses)
    }
}

impl Index<OwnerId> for Owners {
    type Output = Owner;

    fn index(&self, id: OwnerId) -> &Owner {
        &self.all[&id]
    }
}

impl IndexMut<OwnerId> for Owners {
    fn index_mut(&mut self, id: OwnerId) -> &mut Owner {
        self.all.get_mut(&id).expect("its client keeps an owner in the table")
    }
}
