//! vramp's own thread. It looks out for memory that other programs take and give back, and returns what lies unused.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::RwLock;

use crate::api::{Listeners, look_for_room};
use crate::cuda::release_disused;
use crate::device::Devices;
use crate::residency::{Requester, State};
use crate::size::MIB;
use crate::trace::Trace;

const TIME_BETWEEN_ROUNDS: Duration = Duration::from_millis(200);
const MOST_IDLE_ON_HOST: usize = 256 * MIB;
const LONGEST_WAIT_AT_EXIT: Duration = Duration::from_secs(1);

pub struct Watch {
    devices: Arc<Devices>,
    listeners: Arc<Listeners>,
    /// Read for as long as one of vramp's threads may call the driver, so that the exit can wait for it.
    busy: RwLock<()>,
}

impl Watch {
    pub(super) fn new(devices: &Arc<Devices>, listeners: &Arc<Listeners>) -> Self {
        let (devices, listeners) = (devices.clone(), listeners.clone());
        Self { devices, listeners, busy: RwLock::new(()) }
    }

    /// Returns once `stop` has been called.
    pub fn keep(&self) {
        loop {
            std::thread::sleep(TIME_BETWEEN_ROUNDS);
            if self.unless_stopped(|| self.look_around()).is_none() {
                return;
            }
        }
    }

    /// For work on a thread of vramp's own, which must not outlast the driver.
    pub(super) fn unless_stopped<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let _busy = self.busy.read();
        (!self.devices.is_exiting.load(Ordering::SeqCst)).then(work)
    }

    /// Call before the driver shuts down.
    pub fn stop(&self) {
        self.devices.is_exiting.store(true, Ordering::SeqCst);
        drop(self.busy.try_write_for(LONGEST_WAIT_AT_EXIT));
    }

    /// One round.
    pub fn look_around(&self) {
        for mut state in self.devices.locked() {
            let _ = look_for_room(&mut state, Requester::Background);
            release_disused(&mut state);
            state.residency.look_for_work();
            let State { residency, clients } = &mut *state;
            let blocks = &mut clients.blocks;
            // A program that is running will want them again, and they are slow to make.
            if clients.pager.has_rested(residency) && blocks.idle_on_host(residency) > MOST_IDLE_ON_HOST {
                blocks.shed_spilled(residency);
            }
            residency.release_pool();
            blocks.forget_contention();
            blocks.refusals.tell(false);
            blocks.exports.tell_of_unopened(false);
            state.note_change();
        }
        self.devices.trace().into_iter().for_each(Trace::flush);
        let host = &self.devices.host.budget;
        if host.take_refusal() || host.excess() > 0 {
            self.devices.free_host_memory(0);
        }
        self.listeners.report();
    }
}
