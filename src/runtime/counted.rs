//! Memory that the driver provides. It still counts toward the cap, and vramp reclaims for it.

use std::time::Instant;

use super::allocate::{FromDriver, Provided};
use super::allocations::Source;
use super::device::{Locked, State};
use super::reclaim::{Failure, Requester};
use super::{Answer, Runtime};
use crate::arena::{Claim, Need};
use crate::driver::{CaptureStatus, Code, Context, DriverResult, Ordinal, Pool, Stream, twice};
use crate::heap::{ALIGNMENT, LARGEST_SMALL_BLOCK};
use crate::size::MIB;

/// A driver's pool takes this much from the device at a time.
const POOL_GROWTH: usize = 32 * MIB;

#[derive(Clone, Copy)]
pub(super) enum DriverHeap {
    Plain(Context),
    Pool(Option<Pool>),
}

impl Runtime {
    /// The driver chooses the pitch, and rounds each row as it does a block.
    pub fn allocate_pitched(&self, width: usize, height: usize, from_driver: FromDriver) -> Answer<usize> {
        let size = width.checked_next_multiple_of(ALIGNMENT).and_then(|pitch| pitch.checked_mul(height));
        let Some((size, (context, device))) = size.zip(self.current_device()) else { return Answer::Forward };
        let mut state = device.lock();
        if size == 0 || size > state.arena.ledger.total {
            return Answer::Forward;
        }
        let provided = state.provide_from_driver(size, DriverHeap::Plain(context), from_driver);
        state.conclude(provided, size, None)
    }

    #[cold]
    pub fn allocate_from_pool(
        &self,
        size: usize,
        pool: Pool,
        stream: Stream,
        from_driver: FromDriver,
    ) -> Answer<usize> {
        let stands_in = |state: &Locked| state.device.default_pool() == Some(pool) && state.chosen_pool.is_none();
        match self.enter(stream).map(|on| stands_in(&on.state)) {
            Some(true) => return self.allocate_async(size, stream, from_driver),
            Some(false) if size > 0 => {}
            _ => return Answer::Forward,
        }
        if self.driver.capture_status(stream) == CaptureStatus::Active {
            self.enter(stream).into_iter().for_each(|mut on| on.state.make_way_for_node(size));
            return Answer::Forward;
        }
        let known = self.pool_devices.lock().get(&pool).copied();
        let ordinal = match known.map_or_else(|| self.locate_pool(pool, stream), Ok) {
            Ok(ordinal) => ordinal,
            Err(error) => return Answer::Refused(error.code),
        };
        self.pool_devices.lock().insert(pool, ordinal);
        let Some(Ok(device)) = ordinal.map(|ordinal| self.device_numbered(ordinal)) else { return Answer::Forward };
        let mut state = device.lock();
        state.arena.watch_driver_pool(pool);
        let provided = state.provide_from_driver(size, DriverHeap::Pool(Some(pool)), from_driver);
        state.conclude(provided, size, None)
    }

    /// Asking makes the pool grow, most likely on the stream's device.
    fn locate_pool(&self, pool: Pool, stream: Stream) -> DriverResult<Option<Ordinal>> {
        if let Some(mut on) = self.enter(stream) {
            let requester = Requester::Hook { queue: None, graph: None };
            let _ = on.state.persist(requester, |state, claim| state.arena.admit(POOL_GROWTH, None, claim));
        }
        self.driver.pool_device(pool, stream)
    }

    /// Call after anything that may change which pool `cuMemAllocAsync` draws on.
    pub fn note_current_pools(&self) {
        self.devices_in_use().for_each(|device| device.lock().note_current_pool());
    }

    pub fn destroy_pool(&self, pool: Pool, destroy: impl FnOnce() -> Code) -> Code {
        // While any of its blocks lives, it would keep its cache out of sight.
        if self.pool_devices.lock().remove(&pool).flatten().is_some() {
            let _ = self.driver.relaxed(|| self.driver.trim_pool(pool, 0));
        }
        for device in self.devices_in_use().filter(|device| device.default_pool() != Some(pool)) {
            device.lock().arena.forget_driver_pool(pool);
        }
        let code = destroy();
        self.note_current_pools();
        code
    }
}

impl Locked<'_> {
    pub fn note_current_pool(&mut self) {
        let (device, ask) = (self.device, || self.device.driver.current_pool(self.device.ordinal));
        self.chosen_pool = twice(ask).ok().filter(|pool| Some(*pool) != device.default_pool());
    }

    #[cold]
    pub fn provide_from_driver(&mut self, size: usize, heap: DriverHeap, from_driver: FromDriver) -> Provided {
        let (charge, context, pool) = self.terms_for(size, heap)?;
        match self.charge_for(charge, pool, from_driver) {
            Err(Failure::NoRoom) => self.overcommit(size, heap, from_driver),
            charged => Ok((charged?, Source::Driver(charge, context))),
        }
    }

    /// What a block is charged, and the context or the pool that it belongs to.
    fn terms_for(&self, size: usize, heap: DriverHeap) -> Result<(usize, Option<Context>, Option<Pool>), Failure> {
        let (context, pool, rounding) = match heap {
            DriverHeap::Plain(context) if size > LARGEST_SMALL_BLOCK => (Some(context), None, self.arena.small_page()),
            DriverHeap::Plain(context) => (Some(context), None, ALIGNMENT),
            DriverHeap::Pool(pool) => (None, pool, ALIGNMENT),
        };
        Ok((size.checked_next_multiple_of(rounding).ok_or(Failure::NoRoom)?, context, pool))
    }

    /// The driver has the last word on a full device: on Windows and WSL it goes on, by moving something to the host.
    /// On unified memory it would go on until the system killed the process.
    #[cold]
    pub fn overcommit(&mut self, size: usize, heap: DriverHeap, from_driver: FromDriver) -> Provided {
        let ((charge, context, _), ledger) = (self.terms_for(size, heap)?, &self.arena.ledger);
        // With a large page to spare, it is the device and not the cap that has no room.
        let needed = charge.saturating_add(ledger.held() + self.arena.large_page());
        if self.arena.is_unified
            || self.device.spills
            || needed > ledger.limits.cap.unwrap_or(isize::MAX.cast_unsigned())
        {
            return Err(Failure::NoRoom);
        }
        let address = self.device.driver.relaxed(from_driver).or(Err(Failure::NoRoom))?;
        self.arena.ledger.charge(charge, Instant::now());
        self.counters.driver_bytes += charge;
        self.settle_shortfall(Requester::Hook { queue: None, graph: None });
        Ok((address, Source::Driver(charge, context)))
    }

    /// Makes room for `bytes`, and has the driver provide them.
    pub fn charge_for(&mut self, bytes: usize, pool: Option<Pool>, from_driver: FromDriver) -> Result<usize, Failure> {
        if bytes > self.arena.ledger.budget() {
            return Err(Failure::NoRoom);
        }
        self.persist(Requester::Hook { queue: None, graph: None }, |State { arena, counters, .. }, claim| {
            arena.admit(bytes, pool, claim)?;
            let provided = from_driver().map_err(|error| match error.code {
                Code::OUT_OF_MEMORY => {
                    arena.release_pool();
                    match bytes.saturating_add_signed(-arena.room().hard) {
                        // A pool can have a limit of its own, which no eviction would lift.
                        0 if pool.is_some() && arena.ledger.room().hard > (2 * bytes + POOL_GROWTH).cast_signed() => {
                            Need::Driver(error)
                        }
                        required => arena.lack(required.max(1), bytes.max(required), claim),
                    }
                }
                _ => Need::Driver(error),
            })?;
            arena.ledger.charge(bytes, Instant::now());
            counters.driver_bytes += bytes;
            // The pool may have grown although it had the bytes.
            let _ = pool.map(|_| arena.trim_driver_pools(0, None, Claim { can_wait: false, ..claim }));
            Ok(provided)
        })
    }

    pub fn refund(&mut self, bytes: usize) {
        self.arena.ledger.credit(bytes, Instant::now());
        self.counters.driver_bytes -= bytes;
    }
}
