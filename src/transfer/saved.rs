//! The host's copy of a sleeping device's pages.

use std::ops::Range;
use std::sync::{Arc, mpsc};

use super::Transfers;
use super::host_buffer::{no_host_memory, reserve};
use super::locks::{Demand, Kind, Registration};
use crate::driver::{Context, DriverResult, SharedMemory, Stream, twice};
use crate::error::Result;
use crate::host_budget::{HostCharge, HostUse};
use crate::size::MIB;

/// It is page-locked this much at a time.
const PIECE: usize = 32 * MIB;

/// A page's bytes: one of its addresses, and where they are saved.
pub struct Saved {
    pub addresses: Range<usize>,
    pub offset: usize,
}

/// What keeps a piece on the host's books.
enum Held {
    Locked(Arc<Registration>),
    /// It is only slower.
    Pageable {
        _charge: HostCharge,
    },
}

struct Piece {
    memory: SharedMemory,
    held: Held,
}

/// Dropping it unlocks it, which waits for the whole device.
#[derive(Default)]
pub struct SavedPages(Vec<Piece>);

impl SavedPages {
    /// Keeps the pieces that hold anything below `end`.
    pub fn truncate(&mut self, end: usize) {
        self.0.truncate(end.div_ceil(PIECE));
    }
}

impl Transfers {
    fn lock_piece(&self, memory: &SharedMemory, context: Context) -> Option<Held> {
        self.locker.locks.register(memory.range(), Kind::Own, Demand { context, repeated: true }).map(Held::Locked)
    }

    /// Has the workers give new pieces their pages, and gives `take` each as it is ready, so that it can be locked and
    /// copied into meanwhile.
    fn filling<T>(
        &self,
        fresh: Vec<SharedMemory>,
        take: impl FnOnce(&mut dyn Iterator<Item = Result<SharedMemory>>) -> T,
    ) -> T {
        let fill = |memory: SharedMemory| memory.touch().map(|()| memory).map_err(no_host_memory);
        let Some(pool) = (fresh.len() > 1).then(|| self.staging.workers.pool()).flatten() else {
            return take(&mut fresh.into_iter().map(fill));
        };
        let (sender, receiver) = mpsc::channel();
        pool.in_place_scope(|scope| {
            for (sender, memory) in std::iter::repeat(sender).zip(fresh) {
                scope.spawn(move |_| _ = sender.send(fill(memory)));
            }
            take(&mut receiver.into_iter())
        })
    }

    /// Copies the pages to their offsets, which must ascend, and makes room there. The device must be idle.
    pub fn save(&self, store: &mut SavedPages, context: Context, pages: &[Saved]) -> Result<()> {
        for piece in store.0.iter_mut().filter(|piece| matches!(&piece.held, Held::Locked(lock) if !lock.is_live())) {
            self.lock_piece(&piece.memory, context).into_iter().for_each(|locked| piece.held = locked);
        }
        let end = pages.last().map_or(0, |page| page.offset + page.addresses.len());
        let missing = end.div_ceil(PIECE).saturating_sub(store.0.len());
        // All or nothing, since locking some of it in vain would take seconds.
        self.charge_before_files(missing * PIECE)?;
        let pageable =
            || self.locker.locks.host.charge(PIECE, HostUse::Private).map(|_charge| Held::Pageable { _charge });
        // All at once, since a new mapping would wait for every worker and for the driver.
        let reserved = (0..missing).map(|_| reserve(PIECE)).collect::<Result<_>>()?;
        self.filling(reserved, |fresh| {
            self.on_own_stream(context, |stream| {
                for (piece, offsets, address) in pages.iter().flat_map(parts) {
                    for memory in (&mut *fresh).take((piece + 1).saturating_sub(store.0.len())) {
                        let memory = memory?;
                        let held = self.lock_piece(&memory, context).map_or_else(pageable, Ok)?;
                        store.0.push(Piece { held, memory });
                    }
                    self.driver.queue_download_to(&store.0[piece].memory, offsets, address, stream)?;
                }
                Ok(())
            })
        })?
    }

    pub fn restore(&self, store: &SavedPages, page: &Saved, stream: Stream) -> DriverResult {
        parts(page).try_for_each(|(piece, offsets, address)| {
            self.driver.queue_upload(address, &store.0[piece].memory.range().slice(offsets), stream)
        })
    }

    /// Waits for whatever `queue` has queued.
    pub fn on_own_stream<T>(&self, context: Context, queue: impl FnOnce(Stream) -> T) -> DriverResult<T> {
        let driver = self.driver;
        let run = || {
            let stream = driver.create_stream()?;
            let queued = queue(stream);
            let done = twice(|| driver.finish(stream));
            let _ = twice(|| driver.destroy_stream(stream));
            done.map(|()| queued)
        };
        driver.within(context, || driver.relaxed(run))
    }
}

/// For each part of a page: a piece's number, the offsets within it, and their address on the device.
fn parts(Saved { addresses, offset }: &Saved) -> impl Iterator<Item = (usize, Range<usize>, usize)> {
    let end = offset + addresses.len();
    (offset / PIECE..end.div_ceil(PIECE)).map(move |piece| {
        let (start, from) = (piece * PIECE, (piece * PIECE).max(*offset));
        (piece, from - start..end.min(start + PIECE) - start, addresses.start + (from - offset))
    })
}
