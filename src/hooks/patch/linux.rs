//! Patches while `os::pause` holds the other threads still, if any can be in the library.

use super::processor::{JUMP_BYTES, check};
use super::relays::{Patch, prepare};
use super::site::{Callers, Site};
use crate::error::{ErrorKind, Result};
use crate::os::pause;

pub fn rewrite(sites: &[Site], callers: Callers) -> Result<()> {
    // SAFETY: the relay and the trampoline are ready, and no other thread runs or stands in the bytes that change.
    let enable = |patch: &Patch| unsafe { patch.detour.enable() }.map_err(|error| patch.site.refusal(error));
    // The entries that were rewritten before a failure do no harm, since their switches stay off.
    let patch_all =
        || prepare(sites)?.iter().try_for_each(|patch| enable(patch).and_then(|()| check(patch.site, patch.detour)));
    if callers == Callers::Nobody {
        return patch_all();
    }
    // A thread that stood after an entry's first instruction would go on in the middle of the jump.
    let overwritten: Vec<_> = sites.iter().map(|site| site.entry + 1..site.entry + JUMP_BYTES).collect();
    pause::while_others_wait(&overwritten, patch_all).unwrap_or_else(|error| {
        Err(ErrorKind::Unsupported.because(format!("the driver cannot be detoured, since {error}")))
    })
}
