//! Detours a library's entry points: all of them, or none.
//!
//! Each then jumps through a *switch*, which leads to its hook or back to its own code. Code can be rewritten only
//! while nobody runs it, but a switch can be turned at any time.

#[cfg(target_os = "linux")]
#[cfg_attr(target_arch = "x86_64", path = "patch/x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "patch/aarch64.rs")]
mod processor;
#[cfg_attr(target_os = "linux", path = "patch/linux.rs")]
#[cfg_attr(windows, path = "patch/windows.rs")]
mod system;

use std::sync::atomic::{AtomicUsize, Ordering};

use memmap2::MmapMut;

use crate::driver::table::Entry;
use crate::error::{Error, ErrorKind, Result};
use crate::os::keep;
use crate::size::KIB;
#[cfg(target_os = "linux")]
use processor::{RawDetour, place_near};
#[cfg(windows)]
use system::{RawDetour, place_near};

pub struct Hook<'a> {
    name: &'static str,
    original: &'a AtomicUsize,
    replacement: usize,
}

impl<'a> Hook<'a> {
    /// The types make sure that the replacement has the entry point's signature.
    pub fn new<F: Copy>(entry: &'a Entry<F>, replacement: F) -> Self {
        // SAFETY: `F` is a function pointer type, and `install` stores only the entry's own trampoline.
        unsafe { Self::of_address(entry.name, entry.target(), std::mem::transmute_copy(&replacement)) }
    }

    /// # Safety
    /// `original` must hold zero or a function that stays loaded, and `replacement` must have its signature.
    pub unsafe fn of_address(name: &'static str, original: &'a AtomicUsize, replacement: usize) -> Self {
        Self { name, original, replacement }
    }
}

/// Who may be running the code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Callers {
    /// The library is still being loaded.
    Nobody,
    AnyThread,
}

/// One function to rewrite.
struct Site {
    name: &'static str,
    entry: usize,
    /// Where the rewritten entry jumps. It starts at the trampoline, which runs the function's own code.
    route: &'static AtomicUsize,
}

impl Site {
    fn refusal(&self, why: impl std::fmt::Display) -> Error {
        ErrorKind::Unsupported.because(format!("{} cannot be detoured: {why}", self.name))
    }
}

#[derive(Clone, Copy)]
pub struct Switch {
    route: &'static AtomicUsize,
    hook: usize,
    trampoline: usize,
}

impl Switch {
    pub fn turn_on(&self) {
        self.route.store(self.hook, Ordering::Release);
    }

    pub fn turn_off(&self) {
        self.route.store(self.trampoline, Ordering::Release);
    }
}

/// Rewrites the entry points that the library has, and sends vramp's own calls through their trampolines.
/// It gives a switch for each hook, which is off.
pub fn install(hooks: &[Hook], callers: Callers) -> Result<Vec<Switch>> {
    let mut sites: Vec<Site> = Vec::new();
    let route_of = |hook: &Hook| {
        let entry = hook.original.load(Ordering::Acquire);
        // A driver may export one function under two names, and it can be patched only once.
        sites.iter().find(|site| site.entry == entry).map(|site| site.route).unwrap_or_else(|| {
            let route = &*keep(AtomicUsize::new(0));
            sites.extend((entry != 0).then_some(Site { name: hook.name, entry, route }));
            route
        })
    };
    let routes: Vec<_> = hooks.iter().map(route_of).collect();
    if !sites.is_empty() {
        system::rewrite(&sites, callers)?;
    }
    let switch = |(hook, route): (&Hook, &'static AtomicUsize)| {
        let trampoline = route.load(Ordering::Acquire);
        hook.original.store(trampoline, Ordering::Release);
        Switch { route, hook: hook.replacement, trampoline }
    };
    Ok(hooks.iter().zip(routes).map(switch).collect())
}

/// Code that jumps where `route` says. It uses only a register that no call passes anything in.
fn relay(route: &'static AtomicUsize) -> Vec<u8> {
    let address = route.as_ptr().expose_provenance().to_le_bytes();
    if cfg!(target_arch = "x86_64") {
        // mov rax, address; jmp [rax]
        [&[0x48, 0xb8], &address[..], &[0xff, 0x20]].concat()
    } else {
        // ldr x16, address; ldr x16, [x16]; br x16; nop
        [[0x5800_0090_u32, 0xf940_0210, 0xd61f_0200, 0xd503_201f].map(u32::to_le_bytes).as_flattened(), &address]
            .concat()
    }
}

struct Patch<'a> {
    site: &'a Site,
    detour: &'static RawDetour,
}

/// Builds the relays and trampolines, which are never freed, since another thread may be running them.
/// The library's code is not changed yet.
fn prepare(sites: &[Site]) -> Result<Vec<Patch<'_>>> {
    let code: Vec<u8> = sites.iter().flat_map(|site| relay(site.route)).collect();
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
