//! The hooks that follow the lives of contexts, and their access to each other.

use super::guarded;
use crate::driver::table::invoke;
use crate::driver::{Code, Context, GreenContext, Ordinal};

/// Defines hooks that wrap the original call in a method of the runtime. Each is named after its entry point.
macro_rules! ending_hooks {
    ($($name:ident($type:ty) = $method:ident($($extra:expr),*);)*) => {$(
        pub extern "C" fn $name(subject: $type) -> Code {
            guarded(|runtime| {
                // SAFETY: the argument is the caller's.
                let original = || unsafe { invoke!(runtime.driver().table.$name, subject) };
                runtime.$method(subject, $($extra,)* original)
            })
        }
    )*};
}

ending_hooks! {
    context_destroy(Context) = destroy_context();
    context_destroy_v1(Context) = destroy_context();
    context_detach(Context) = detach_context();
    green_destroy(GreenContext) = destroy_green_context();
    primary_release(Ordinal) = end_primary(false);
    primary_release_v1(Ordinal) = end_primary(false);
    primary_reset(Ordinal) = end_primary(true);
    primary_reset_v1(Ordinal) = end_primary(true);
}

/// Likewise for the calls that give a context. Each ends with its device.
macro_rules! starting_hooks {
    ($($name:ident($($argument:ident: $type:ty),*) = $method:ident;)*) => {$(
        pub unsafe extern "C" fn $name(out: *mut Context, $($argument: $type,)* device: Ordinal) -> Code {
            guarded(|runtime| {
                // SAFETY: the arguments are the caller's, and the output is read only once the driver has written it.
                runtime.$method(device, || unsafe {
                    let code = invoke!(runtime.driver().table.$name, out, $($argument,)* device);
                    (code, if code.succeeded() { out.read() } else { Context::default() })
                })
            })
        }
    )*};
}

starting_hooks! {
    primary_retain() = retain_primary;
    context_create(flags: u32) = create_context;
    context_create_v3(affinities: usize, count: i32, flags: u32) = create_context;
    context_create_v4(parameters: usize, flags: u32) = create_context;
}

pub extern "C" fn enable_peer(owner: Context, flags: u32) -> Code {
    // SAFETY: the arguments are the caller's.
    let code = guarded(|runtime| unsafe { invoke!(runtime.driver().table.enable_peer, owner, flags) });
    follow_enabling(code, owner, || disable_peer(owner))
}

pub extern "C" fn disable_peer(owner: Context) -> Code {
    // SAFETY: the argument is the caller's.
    follow_disabling(guarded(|runtime| unsafe { invoke!(runtime.driver().table.disable_peer, owner) }), owner)
}

/// `code` is the driver's own answer.
pub fn follow_enabling(code: Code, owner: Context, undo: impl FnOnce() -> Code) -> Code {
    if !code.succeeded() {
        return code;
    }
    let code = guarded(|runtime| runtime.note_peer_access(owner, true));
    if !code.succeeded() {
        let _ = undo();
    }
    code
}

pub fn follow_disabling(code: Code, owner: Context) -> Code {
    // Memory that stays open harms no correct program.
    let _ = code.succeeded().then(|| guarded(|runtime| runtime.note_peer_access(owner, false)));
    code
}
