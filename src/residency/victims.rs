//! Which extents an eviction takes: the lowest rank's first, and each owner's from the top.

use std::ops::Range;

use super::extents::{Extent, ExtentId};
use super::owners::{Home, Owner, OwnerId, Rank};
use super::table::Residency;
use crate::timeline::Marks;

/// Which extents an eviction may take.
#[derive(Clone, Copy, Debug)]
pub struct Victims {
    pub reach: Reach,
    pub callbacks: Callbacks,
}

#[derive(Clone, Copy, Debug)]
pub enum Reach {
    Everywhere,
    /// Those that an owner outranks, and its own extents from an address up.
    Below {
        owner: OwnerId,
        own_from: usize,
    },
    /// At the program's request, so even what a CUDA graph has seen.
    Within(OwnerId),
    /// One owner's extents from an address up, whatever its floor.
    Above {
        owner: OwnerId,
        from: usize,
    },
    /// All that one owner has, or that every owner has, whatever their floors. They are resting, and not short of room.
    Resting(Option<OwnerId>),
}

/// Which page-out callbacks may run. Owners with any other are passed over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Callbacks {
    None,
    SafeInHooks,
    All,
}

impl Callbacks {
    pub(super) fn admit(self, home: &Home) -> bool {
        match *home {
            Home::Nothing => false,
            Home::Program | Home::Source => true,
            Home::Callback { runs_in_hooks, .. } => self == Self::All || (self == Self::SafeInHooks && runs_in_hooks),
        }
    }
}

pub(super) struct Victim {
    pub owner: OwnerId,
    pub addresses: Range<usize>,
    pub extent: ExtentId,
}

/// Those with no priority yield to all, and take only what vramp can load again itself.
fn outranks(owner: &Owner, other: &Owner) -> bool {
    match (owner.rank, other.rank) {
        (_, Rank::Recency(_)) => true,
        (Rank::Recency(_), _) => matches!(other.home, Home::Source),
        (own, others) => others < own,
    }
}

impl Residency {
    /// The owners within reach, in order, each with the lowest address that may be taken from it.
    pub(super) fn within_reach(&self, victims: Victims) -> impl Iterator<Item = (OwnerId, usize)> {
        let admitted = self.owners.iter().filter(move |(_, owner)| victims.callbacks.admit(&owner.home));
        admitted.filter_map(move |(id, other)| {
            let lowest = match victims.reach {
                Reach::Everywhere => Some(other.floor),
                Reach::Below { owner, own_from } if owner == id => Some(other.floor.max(own_from)),
                Reach::Below { owner, .. } => outranks(self.owners.get(owner)?, other).then_some(other.floor),
                Reach::Within(owner) => (owner == id).then_some(other.floor),
                Reach::Above { owner, from } => (owner == id).then_some(from),
                Reach::Resting(owner) => owner.is_none_or(|owner| owner == id).then_some(0),
            };
            lowest.filter(|lowest| *lowest < usize::MAX).map(|lowest| (id, lowest))
        })
    }

    /// The first victims that add up to `bytes`, among those that `is_wanted` accepts.
    pub(super) fn choose(
        &self,
        victims: Victims,
        bytes: usize,
        is_wanted: impl Fn(&Extent) -> bool,
    ) -> impl Iterator<Item = Victim> {
        let takes_captured = matches!(victims.reach, Reach::Within(_));
        let can_go = move |extent: &Extent| {
            extent.pins == 0 && !extent.is_leaving && (takes_captured || !extent.is_captured) && is_wanted(extent)
        };
        let all = self.within_reach(victims).flat_map(|(owner, lowest)| {
            let extents = self.owners[owner].within(lowest..usize::MAX);
            extents.map(move |(addresses, extent)| Victim { owner, addresses, extent })
        });
        let mut chosen = 0;
        all.filter(move |victim| can_go(&self.extents[victim.extent])).take_while(move |victim| {
            chosen += victim.addresses.len();
            chosen - victim.addresses.len() < bytes
        })
    }

    /// How much an eviction of `bytes` would take.
    pub(super) fn evictable(&self, victims: Victims, bytes: usize) -> usize {
        self.choose(victims, bytes, |_| true).map(|victim| victim.addresses.len()).sum()
    }

    /// The work that still uses what an eviction of `bytes` would take.
    pub fn last_use_of(&self, victims: Victims, bytes: usize) -> Marks {
        self.choose(victims, bytes, |_| true).flat_map(|victim| self.extents[victim.extent].last_use.iter()).collect()
    }
}
