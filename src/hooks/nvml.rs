//! The hooks that make NVML agree with `cuMemGetInfo`, since servers size themselves by it.

use std::panic::catch_unwind;
use std::sync::OnceLock;

use super::instance::{self, FIRST_SETTINGS};
use super::patch::Hook;
use crate::cuda;
use crate::driver::nvml::{Card, Memory, MemoryV2, Nvml};
use crate::driver::table::invoke;
use crate::driver::{Backend, Code, MemoryInfo};
use crate::os::Library;

/// The first copy. A later one is what that one passes its calls on to, as on WSL.
static NVML: OnceLock<Nvml> = OnceLock::new();

/// There are none unless the library is the first NVML.
pub fn hooks(library: Library) -> Vec<Hook<'static>> {
    let is_first = NVML.get().is_none() && Nvml::of(library).is_some_and(|nvml| NVML.set(nvml).is_ok());
    let nvml = NVML.get().filter(|_| is_first);
    nvml.map(|nvml| vec![Hook::new(&nvml.memory, memory), Hook::new(&nvml.memory_v2, memory_v2)]).unwrap_or_default()
}

/// Gives the figures to show, unless they are NVML's own.
fn corrected(nvml: &Nvml, card: Card, actual: MemoryInfo) -> Option<MemoryInfo> {
    let correct = || match instance::started() {
        Some(process) if process.driver().backend == Backend::Hip => None,
        Some(process) => {
            Some(cuda::memory_info::of_device(&process.devices, nvml.ordinal(card, Some(process.driver()))?, actual))
        }
        None => Some(actual.within(FIRST_SETTINGS.cap(nvml.ordinal(card, None)?.0.try_into().ok()?, actual.total))),
    };
    catch_unwind(correct).ok().flatten().filter(|shown| *shown != actual)
}

unsafe extern "C" fn memory(card: Card, out: *mut Memory) -> Code {
    let Some(nvml) = NVML.get() else { return Code::UNKNOWN };
    // SAFETY: the arguments are the caller's, and the output is read only once NVML has written it.
    let (code, out) = unsafe { (invoke!(nvml.memory, card, out), out.as_mut()) };
    if let Some(out) = out.filter(|_| code.succeeded())
        && let Some(MemoryInfo { free, total }) = corrected(nvml, card, MemoryInfo { free: out.free, total: out.total })
    {
        *out = Memory { total, free, used: total - free };
    }
    code
}

unsafe extern "C" fn memory_v2(card: Card, out: *mut MemoryV2) -> Code {
    let Some(nvml) = NVML.get() else { return Code::UNKNOWN };
    // SAFETY: the arguments are the caller's, and the output is read only once NVML has written it.
    let (code, out) = unsafe { (invoke!(nvml.memory_v2, card, out), out.as_mut()) };
    if let Some(out) = out.filter(|_| code.succeeded())
        && let Some(MemoryInfo { free, total }) = corrected(nvml, card, MemoryInfo { free: out.free, total: out.total })
    {
        // What the system reserves lies outside a cap.
        let reserved = if total == out.total { out.reserved.min(total - free) } else { 0 };
        (out.total, out.reserved, out.free, out.used) = (total, reserved, free, total - free - reserved);
    }
    code
}
