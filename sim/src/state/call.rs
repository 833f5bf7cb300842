//! The lock around the simulator.

use std::ops::{Deref, DerefMut};
use std::sync::LazyLock;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::sim::Sim;

static SIM: LazyLock<Mutex<Sim>> = LazyLock::new(|| Mutex::new(Sim::new()));
static PROGRESS: Condvar = Condvar::new();

/// The locked simulator, as one call sees it.
pub struct Call {
    sim: MutexGuard<'static, Sim>,
    /// The call came through a `_ptsz` or `_ptds` entry point.
    pub per_thread_stream: bool,
}

impl Call {
    pub fn begin() -> Self {
        Self { sim: SIM.lock(), per_thread_stream: false }
    }

    /// Lets other threads in. The sleep is short because nothing announces the host's write to a waited-on value.
    pub fn sleep(&mut self) {
        PROGRESS.wait_for(&mut self.sim, Duration::from_micros(200));
    }

    pub fn wake_sleepers(&self) {
        PROGRESS.notify_all();
    }
}

impl Deref for Call {
    type Target = Sim;

    fn deref(&self) -> &Sim {
        &self.sim
    }
}

impl DerefMut for Call {
    fn deref_mut(&mut self) -> &mut Sim {
        &mut self.sim
    }
}
