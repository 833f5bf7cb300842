//! The process's one instance: its settings and devices, who owns each pointer, and the order of reclaim.
//!
//! Each device has one lock over all its state. It is let go for every wait and every callback.

mod allocate;
mod allocations;
mod capture;
mod contexts;
mod counted;
mod device;
mod drops;
mod explain;
mod free;
mod graphs;
mod host_buffers;
#[cfg(test)]
mod interleavings;
mod lookup;
mod models;
mod names;
mod peers;
mod pointers;
mod program_pages;
mod queries;
mod reclaim;
mod regions;
mod routes;
mod scratch;
mod settings;
mod sharing;
mod sleep;
mod spill;
mod stats;
mod streaming;
mod streams;
mod traced;
mod transfers;
mod unified;
mod watch;

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

pub use drops::{Dropped, ListenerHandle};
pub use graphs::GraphHandle;
pub use host_buffers::HostBufferHandle;
pub use models::ModelHandle;
pub use pointers::{Pointer, PointerFacts, PointerKind};
pub use regions::RegionHandle;
pub use routes::Route;
pub use scratch::ScratchHandle;
pub use stats::{DeviceStats, STATS_FILE};
pub use transfers::FileHandle;

use crate::arena::HostBudget;
use crate::driver::{Code, Context, Driver, Ordinal, Pool};
use crate::os::{self, channel::Server};
use crate::settings::Settings;
use crate::sync::{Mutex, ReentrantMutex, RwLock};
use crate::trace::Trace;
use crate::transfer::{HostBuffer, Source, Transfers};
use capture::OpenCapture;
use device::Device;
use drops::Listeners;
use program_pages::ProgramPages;
use watch::Watch;

const MOST_DEVICES: usize = 64;

/// What a hook should do with a call.
pub enum Answer<T> {
    Served(T),
    Refused(Code),
    /// It is none of vramp's business: pass it to the driver untouched.
    Forward,
}

pub struct Runtime {
    driver: &'static Driver,
    settings: Mutex<Settings>,
    devices: [OnceLock<Box<Device>>; MOST_DEVICES],
    /// One more than the highest ordinal in use.
    devices_end: AtomicUsize,
    /// The process can see more than one, whether or not it has allocated on them.
    has_several_devices: AtomicBool,
    /// Each one's device, and the context that owns what is allocated in it.
    contexts: RwLock<FxHashMap<Context, (usize, Context)>>,
    created_contexts: Mutex<Vec<(Context, Ordinal)>>,
    destruction_turn: ReentrantMutex<()>,
    captures: Mutex<Vec<OpenCapture>>,
    primary_turns: [ReentrantMutex<()>; MOST_DEVICES],
    /// Set for each primary context that vramp saw start, and so knows all about.
    primary_seen: [AtomicBool; MOST_DEVICES],
    /// Where the memory of each pool that the program has used lies. `None` is not on a device.
    pool_devices: Mutex<FxHashMap<Pool, Option<Ordinal>>>,
    program_pages: Mutex<ProgramPages>,
    ipc_server: OnceLock<Server>,
    host: HostBudget,
    listeners: Listeners,
    watch: Watch,
    trace: OnceLock<Option<&'static Trace>>,
    pub(super) transfers: Transfers,
    /// The files that the program has opened for plain transfers, by handle.
    files: Mutex<FxHashMap<u64, Source>>,
    host_buffers: Mutex<FxHashMap<u64, Arc<Mutex<HostBuffer>>>>,
    handles: AtomicU64,
}

impl Runtime {
    pub fn new(driver: &'static Driver, settings: Settings) -> Self {
        os::host_memory::read_environment();
        let host = HostBudget::default();
        settings.max_host.into_iter().for_each(|limit| host.set_limit(limit));
        Self {
            driver,
            settings: Mutex::new(settings),
            devices: [const { OnceLock::new() }; MOST_DEVICES],
            devices_end: AtomicUsize::new(0),
            has_several_devices: AtomicBool::new(false),
            contexts: RwLock::default(),
            created_contexts: Mutex::default(),
            destruction_turn: ReentrantMutex::new(()),
            captures: Mutex::default(),
            primary_turns: [const { ReentrantMutex::new(()) }; MOST_DEVICES],
            primary_seen: [const { AtomicBool::new(false) }; MOST_DEVICES],
            pool_devices: Mutex::default(),
            program_pages: Mutex::default(),
            ipc_server: OnceLock::new(),
            transfers: Transfers::new(driver, &host, transfers::lock_limit),
            host,
            listeners: Listeners::default(),
            watch: Watch::default(),
            trace: OnceLock::new(),
            files: Mutex::default(),
            host_buffers: Mutex::default(),
            handles: AtomicU64::new(1),
        }
    }

    /// An empty instance for a forked child, where none of this one's memory exists and its locks may be held for ever.
    pub fn for_child(&self) -> Self {
        let settings = self.settings.try_lock().map_or_else(Settings::from_environment, |settings| settings.clone());
        let handles = AtomicU64::new(self.handles.load(Ordering::Relaxed));
        Self { handles, watch: self.watch.for_child(), ..Self::new(self.driver, settings) }
    }

    /// The driver, with its original entry points.
    #[inline]
    pub fn driver(&self) -> &'static Driver {
        self.driver
    }

    /// It is begun at the first use of a GPU, so that other programs leave no file.
    fn trace(&self, settings: &Settings) -> Option<&'static Trace> {
        *self.trace.get_or_init(|| {
            let path = settings.trace.0.as_ref()?;
            let complain =
                |error: &_| os::tell_user(format_args!("cannot write a trace to {}: {error}", path.display()));
            let trace = Trace::create(path).inspect_err(complain).ok()?;
            Some(*self.transfers.trace.get_or_init(|| Box::leak(Box::new(trace))))
        })
    }

    fn open_trace(&self) -> Option<&'static Trace> {
        *self.trace.get()?
    }

    /// For a trial that means to run out of memory, and must not replace a real run's files. Call it before any
    /// device is in use.
    pub fn keep_quiet(&self) {
        let mut settings = self.settings.lock();
        (settings.explain, settings.stats.0, settings.trace.0) = (false, None, None);
    }

    /// Says and writes what is due when the process ends. The driver may be gone already.
    pub fn finish(&self) {
        for mut state in self.devices_in_use().map(Device::lock) {
            state.refusals.tell(true);
            state.sharing.tell_of_unopened(true);
            state.trace_memory();
        }
        self.open_trace().into_iter().for_each(Trace::close);
        self.write_stats_file();
    }
}
