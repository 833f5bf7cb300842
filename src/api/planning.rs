//! What a model can count on, and planning for that with the device's lock let go.
//!
//! The caller has the model's turn, so its weights and its order cannot change meanwhile.

use crate::clients::model::{Activations, Draft, Model, Supply};
use crate::device::Locked;
use crate::error::{Error, ErrorKind, Result};
use crate::residency::{Asker, Clients, Reach, Residency, Spare, State, Step, Terms};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ModelHandle(pub u64);

pub(super) fn not_a_model() -> Error {
    ErrorKind::InvalidHandle.because("the handle is not a live model")
}

pub(super) fn find<'a>(state: &'a mut Locked, handle: ModelHandle) -> Result<(&'a mut Residency, &'a mut Model)> {
    let State { residency, clients } = &mut **state;
    Ok((residency, clients.models.by_id.get_mut(&handle.0).ok_or_else(not_a_model)?))
}

pub(super) fn model<'a>(state: &'a mut Locked, handle: ModelHandle) -> Result<&'a mut Model> {
    find(state, handle).map(|(_, model)| model)
}

pub(super) fn drafting<T>(state: &mut Locked, handle: ModelHandle, solve: impl FnOnce(&mut Draft) -> T) -> Result<T> {
    let mut draft = model(state, handle)?.begin_draft();
    let solution = state.unlocked(|| solve(&mut draft));
    model(state, handle)?.end_draft(draft);
    Ok(solution)
}

fn activations(state: &Locked) -> Activations {
    let blocks = &state.clients.blocks;
    Activations { used: blocks.pool.peak_since_review(), reserved: blocks.ordered.reserved() }
}

fn outranked_by(handle: ModelHandle) -> Reach {
    Reach::Below { owner: handle.0, own_from: usize::MAX }
}

/// It changes nothing that any plan goes by.
pub(super) fn supply(state: &mut Locked, handle: ModelHandle) -> Result<Supply> {
    let room = state.residency.room().soft;
    let (now, tables) = (activations(state), &state.clients);
    let model = tables.models.by_id.get(&handle.0).ok_or_else(not_a_model)?;
    let (need, declared) = (model.activations_need(now), model.activation_bytes());
    // The need allows for the gaps between live blocks, so those that are there now count towards it.
    let for_activations = need.max(declared).saturating_sub(now.reserved - tables.blocks.ordered.idle());
    let regrowth = need.saturating_sub(now.reserved.max(declared));
    // The plan sets this aside itself.
    let set_aside = declared.min(tables.holdings().heaps);
    Ok(Supply {
        plain: (model.held_bytes() + state.residency.pooled_bytes() + set_aside)
            .saturating_add_signed(room - regrowth.cast_signed()),
        idle: tables.spare(&state.residency, Spare::Heaps, Asker::default()).saturating_sub(for_activations),
        rivals: state.available(Step::RELOADABLE, Terms::quietly(outranked_by(handle)), usize::MAX),
    })
}

/// Lets the model plan again if it should, and takes for it the memory that the plan counts on.
pub(super) fn review(state: &mut Locked, handle: ModelHandle, mut greedy: bool) -> Result<()> {
    model(state, handle)?.read_meter();
    let can_be_faster = match model(state, handle)?.adopt_timings() {
        Some((budget, plan)) => drafting(state, handle, |draft| draft.can_beat(budget, &plan))?,
        None => false,
    };
    let now = activations(state);
    model(state, handle)?.note_activations(now);
    let mut supply = supply(state, handle)?;
    let lacking = model(state, handle)?.lacking(supply);
    if state.borrow_for_weights(lacking) {
        (supply, greedy) = (self::supply(state, handle)?, true);
    }
    state.clients.blocks.pool.note_review();
    while let (residency, reviewed) = find(state, handle)?
        && let Some(offered) = reviewed.review(residency, supply, greedy, can_be_faster)
    {
        let planned = drafting(state, handle, |draft| draft.plan_near(offered))?;
        let (residency, model) = find(state, handle)?;
        // One step of a learned order may be too large, but the others need not fail for it.
        if planned.is_err() && model.unlearn() {
            continue;
        }
        let (budget, plan) = planned?;
        let lacking = model.adopt(residency, budget, plan).saturating_sub(supply.plain);
        let taken = state.take_quietly(&[Step::Heaps], Reach::Everywhere, lacking.min(supply.idle));
        state.take_quietly(Step::RELOADABLE, outranked_by(handle), lacking.saturating_sub(taken));
        break;
    }
    state.residency.release_pool_if_any();
    Ok(())
}
