//! What the system calls as this library, and others, are loaded.

use std::panic::catch_unwind;
use std::sync::LazyLock;

use crate::error::{ErrorKind, Result};
use crate::process::Process;
use crate::{hooks, os, poison};

fn is_first_copy() -> bool {
    static IS_FIRST_COPY: LazyLock<bool> = LazyLock::new(|| {
        let first =
            os::Library::already_loaded(os::VRAMP_LIBRARY).and_then(|library| library.address_of("vramp_version"));
        let is_ours = first.map(|address| os::same_binary(address, instance as *const () as usize));
        if is_ours == Some(true) {
            handle_panics();
        }
        is_ours != Some(false)
    });
    *IS_FIRST_COPY
}

/// The shared library's copy of the standard library is vramp's alone, so the host's own handling is untouched.
///
/// The hook runs before any lock is let go, so no waiting thread sees what the panic has left half changed.
fn handle_panics() {
    std::panic::set_hook(Box::new(|panic| {
        poison::spread();
        tracing::error!("{panic}");
    }));
}

/// The process's instance, unless another copy of the library has it.
#[inline]
pub(super) fn instance() -> Result<&'static Process> {
    if !is_first_copy() {
        let advice = format!("another copy of vramp is loaded; open it by its bare name, {}", os::VRAMP_LIBRARY);
        return Err(ErrorKind::Unsupported.because(advice));
    }
    hooks::attach()
}

/// Linux's dynamic loader calls this: `build.rs` makes it the shared library's initialiser.
///
/// cbindgen:ignore
#[unsafe(no_mangle)]
pub extern "C" fn vramp_on_load() {
    handle_panics();
    let _ = catch_unwind(|| is_first_copy().then(hooks::attach_on_load));
}

/// `vramp run` starts a thread here, after the library has loaded and before the program's own code runs.
///
/// cbindgen:ignore
#[cfg(windows)]
#[unsafe(no_mangle)]
pub extern "system" fn vramp_on_inject(_: *mut std::ffi::c_void) -> u32 {
    vramp_on_load();
    catch_unwind(hooks::follow_children).is_err().into()
}

/// The start-up code that the linker puts in every library calls this, for gprof's sake, just before the library's own
/// constructors. So vramp hears of a driver before anything can call it, however it was loaded. Wrapping `dlopen`
/// instead would miss dependencies, and would change whose search path it uses.
///
/// cbindgen:ignore
#[cfg(target_os = "linux")]
#[unsafe(no_mangle)]
#[unsafe(naked)]
pub extern "C" fn __gmon_start__() {
    extern "C" fn notice(return_address: usize) {
        let _ = catch_unwind(|| hooks::notice_library(return_address));
    }
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!("mov rdi, [rsp]", "jmp {}", sym notice);
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!("mov x0, x30", "b {}", sym notice);
}

/// AddressSanitizer asks for this. `vramp run` puts it in the environment too, for a program that has its own.
///
/// cbindgen:ignore
#[cfg(target_os = "linux")]
#[unsafe(no_mangle)]
pub extern "C" fn __asan_default_options() -> *const std::ffi::c_char {
    os::ASAN_MAY_FOLLOW.as_ptr()
}
