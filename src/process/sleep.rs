//! Giving all device memory back, and restoring it at the same addresses.

use super::Process;
use crate::device::Locked;
use crate::error::{ErrorKind, Result};
use crate::report::explain;
use crate::residency::in_callback;
use crate::size::Bytes;

impl Process {
    /// The program's work must have stopped. After a failure some devices may be asleep, and either call may follow.
    pub fn sleep(&self) -> Result<()> {
        self.save_each_device(|state| state.sleep()?.map_err(|failure| explain(state, failure, "sleep")))
    }

    /// The program may go on as it likes, since its next work wakes it. `look` sees each device before that.
    pub(super) fn nap<T>(&self, look: impl Fn(&Locked) -> T) -> Result<Vec<T>> {
        self.require_spill()?;
        self.save_each_device(|state| state.nap().map(|()| look(state)))
    }

    pub(super) fn end_nap(&self) -> Result<()> {
        self.require_spill()?;
        self.on_each_device(|state| {
            if state.residency.is_asleep() {
                return Err(ErrorKind::Asleep.because("it has put itself to sleep, so it must wake itself"));
            }
            state.bring_back();
            state.end_nap().map_err(|failure| explain(state, failure, "wake"))
        })
    }

    fn require_spill(&self) -> Result<()> {
        let why = if !self.devices.settings.lock().spills() {
            "only a program that was started with --share or --spill can be put to sleep and woken from outside"
        } else if self.devices.locked().any(|state| !state.residency.paging.is_on) || !self.devices.gate.is_installed()
        {
            "--share and --spill cannot move its memory on this device or in this mode"
        } else {
            return Ok(());
        };
        Err(ErrorKind::Unsupported.because(why))
    }

    fn save_each_device<T, All: FromIterator<T>>(&self, save: impl Fn(&mut Locked) -> Result<T>) -> Result<All> {
        self.on_each_device(|state| match save(state) {
            Err(error) if error.kind == ErrorKind::OutOfHostMemory => {
                state.unlocked(|| self.devices.free_host_memory(0));
                save(state)
            }
            outcome => outcome,
        })
    }

    /// A device that has no room stays asleep, and loses nothing.
    pub fn wake(&self) -> Result<()> {
        self.on_each_device(|state| {
            let wanted = Bytes(state.residency.sleeping_bytes());
            state.wake().map_err(|failure| explain(state, failure, format_args!("wake {wanted}")))
        })
    }

    fn on_each_device<T, All: FromIterator<T>>(&self, change: impl Fn(&mut Locked) -> Result<T>) -> Result<All> {
        if in_callback() {
            return Err(ErrorKind::InCallback.because("a page-out callback may not begin or end a sleep"));
        }
        self.devices.locked().map(|mut state| change(&mut state)).collect()
    }
}
