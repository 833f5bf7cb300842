//! The words for a failure, with the figures that explain it.

use std::cmp::Reverse;
use std::fmt::Display;

use serde_json::json;

use super::stats::holdings;
use crate::error::{Error, ErrorKind};
use crate::residency::{Asker, Clients, Failure, Home, Residency, Spare, State};
use crate::size::{Bytes, MIB};

const MOST_NAMES: usize = 4;

/// Whether an allocation that does not fit goes on in host memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Spill {
    On,
    Off,
    Impossible,
}

/// `what` is the thing that was asked for.
pub fn explain(state: &State<impl Clients>, failure: Failure, what: impl Display) -> Error {
    explain_request(state, failure, &what, None)
}

/// For the program's own allocations, which alone can spill.
pub fn explain_allocation(state: &State<impl Clients>, failure: Failure, size: usize, spill: Spill) -> Error {
    explain_request(state, failure, &format_args!("allocate {}", Bytes(size)), Some((size, spill)))
}

fn explain_request(
    State { residency, clients }: &State<impl Clients>,
    failure: Failure,
    what: &dyn Display,
    allocation: Option<(usize, Spill)>,
) -> Error {
    let (kind, why) = match failure {
        Failure::NoRoom => (ErrorKind::OutOfMemory, who_holds_what(residency, clients, allocation)),
        Failure::NoHostRoom(shortage) if allocation.is_some() => {
            let remedies = remedies(residency, 0, allocation).join(", or ");
            (ErrorKind::OutOfHostMemory, format!("{shortage}\n  what would help: {remedies}"))
        }
        Failure::NoHostRoom(shortage) => (ErrorKind::OutOfHostMemory, shortage.to_string()),
        Failure::Asleep => (ErrorKind::Asleep, "vramp is asleep; wake it first".into()),
        Failure::Busy => (ErrorKind::Timeout, "queued work still uses the memory, and cannot be waited for now".into()),
        Failure::StuckCallback => (
            ErrorKind::Timeout,
            "another thread's page-out callback does not return; it may need a lock that this thread holds".into(),
        ),
        Failure::Addresses(error) => (ErrorKind::OutOfAddresses, error.to_string()),
        Failure::NotReady(error) | Failure::Driver(error) => (ErrorKind::Driver, error.to_string()),
        Failure::Callback { offset } => {
            (ErrorKind::CallbackFailed, format!("the page-out callback failed at offset {offset}"))
        }
    };
    let error = kind.because(format!("cannot {what} on device {}: {why}", residency.arena.device.0));
    let is_refusal = allocation.is_some() || matches!(kind, ErrorKind::OutOfMemory | ErrorKind::OutOfHostMemory);
    if let Some(trace) = residency.trace.filter(|_| is_refusal) {
        trace.instant("refusal", "refused", json!({"why": error.message}));
        // The program may abort next.
        trace.flush();
    }
    error
}

/// What no eviction can take, largest first.
fn pinned_weights(residency: &Residency, clients: &impl Clients) -> Vec<(String, usize)> {
    let in_ring = |id| clients.ring_bytes(id) - clients.spare(residency, Spare::Ring(id), Asker::default());
    let weights = residency.owners.iter().filter(|(_, owner)| !matches!(owner.home, Home::Nothing));
    let pinned = weights.map(|(id, owner)| (owner.label(id), residency.pinned_bytes(id) + in_ring(id)));
    let mut pinned: Vec<_> = pinned.filter(|(_, bytes)| *bytes > 0).collect();
    pinned.sort_by_key(|(_, bytes)| Reverse(*bytes));
    pinned
}

/// What keeps a device above its cap once all that can be reclaimed has been.
pub fn explain_excess(State { residency, clients }: &State<impl Clients>) -> Option<String> {
    let (ledger, device) = (&residency.arena.ledger, residency.arena.device.0);
    let cap = ledger.limits.cap.filter(|cap| ledger.held() > *cap)?;
    let has_unsaved = residency.owners.iter().any(|(_, it)| matches!(it.home, Home::Callback { .. }) && it.bytes() > 0);
    let hindrances = [
        (has_unsaved, "weights with a page-out callback go at the program's next fault or allocation"),
        (residency.pooled_bytes() > 0, "some of it goes when queued work has finished"),
        (
            !residency.paging.is_on,
            "its own allocations stay until it frees them, since --spill is off or has no effect",
        ),
        (
            residency.paging.is_on,
            "its own allocations move to the host only if they are of a kind that spills, within --max-host, and while pages can move",
        ),
    ];
    let mut lines = vec![format!("device {device} is {} over its cap of {}", Bytes(ledger.held() - cap), Bytes(cap))];
    lines.extend(what_is_held(residency, clients, &pinned_weights(residency, clients)));
    lines.extend(hindrances.into_iter().filter(|(applies, _)| *applies).map(|(_, why)| why.into()));
    Some(lines.join("\n  "))
}

fn what_is_held(residency: &Residency, clients: &impl Clients, pinned: &[(String, usize)]) -> Vec<String> {
    let held = holdings(residency, clients);
    let parts = [
        ("heap", held.heap_bytes),
        ("graphs", held.graph_bytes),
        ("weights", held.weight_bytes),
        ("scratch", held.scratch_bytes),
        ("allocated by the driver", held.driver_bytes),
    ];
    let parts = parts.iter().filter(|(_, bytes)| *bytes > 0).map(|(kind, bytes)| format!("; {kind} {}", Bytes(*bytes)));
    let mut lines = vec![format!("vramp holds {}{}", Bytes(held.held_bytes), parts.collect::<String>())];
    if !pinned.is_empty() {
        let named = pinned.iter().take(MOST_NAMES).map(|(label, bytes)| format!("{label:?} {}", Bytes(*bytes)));
        let rest = (pinned.len() > MOST_NAMES).then(|| format!("{} more", pinned.len() - MOST_NAMES));
        lines.push(format!("pinned weights: {}", named.chain(rest).collect::<Vec<_>>().join(", ")));
    }
    lines
}

fn who_holds_what(residency: &Residency, clients: &impl Clients, allocation: Option<(usize, Spill)>) -> String {
    let (ledger, pinned) = (&residency.arena.ledger, pinned_weights(residency, clients));
    let (free, total, outside) = (ledger.room().hard.try_into().unwrap_or(0), Bytes(ledger.total), ledger.foreign());
    let limit = ledger.limits.cap.map_or(format!("of its {total}"), |cap| format!("under the cap of {}", Bytes(cap)));
    let mut lines = vec![format!("{} is free {limit}", Bytes(free))];
    lines.extend(what_is_held(residency, clients, &pinned));
    lines.push(format!("other programs, and this one's context, hold {} of the device's {total}", Bytes(outside)));
    lines.push(format!(
        "what would help: {}",
        remedies(residency, pinned.iter().map(|(_, bytes)| bytes).sum(), allocation).join(", or ")
    ));
    lines.join("\n  ")
}

fn remedies(residency: &Residency, pinned: usize, allocation: Option<(usize, Spill)>) -> Vec<String> {
    /// More than a context takes by itself.
    const LARGE_FOREIGN_SHARE: usize = 1024 * MIB;
    let ledger = &residency.arena.ledger;
    let attainable = ledger.total.saturating_sub(ledger.foreign());
    let is_capped = ledger.budget() < attainable;
    let could_fit = allocation.is_none_or(|(size, _)| size <= attainable);
    let spill = allocation.map_or(Spill::Impossible, |(_, spill)| spill);
    let remedies = [
        (is_capped && could_fit, format!("a higher --max-vram (up to {})", Bytes(attainable))),
        (!is_capped && ledger.foreign() > LARGE_FOREIGN_SHARE, "closing other programs".into()),
        (pinned > ledger.held() / 4, "fewer weights pinned at once".into()),
        (spill == Spill::Off, "--spill, which goes on in host memory".into()),
        (spill == Spill::On, "a higher --max-host".into()),
        (true, "a smaller batch or model".into()),
    ];
    remedies.into_iter().filter_map(|(applies, remedy)| applies.then_some(remedy)).collect()
}
