//! The code that a rewritten function jumps to.

use std::sync::atomic::Ordering;

use memmap2::MmapMut;

use super::processor::{RawDetour, place_near};
use super::site::Site;
use crate::error::Result;
use crate::os::keep;
use crate::size::KIB;

pub struct Patch<'a> {
    pub site: &'a Site,
    pub detour: &'static RawDetour,
}

/// Builds the relays and trampolines, which are never freed, since another thread may be running them.
/// The library's code is not changed yet.
pub fn prepare(sites: &[Site]) -> Result<Vec<Patch<'_>>> {
    let code: Vec<u8> = sites.iter().flat_map(|site| site.relay()).collect();
    let anywhere = || {
        // Whole pages of the largest size, since qemu lists no mapping that is only partly executable.
        let mut memory = MmapMut::map_anon(code.len().next_multiple_of(64 * KIB))?;
        memory[..code.len()].copy_from_slice(&code);
        memory.make_exec().map(|memory| &keep(memory)[..])
    };
    let relays =
        place_near(sites[0].entry, &code).map_or_else(anywhere, Ok).map_err(|error| sites[0].refusal(error))?;
    let patches = sites.iter().zip(relays.chunks(code.len() / sites.len())).map(|(site, relay)| {
        // SAFETY: the entry stays loaded, and the relay leads only to functions of its signature.
        let detour = unsafe { RawDetour::new(site.entry as *const (), relay.as_ptr().cast()) };
        let detour = &*keep(detour.map_err(|error| site.refusal(error))?);
        let trampoline: *const () = detour.trampoline();
        site.route.store(trampoline as usize, Ordering::Release);
        Ok(Patch { site, detour })
    });
    patches.collect()
}
