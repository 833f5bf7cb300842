//! The detours that stand in for what Linux does unasked: children inherit the library, and handlers run at exit.

use std::ffi::c_void;
use std::os::windows::io::BorrowedHandle;
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Once};

use windows_sys::Win32::System::Threading::{
    CREATE_SUSPENDED, DEBUG_ONLY_THIS_PROCESS, DEBUG_PROCESS, PROCESS_INFORMATION, ResumeThread,
};

use super::patch::{self, Callers, Hook, Switch};
use crate::os::{self, Library};

type Any = *const c_void;
/// Both `CreateProcessW` and `CreateProcessA`. The sixth argument is the flags.
type Create = unsafe extern "system" fn(Any, Any, Any, Any, i32, u32, Any, Any, Any, *mut PROCESS_INFORMATION) -> i32;
type Exit = unsafe extern "system" fn(u32) -> !;

fn original(library: &str, name: &str) -> AtomicUsize {
    AtomicUsize::new(Library::already_loaded(library).and_then(|library| library.address_of(name)).unwrap_or(0))
}

const CREATE_NAMES: [&str; 2] = ["CreateProcessW", "CreateProcessA"];
static CREATE: LazyLock<[AtomicUsize; 2]> = LazyLock::new(|| CREATE_NAMES.map(|name| original("kernelbase.dll", name)));
/// `ExitProcess` and the end of the last thread both come here, while the other threads still run.
const EXIT_NAME: &str = "RtlExitUserProcess";
static EXIT: LazyLock<AtomicUsize> = LazyLock::new(|| original("ntdll.dll", EXIT_NAME));

fn install(hooks: &[Hook]) -> crate::error::Result<()> {
    patch::install(hooks, Callers::AnyThread).map(|switches| switches.iter().for_each(Switch::turn_on))
}

pub fn follow_exit() {
    unsafe extern "system" fn exit(code: u32) -> ! {
        os::run_exit_handlers();
        // SAFETY: the address is the function's trampoline.
        unsafe { std::mem::transmute::<usize, Exit>(EXIT.load(Ordering::Acquire))(code) }
    }
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: the replacement has the function's signature.
        let installed = install(&[unsafe { Hook::of_address(EXIT_NAME, &EXIT, exit as Exit as usize) }]);
        let _ = installed.inspect_err(|error| tracing::warn!(%error, "nothing will be written at exit"));
    });
}

/// Has every program that this one starts load vramp too. A virtual environment's `python.exe` only starts another.
pub fn follow_children() {
    let replacements = [create::<0> as Create as usize, create::<1> as Create as usize];
    // SAFETY: the replacements have the functions' signature.
    let hook = |index: usize| unsafe { Hook::of_address(CREATE_NAMES[index], &CREATE[index], replacements[index]) };
    if let Err(error) = install(&[hook(0), hook(1)]) {
        os::tell_user(format_args!("the programs that this one starts will run without vramp: {error}"));
    }
    follow_exit();
}

#[allow(clippy::too_many_arguments)]
unsafe extern "system" fn create<const WHICH: usize>(
    program: Any,
    line: Any,
    process_security: Any,
    thread_security: Any,
    inherits: i32,
    flags: u32,
    environment: Any,
    folder: Any,
    start_up: Any,
    out: *mut PROCESS_INFORMATION,
) -> i32 {
    // A debugger's child runs no thread until its parent answers, and that parent is waiting here.
    let follows = flags & (DEBUG_PROCESS | DEBUG_ONLY_THIS_PROCESS) == 0;
    let ours = if follows { flags | CREATE_SUSPENDED } else { flags };
    // SAFETY: the address is the function's trampoline, and the arguments are the caller's. The output is read only
    // once the system has filled it with open handles.
    unsafe {
        let original = std::mem::transmute::<usize, Create>(CREATE[WHICH].load(Ordering::Acquire));
        let started = original(
            program,
            line,
            process_security,
            thread_security,
            inherits,
            ours,
            environment,
            folder,
            start_up,
            out,
        );
        if started != 0 && follows {
            let child = out.read();
            let _ = catch_unwind(|| follow(BorrowedHandle::borrow_raw(child.hProcess), child.dwProcessId));
            if ours != flags {
                ResumeThread(child.hThread);
            }
        }
        started
    }
}

fn follow(process: BorrowedHandle, id: u32) {
    let library = os::pin_own_binary().ok_or(std::io::ErrorKind::NotFound.into());
    if let Err(error) = library.and_then(|library| os::inject::inject(process, &library)) {
        tracing::warn!(process = id, %error, "a child runs without vramp");
    }
}
