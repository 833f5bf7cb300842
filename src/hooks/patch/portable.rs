//! Rewrites entry points with the `detour` crate, on Windows and on aarch64.

use std::sync::atomic::Ordering;

use detour::RawDetour;
use memmap2::MmapMut;

use super::{Callers, Site, relay};
use crate::error::Result;

pub fn rewrite(sites: &[Site], callers: Callers) -> Result<()> {
    let code: Vec<u8> = sites.iter().flat_map(|site| relay(site.route)).collect();
    let relays = MmapMut::map_anon(code.len()).and_then(|mut memory| {
        memory.copy_from_slice(&code);
        memory.make_exec()
    });
    // Neither the relays nor the detours are ever dropped, since another thread may be running them.
    let relays = Box::leak(Box::new(relays.map_err(|error| sites[0].refusal(error))?));
    let prepare = |(site, relay): (&Site, &[u8])| {
        // SAFETY: the entry stays loaded, and the relay leads only to functions of its signature.
        let detour = unsafe { RawDetour::new(site.entry as *const (), relay.as_ptr().cast()) };
        let detour = &*Box::leak(Box::new(detour.map_err(|error| site.refusal(error))?));
        let trampoline: *const () = detour.trampoline();
        site.route.store(trampoline as usize, Ordering::Release);
        Ok(detour)
    };
    let detours = sites.iter().zip(relays.chunks(code.len() / sites.len())).map(prepare).collect::<Result<Vec<_>>>()?;
    enable(sites, &detours, callers)
}

#[cfg(windows)]
fn enable(sites: &[Site], detours: &[&'static RawDetour], _: Callers) -> Result<()> {
    let mut all = detour::Transaction::new();
    detours.iter().for_each(|detour| _ = all.enable(*detour));
    // SAFETY: every other thread is suspended meanwhile, and the relays and trampolines are ready.
    unsafe { all.commit(detour::Threads::All) }.map_err(|error| sites[0].refusal(error))
}

/// The entries that were rewritten before a failure do no harm, since their switches stay off.
#[cfg(target_os = "linux")]
fn enable(sites: &[Site], detours: &[&'static RawDetour], callers: Callers) -> Result<()> {
    /// A landing pad, and the longest jump, which is used when nothing within a branch's reach is free.
    const JUMP_BYTES: usize = 24;
    super::undisturbed(sites, JUMP_BYTES, callers, || {
        // SAFETY: the relay and the trampoline are ready, and no other thread is in the bytes that change.
        let enable = |(site, detour): (&Site, &&RawDetour)| unsafe { detour.enable() }.map_err(|why| site.refusal(why));
        sites.iter().zip(detours).try_for_each(enable)
    })
}
