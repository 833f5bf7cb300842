//! What the `detour` crate needs beside it on aarch64.

pub use detour::RawDetour;

use super::Patch;
use crate::error::Result;

/// A landing pad, and the longest jump, which is used when nothing within a branch's reach is free.
pub const JUMP_BYTES: usize = 24;

/// The crate finds its own place.
pub fn place_near(_entry: usize, _code: &[u8]) -> Option<&'static [u8]> {
    None
}

pub fn check(patch: &Patch) -> Result<()> {
    if patch.detour.is_enabled() { Ok(()) } else { Err(patch.site.refusal("its entry was not patched")) }
}
