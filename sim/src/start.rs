//! Initialising the driver, and what a fork after that means.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::bytes::after_fork_in_child;
use crate::error::{INVALID_VALUE, NO_DEVICE, Result, ensure};
use crate::state::Sim;

/// Set in a child forked after `cuInit`. It shares the parent's memory files, and the lock may be held for ever.
static FORKED: AtomicBool = AtomicBool::new(false);

extern "C" fn note_fork() {
    FORKED.store(true, Ordering::Relaxed);
}

pub fn is_forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

pub fn init(sim: &mut Sim, flags: u32) -> Result {
    ensure(flags == 0, INVALID_VALUE)?;
    if let (false, Ok(list)) =
        (sim.initialized, std::env::var(if cfg!(hip) { "HIP_VISIBLE_DEVICES" } else { "CUDA_VISIBLE_DEVICES" }))
    {
        sim.show_only(&list);
    }
    ensure(!sim.devices.is_empty(), NO_DEVICE)?;
    if !sim.initialized {
        after_fork_in_child(note_fork);
        sim.initialized = true;
    }
    Ok(())
}
