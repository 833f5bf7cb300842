//! What every entry point does around its own work.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::error::{NOT_INITIALIZED, NOT_PERMITTED, Result, UNKNOWN, ensure};
use crate::exec::queue::in_host_function;
use crate::start::is_forked;
use crate::state::Call;

fn works_before_init(name: &str) -> bool {
    matches!(name, "cuInit" | "cuDriverGetVersion") || name.starts_with("cuGet") || cfg!(hip)
}

/// Never inlined, so that each export stays a small function with a plain prologue for detours to patch.
#[inline(never)]
pub fn dispatch(name: &'static str, per_thread_stream: bool, body: &dyn Fn(&mut Call) -> Result) -> u32 {
    let attempt = || {
        ensure(!is_forked(), NOT_INITIALIZED)?;
        let mut call = Call::begin();
        call.per_thread_stream = per_thread_stream;
        call.injection.admit(name)?;
        ensure(call.initialized || works_before_init(name), NOT_INITIALIZED)?;
        if in_host_function() {
            return Err(call.violation(NOT_PERMITTED, format_args!("{name} called from a host function")));
        }
        body(&mut call)
    };
    let result = catch_unwind(AssertUnwindSafe(attempt))
        .unwrap_or_else(|_| Err(Call::begin().violation(UNKNOWN, format_args!("{name} panicked"))));
    result.map_or_else(|error| error.0, |()| 0)
}
