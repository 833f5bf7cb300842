//! The process's one instance. It holds each part, and has the calls that concern every device at once.

#[cfg(test)]
mod interleavings;
mod settings;
mod sleep;
mod stats;
mod visitors;
mod watch;

use std::sync::{Arc, OnceLock};

pub use watch::Watch;

use crate::api::{Copies, Graphs, HostBuffers, Listeners, Models, Regions, ScratchBuffers};
use crate::cuda::{Contexts, Ipc, Launches, Pools, ProgramPages};
use crate::device::Devices;
use crate::driver::Driver;
use crate::os::doors::Door;
use crate::settings::Settings;

pub struct Process {
    pub(crate) devices: Arc<Devices>,
    pub(crate) pools: Pools,
    pub(crate) contexts: Contexts,
    pub(crate) program_pages: ProgramPages,
    pub(crate) ipc: Ipc,
    pub(crate) launches: Launches,
    pub regions: Regions,
    pub models: Models,
    pub graphs: Graphs,
    pub scratch: ScratchBuffers,
    pub host_buffers: HostBuffers,
    pub copies: Copies,
    pub listeners: Arc<Listeners>,
    pub watch: Watch,
    pub(crate) door: OnceLock<Door>,
}

impl Process {
    /// `start_watch` is called when the first device is set up, and must have a thread call `Watch::keep`.
    pub fn new(driver: &'static Driver, settings: Settings, start_watch: fn()) -> Self {
        Self::around(Arc::new(Devices::new(driver, settings, start_watch)))
    }

    /// An empty instance for a forked child.
    pub fn for_child(&self) -> Self {
        Self::around(Arc::new(self.devices.for_child()))
    }

    fn around(devices: Arc<Devices>) -> Self {
        let listeners = Arc::new(Listeners::new(&devices));
        Self {
            pools: Pools::new(&devices),
            contexts: Contexts::new(&devices),
            program_pages: ProgramPages::new(&devices),
            ipc: Ipc::new(&devices),
            launches: Launches::new(&devices),
            regions: Regions::new(&devices),
            models: Models::new(&devices),
            graphs: Graphs::new(&devices),
            scratch: ScratchBuffers::new(&devices),
            host_buffers: HostBuffers::new(&devices),
            copies: Copies::new(&devices),
            watch: Watch::new(&devices, &listeners),
            door: OnceLock::new(),
            listeners,
            devices,
        }
    }

    /// The driver, with its original entry points.
    #[inline]
    pub fn driver(&self) -> &'static Driver {
        self.devices.driver
    }

    /// Returns all idle memory to the driver, on every device.
    pub fn trim(&self) {
        for mut state in self.devices.locked() {
            state.return_idle_memory();
            state.return_idle_host_memory();
        }
    }
}
