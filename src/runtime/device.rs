//! Everything that vramp keeps for one device.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::Runtime;
use super::allocations::Allocations;
use super::explain::Refusals;
use super::peers::Peering;
use super::sharing::Sharing;
use super::stats::DeviceStats;
use super::traced::Traced;
use crate::arena::{Arena, QueueId};
use crate::driver::{Context, Driver, MemoryInfo, Ordinal, Pool, twice};
use crate::error::{ErrorKind, Result};
use crate::graph::Graphs;
use crate::heap::{OrderedHeap, PlainHeap};
use crate::os;
use crate::settings::{Mode, Settings};
use crate::size::Bytes;
use crate::sync::{BriefGuard, BriefMutex, RwLock};
use crate::trace::Trace;
use crate::transfer::SavedPages;
use crate::weights::{Models, Regions, Scratch};

/// What the driver's default pool would report for the stream-ordered memory that vramp serves in its place.
#[derive(Default)]
pub(super) struct PoolFigures {
    pub used: usize,
    pub used_peak: usize,
    pub reserved_peak: usize,
    /// The peak of `used` since a model last looked.
    pub recent_peak: usize,
}

pub(super) struct State {
    pub arena: Arena,
    pub plain: PlainHeap,
    pub ordered: OrderedHeap,
    pub graphs: Graphs,
    pub regions: Regions,
    pub models: Models,
    pub scratch: FxHashMap<u64, Scratch>,
    pub allocations: Allocations,
    pub pool: PoolFigures,
    /// The pool that the program has put in the default one's place. The driver then serves `cuMemAllocAsync`.
    pub chosen_pool: Option<Pool>,
    /// The allocation nodes of the captures that are open.
    pub captured_bytes: usize,
    /// When a fault last looked for memory that another program has taken.
    pub last_look: Instant,
    pub peerings: Vec<Peering>,
    pub sharing: Sharing,
    /// Only the counters are kept up. `Locked::stats` fills in the rest.
    pub counters: DeviceStats,
    /// Reclaim did not cure "not ready", and nothing has been mapped since. More would be in vain.
    pub mapping_is_stuck: bool,
    /// It is kept after a wake, so that the next sleep need not lock host memory again.
    pub saved_pages: Option<SavedPages>,
    /// With aggressive offloading, the large region or model that took over last.
    pub in_charge: Option<u64>,
    pub refusals: Refusals,
    pub traced: Traced,
}

pub(super) struct Device {
    pub driver: &'static Driver,
    pub index: usize,
    pub ordinal: Ordinal,
    /// Zero if there is none. A reset of a HIP device replaces it.
    default_pool: AtomicUsize,
    /// Why mapping cannot be used, if it cannot.
    pub mapping: std::result::Result<(), String>,
    /// Whether the heaps serve allocations. If not, the driver does.
    pub serves: bool,
    /// Whether what does not fit gets host memory.
    pub spills: bool,
    /// With aggressive offloading, the size below which a model is spared.
    pub keep_below: Option<usize>,
    /// Whether the user is told of an out-of-memory, and of shared memory that nobody opens.
    pub explains: bool,
    pub trace: Option<&'static Trace>,
    /// Shared by threads that synchronise a context, and taken alone by one that begins a capture.
    pub capture_gate: RwLock<()>,
    state: BriefMutex<State>,
}

/// A device with its lock held.
pub(super) struct Locked<'a> {
    pub device: &'a Device,
    guard: BriefGuard<'a, State>,
}

/// compute-sanitizer knows a mapped page as one block, so it would miss an overrun that stays inside it.
fn is_under_sanitizer() -> bool {
    std::env::vars_os().any(|(name, value)| match name.to_string_lossy().as_ref() {
        "CUDA_INJECTION64_PATH" => value.to_string_lossy().contains("sanitizer-collection"),
        name => name.starts_with("NV_SANITIZER_INJECTION"),
    }) || !os::loaded::named(&["libsanitizer-collection"]).is_empty()
}

impl Device {
    pub fn new(
        runtime: &Runtime,
        index: usize,
        ordinal: Ordinal,
        context: Context,
        info: MemoryInfo,
        settings: &Settings,
    ) -> Self {
        let (driver, host) = (runtime.driver, &runtime.host);
        let mut arena =
            Arena::new(driver, ordinal, context, info, settings.limits(index, info.total, false), host.clone());
        let is_unified = arena.is_unified;
        if is_unified {
            host.note_unified();
            arena.ledger.limits = settings.limits(index, info.total, true);
        }
        let mapping = arena.try_mapping();
        match &mapping {
            Ok(features) => {
                let budget = Bytes(arena.ledger.budget());
                tracing::info!(device = index, %budget, mode = ?settings.mode, ?features, "attached");
            }
            Err(why) => os::tell_user(format_args!("device {index} is left to the driver's own allocator: {why}")),
        }
        let is_checked = settings.mode == Mode::Arena && is_under_sanitizer();
        if is_checked {
            os::tell_user(format_args!(
                "device {index} is left to the driver's own allocator, so that compute-sanitizer sees each block; \
                 the cap holds, but nothing spills"
            ));
        }
        driver.active_primary_context(ordinal).into_iter().for_each(|primary| arena.note_context(primary));
        let state = State {
            plain: PlainHeap::new(&arena),
            ordered: OrderedHeap::new(&arena),
            arena,
            graphs: Graphs::default(),
            regions: Regions::default(),
            models: Models::default(),
            scratch: FxHashMap::default(),
            allocations: Allocations::new(),
            pool: PoolFigures::default(),
            chosen_pool: None,
            captured_bytes: 0,
            last_look: Instant::now(),
            peerings: Vec::new(),
            sharing: Sharing::default(),
            counters: DeviceStats::default(),
            mapping_is_stuck: false,
            saved_pages: None,
            in_charge: None,
            refusals: Refusals::default(),
            traced: Traced::default(),
        };
        let device = Self {
            driver,
            index,
            ordinal,
            default_pool: AtomicUsize::new(0),
            serves: mapping.is_ok() && settings.mode == Mode::Arena && !is_checked,
            spills: settings.spill && !is_unified,
            keep_below: settings
                .keep_below
                .filter(|_| settings.aggressive_offload && is_unified)
                .map(|size| size.of(info.total)),
            mapping: mapping.map(drop),
            explains: settings.explain,
            trace: runtime.trace(settings),
            capture_gate: RwLock::new(()),
            state: BriefMutex::new(state),
        };
        device.lock().adopt_pools();
        device
    }

    pub fn default_pool(&self) -> Option<Pool> {
        Some(Pool(self.default_pool.load(Ordering::Relaxed))).filter(|pool| pool.0 != 0)
    }

    #[inline]
    pub fn lock(&self) -> Locked<'_> {
        Locked { device: self, guard: self.state.lock() }
    }

    pub fn require_mapping(&self) -> Result<&Self> {
        let refuse =
            |why| ErrorKind::Unsupported.because(format!("device {} cannot map memory: {why}", self.ordinal.0));
        self.mapping.as_ref().map(|()| self).map_err(refuse)
    }
}

impl Locked<'_> {
    pub fn adopt_pools(&mut self) {
        let pool = twice(|| self.device.driver.default_pool(self.device.ordinal)).ok();
        self.device.default_pool.store(pool.unwrap_or_default().0, Ordering::Relaxed);
        pool.into_iter().for_each(|pool| self.arena.watch_driver_pool(pool));
        self.note_current_pool();
        let _ = self.apply_pool_access();
    }

    /// Runs `work` with the lock let go. Anything may have changed afterwards.
    pub fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        BriefGuard::unlocked(&mut self.guard, work)
    }

    /// Runs `work`, which may let the lock go, with the queue kept for its stream.
    pub fn keeping_queue<T>(&mut self, queue: Option<QueueId>, work: impl FnOnce(&mut Self) -> T) -> T {
        queue.into_iter().for_each(|queue| self.arena.timeline.begin_waiting(queue));
        let result = work(self);
        queue.into_iter().for_each(|queue| self.arena.timeline.end_waiting(queue));
        result
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        &self.guard
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.guard
    }
}
