//! Aggressive offloading, for a device whose memory is the host's. Whatever it holds idle, the system lacks.

use crate::device::Locked;
use crate::residency::{Home, Owner, OwnerId, Reach, Step};

/// Drops the weights of every large owner but the one that is taking over.
pub(super) fn make_way_for(state: &mut Locked, id: OwnerId) {
    let (Some(keep_below), owners) = (state.clients.profile.keep_below, &state.residency.owners) else { return };
    // A small helper that runs between a large model's steps has not taken over.
    if owners[id].full_size < keep_below {
        return;
    }
    // Only vramp's own loading tells how much of its addresses an owner uses.
    let size_of = |owner: &Owner| if matches!(owner.home, Home::Source) { owner.full_size } else { owner.bytes() };
    let others = owners.iter().filter(|(other, _)| *other != id && owners[id].guest() != Some(*other));
    let large: Vec<_> = others.filter(|(_, owner)| size_of(owner) >= keep_below).map(|(other, _)| other).collect();
    for other in large {
        state.take_quietly(Step::RELOADABLE, Reach::Resting(Some(other)), usize::MAX);
    }
    state.clients.in_charge = Some(id);
    trim_after_pass(state);
}

pub(super) fn trim_after_pass(state: &mut Locked) {
    if state.clients.profile.keep_below.is_some() {
        state.shed_idle_memory();
    }
}
