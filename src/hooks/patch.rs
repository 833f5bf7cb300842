//! Rewrites the driver's entry points to jump to the hooks: all of them, or none.

use std::sync::atomic::{AtomicUsize, Ordering};

use retour::RawDetour;

use crate::driver::table::Entry;
use crate::error::{ErrorKind, Result};

pub struct Hook<'a> {
    name: &'static str,
    original: &'a AtomicUsize,
    replacement: usize,
}

impl<'a> Hook<'a> {
    /// The types make sure that the replacement has the entry point's signature.
    pub fn new<F: Copy>(entry: &'a Entry<F>, replacement: F) -> Self {
        // SAFETY: `F` is a function pointer type, and `install` stores only the entry's own trampoline.
        unsafe {
            Self { name: entry.name, original: entry.target(), replacement: std::mem::transmute_copy(&replacement) }
        }
    }
}

/// Hooks the entry points that this driver has.
pub fn install(hooks: Vec<Hook<'_>>) -> Result<()> {
    let refused =
        |hook: &Hook, error| ErrorKind::Unsupported.because(format!("{} cannot be detoured: {error}", hook.name));
    let mut prepared: Vec<(&Hook, usize, &RawDetour)> = Vec::new();
    for hook in &hooks {
        let target = hook.original.load(Ordering::Acquire);
        // A driver may export one function under two names, and it can be patched only once.
        let detour = match prepared.iter().find(|(_, patched, _)| *patched == target) {
            _ if target == 0 => continue,
            Some((_, _, detour)) => *detour,
            None => {
                // SAFETY: both addresses are functions of the same signature that stay loaded.
                let detour = unsafe { RawDetour::new(target as *const (), hook.replacement as *const ()) };
                // Dropping a detour would free a trampoline that another thread may be running.
                Box::leak(Box::new(detour.map_err(|error| refused(hook, error))?))
            }
        };
        prepared.push((hook, target, detour));
    }
    for (hook, _, detour) in &prepared {
        hook.original.store(std::ptr::from_ref(detour.trampoline()) as usize, Ordering::Release);
    }
    for (done, (hook, _, detour)) in prepared.iter().enumerate() {
        // SAFETY: the hook and its trampoline are ready. No other thread may be entering this function now.
        if let Err(error) = unsafe { detour.enable() } {
            // SAFETY: this restores the bytes that `enable` replaced, on the same terms.
            prepared[..done].iter().rev().for_each(|(_, _, detour)| drop(unsafe { detour.disable() }));
            return Err(refused(hook, error));
        }
    }
    Ok(())
}
