//! What the `detour` crate needs beside it, on Windows and on aarch64.

pub use detour::RawDetour;

#[cfg(target_os = "linux")]
use {super::site::Site, crate::error::Result};

/// A landing pad, and the longest jump, which is used when nothing within a branch's reach is free.
#[cfg(target_os = "linux")]
pub const JUMP_BYTES: usize = 24;

/// The crate finds its own place.
pub fn place_near(_entry: usize, _code: &[u8]) -> Option<&'static [u8]> {
    None
}

#[cfg(target_os = "linux")]
pub fn check(site: &Site, detour: &RawDetour) -> Result<()> {
    if detour.is_enabled() { Ok(()) } else { Err(site.refusal("its entry was not patched")) }
}
