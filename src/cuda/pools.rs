//! The driver's pools. The default one answers for the memory that vramp serves in its place, and the rest are counted.

use std::ops::BitOr;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::allocate;
use super::answer::{Answer, FromDriver, conclude};
use super::capture::make_way_for_node;
use super::counted::{DriverHeap, POOL_GROWTH, provide_from_driver};
use crate::device::{Blocks, Devices, Locked, Peerings};
use crate::driver::{CaptureStatus, Code, DriverResult, Ordinal, Pool, PoolAttribute, Stream};
use crate::residency::{Asker, Clients, Requester, Spare, State};
use crate::sync::Mutex;

pub struct Pools {
    devices: Arc<Devices>,
    /// Where the memory of each known pool lies. `None` is not on a device.
    homes: Mutex<FxHashMap<Pool, Option<Ordinal>>>,
}

impl Pools {
    pub fn new(devices: &Arc<Devices>) -> Self {
        Self { devices: devices.clone(), homes: Default::default() }
    }

    /// `cuMemAllocAsync`, which draws on the device's current pool.
    pub fn allocate(&self, size: usize, stream: Stream, from_driver: FromDriver) -> Answer<usize> {
        allocate::ordered(&self.devices, size, stream, from_driver, &|pool| {
            self.allocate_from(size, pool, stream, from_driver)
        })
    }

    #[cold]
    pub fn allocate_from(&self, size: usize, pool: Pool, stream: Stream, from_driver: FromDriver) -> Answer<usize> {
        let is_served = |Blocks { pool: own, .. }: &Blocks| own.handle == Some(pool) && own.stand_in.is_none();
        match self.devices.enter(stream).map(|on| is_served(&on.state.clients.blocks)) {
            Some(true) => return self.allocate(size, stream, from_driver),
            Some(false) if size > 0 => {}
            _ => return Answer::Forward,
        }
        if self.devices.driver.capture_status(stream) == CaptureStatus::Active {
            self.devices.enter(stream).into_iter().for_each(|mut on| make_way_for_node(&mut on.state, size));
            return Answer::Forward;
        }
        let known = self.homes.lock().get(&pool).copied();
        let home = match known.map_or_else(|| self.locate(pool, stream), Ok) {
            Ok(home) => home,
            Err(error) => return Answer::Refused(error.code),
        };
        self.note_home(pool, home);
        let Some(Ok(device)) = home.map(|ordinal| self.devices.numbered(ordinal)) else { return Answer::Forward };
        let mut state = device.lock();
        state.residency.watch_driver_pool(pool);
        let provided = provide_from_driver(&mut state, size, DriverHeap::Pool(Some(pool)), from_driver);
        conclude(&mut state, provided, size, None)
    }

    pub fn note_home(&self, pool: Pool, device: Option<Ordinal>) {
        self.homes.lock().insert(pool, device);
    }

    /// For a pool whose making was not seen. Asking makes it grow, most likely on the stream's device.
    fn locate(&self, pool: Pool, stream: Stream) -> DriverResult<Option<Ordinal>> {
        if let Some(mut on) = self.devices.enter(stream) {
            let _ = on
                .state
                .persist(Requester::UNORDERED_HOOK, |state, claim| state.residency.admit(POOL_GROWTH, None, claim));
        }
        self.devices.driver.pool_device(pool, stream)
    }

    /// Call after anything that may change which pool `cuMemAllocAsync` draws on.
    pub fn note_current(&self) {
        for mut state in self.devices.locked() {
            let ordinal = state.clients.profile.ordinal;
            state.clients.blocks.pool.read_stand_in(self.devices.driver, ordinal);
        }
    }

    pub fn destroy(&self, pool: Pool, destroy: impl FnOnce() -> Code) -> Code {
        let driver = self.devices.driver;
        self.homes.lock().remove(&pool);
        let others = self.devices.locked().filter(|state| state.clients.blocks.pool.handle != Some(pool));
        // While any of its blocks lives, it would keep its cache out of sight.
        if others.map(|mut state| state.residency.forget_driver_pool(pool)).fold(false, BitOr::bitor) {
            let _ = driver.relaxed(|| driver.trim_pool(pool, 0));
        }
        let code = destroy();
        self.note_current();
        code
    }

    /// Call before a reset that takes a device's pools with it.
    pub(super) fn forget_all_on(&self, state: &mut Locked) {
        let home = Some(state.clients.profile.ordinal);
        let pools: Vec<_> = self.homes.lock().extract_if(|_, on| *on == home).map(|(pool, _)| pool).collect();
        pools
            .into_iter()
            .chain(state.clients.blocks.pool.handle)
            .for_each(|pool| _ = state.residency.forget_driver_pool(pool));
    }

    /// The device whose default pool it is.
    fn lock_default(&self, pool: Pool) -> Option<Locked<'_>> {
        self.devices.locked().find(|state| state.clients.blocks.pool.handle == Some(pool))
    }

    /// Call once the driver has changed a pool's access list.
    pub fn note_access(&self, pool: Pool) -> Code {
        let applied =
            self.lock_default(pool).map_or(Ok(()), |mut state| Peerings::follow_pool(&mut state.residency, pool));
        applied.map_or_else(|error| error.code, |()| Code::SUCCESS)
    }

    /// What vramp adds to the driver's figure for a pool.
    pub fn share(&self, pool: Pool, attribute: PoolAttribute) -> usize {
        let Some(state) = self.lock_default(pool) else { return 0 };
        let blocks = &state.clients.blocks;
        match attribute {
            PoolAttribute::Reserved => blocks.pool_reserved(),
            PoolAttribute::ReservedPeak => blocks.pool.reserved_peak.max(blocks.pool_reserved()),
            PoolAttribute::Used => blocks.pool.used,
            PoolAttribute::UsedPeak => blocks.pool.used_peak,
        }
    }

    /// Call once the driver has set an attribute. `None` is one that counts no bytes.
    pub fn note_attribute(&self, pool: Pool, attribute: Option<PoolAttribute>) {
        let Some(mut state) = self.lock_default(pool) else { return };
        let blocks = &mut state.clients.blocks;
        match attribute {
            Some(PoolAttribute::ReservedPeak) => blocks.pool.reserved_peak = blocks.pool_reserved(),
            Some(PoolAttribute::UsedPeak) => blocks.pool.used_peak = blocks.pool.used,
            _ => blocks.pool.read_policy(self.devices.driver),
        }
    }

    /// Like the driver's trim, it does not wait: pages whose frees are still queued go once they are seen to be done.
    pub fn trim(&self, pool: Pool, keep: usize) {
        let Some(mut state) = self.lock_default(pool) else { return };
        let excess = excess(&state, state.clients.blocks.pool_reserved(), keep);
        let State { residency, clients } = &mut *state;
        let shed = clients.blocks.ordered.shed(residency, excess, None);
        clients.give_up(residency, Spare::GraphsAtRest, Asker::default(), excess.saturating_sub(shed));
        state.return_finished_memory();
    }
}

/// Shedding rounds up to a page, and the driver promises to keep at least `keep`.
fn excess(state: &Locked, reserved: usize, keep: usize) -> usize {
    reserved.saturating_sub(if keep == 0 {
        0
    } else {
        keep.saturating_add(state.clients.blocks.ordered.largest_page() - 1)
    })
}

/// Gives up what is cached beyond the release threshold and has lain unused. Call it in each round of the watch.
pub fn release_disused(state: &mut Locked) {
    let keep = state.clients.blocks.pool.end_round();
    let excess = excess(state, state.clients.blocks.ordered.reserved(), keep);
    let State { residency, clients } = &mut **state;
    if excess > 0 && clients.blocks.ordered.idle() > 0 {
        clients.blocks.ordered.shed(residency, excess, None);
    }
}
