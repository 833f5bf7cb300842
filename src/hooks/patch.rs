//! Rewrites the driver's entry points to jump to the hooks: all of them, or none.

mod pool;

use std::sync::atomic::{AtomicUsize, Ordering};

use retour::RawDetour;

use crate::driver::table::Entry;
use crate::error::{Error, ErrorKind, Result};
use crate::os::pause;

/// The length of the jump that replaces an entry point's first bytes.
const JUMP_BYTES: usize = 5;
/// A short jump to the padding before a tiny function, a near one from there, and a far one in retour's relay.
const MOST_JUMPS: usize = 3;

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

    fn target(&self) -> usize {
        self.original.load(Ordering::Acquire)
    }

    fn refusal(&self, why: impl std::fmt::Display) -> Error {
        ErrorKind::Unsupported.because(format!("{} cannot be detoured: {why}", self.name))
    }
}

/// Hooks the entry points that this driver has, in order. Other threads may be calling them.
pub fn install(mut hooks: Vec<Hook<'_>>) -> Result<()> {
    hooks.retain(|hook| hook.target() != 0);
    if hooks.is_empty() {
        return Ok(());
    }
    // A thread that stood after an entry's first instruction would go on in the middle of the jump.
    let overwritten: Vec<_> = hooks.iter().map(|hook| hook.target() + 1..hook.target() + JUMP_BYTES).collect();
    // Preparing needs the pause too: retour finds a free address and then maps over whatever is there by then.
    let patch = || {
        // SAFETY: this runs only during the pause.
        unsafe { pool::place_near(hooks[0].target()) };
        enable_all(&prepare(&hooks)?)
    };
    pause::while_others_wait(&overwritten, patch).unwrap_or_else(|error| {
        Err(ErrorKind::Unsupported.because(format!("the driver cannot be detoured, since {error}")))
    })
}

struct Patch<'a> {
    hook: &'a Hook<'a>,
    target: usize,
    detour: &'static RawDetour,
}

/// Builds the trampolines, and sends vramp's own calls through them. The driver's code is not changed yet.
fn prepare<'a>(hooks: &'a [Hook<'a>]) -> Result<Vec<Patch<'a>>> {
    let mut patches: Vec<Patch> = Vec::new();
    let mut trampolines = Vec::new();
    for hook in hooks {
        let target = hook.target();
        // A driver may export one function under two names, and it can be patched only once.
        let detour = match patches.iter().find(|patch| patch.target == target) {
            Some(patch) => patch.detour,
            None => {
                // SAFETY: both addresses are functions of the same signature that stay loaded.
                let detour = unsafe { RawDetour::new(target as *const (), hook.replacement as *const ()) };
                // Dropping a detour would free a trampoline that another thread may be running.
                let detour = &*Box::leak(Box::new(detour.map_err(|error| hook.refusal(error))?));
                patches.push(Patch { hook, target, detour });
                detour
            }
        };
        trampolines.push(std::ptr::from_ref(detour.trampoline()) as usize);
    }
    hooks.iter().zip(trampolines).for_each(|(hook, trampoline)| hook.original.store(trampoline, Ordering::Release));
    Ok(patches)
}

fn enable_all(patches: &[Patch]) -> Result<()> {
    // SAFETY: the hook and its trampoline are ready, and no other thread runs or stands in the bytes that change.
    let enable = |patch: &Patch| unsafe { patch.detour.enable() }.map_err(|error| patch.hook.refusal(error));
    let outcome = patches.iter().try_for_each(enable).and_then(|()| patches.iter().try_for_each(Patch::check));
    if outcome.is_err() {
        // If one cannot be taken out, those before it stay too: an allocation hook needs the free hooks.
        // SAFETY: this restores the bytes that `enable` replaced, if any, on the same terms.
        let _ = patches.iter().rev().try_for_each(|patch| unsafe { patch.detour.disable() });
    }
    outcome
}

impl Patch<'_> {
    /// Follows the jumps that a caller would take. Calling the entry point instead would reach the driver.
    fn check(&self) -> Result<()> {
        let (mut position, hook) = (self.target, self.hook);
        for _ in 0..MOST_JUMPS {
            // SAFETY: the position is an entry point, or the destination of a jump on the way from one.
            match unsafe { jump_destination(position) } {
                Some(destination) if destination == hook.replacement => return Ok(()),
                Some(destination) => position = destination,
                None => break,
            }
        }
        Err(hook.refusal("its entry does not lead to the hook after patching"))
    }
}

/// Where the instruction at `position`, which must be readable code, jumps to.
unsafe fn jump_destination(position: usize) -> Option<usize> {
    let code = position as *const u8;
    // SAFETY: only the instruction's own bytes are read, and the word that an indirect jump reads.
    unsafe {
        let relative = |length: usize| {
            (position + length).wrapping_add_signed(code.add(length - 4).cast::<i32>().read_unaligned() as isize)
        };
        match code.read() {
            0xeb => Some((position + 2).wrapping_add_signed(code.add(1).cast::<i8>().read().into())),
            0xe9 => Some(relative(JUMP_BYTES)),
            0xff if code.add(1).read() == 0x25 => Some((relative(6) as *const usize).read_unaligned()),
            _ => None,
        }
    }
}
