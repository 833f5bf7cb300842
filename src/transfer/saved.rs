//! The host's copy of a sleeping device's pages.

use std::ops::Range;
use std::sync::Arc;

use super::Transfers;
use super::host_buffer::{populate, reserve};
use super::locks::{Demand, Kind, Registration};
use crate::driver::{Context, SharedMemory, Stream, twice};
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

impl Saved {
    /// The offset after the last of them.
    pub fn end_of(pages: &[Self]) -> usize {
        pages.iter().map(|page| page.offset + page.addresses.len()).max().unwrap_or(0)
    }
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

impl Transfers {
    fn lock_piece(&self, memory: &SharedMemory, context: Context) -> Option<Held> {
        self.locker.locks.register(memory.range(), Kind::Own, Demand { context, repeated: true }).map(Held::Locked)
    }

    /// Memory for the pieces that the store lacks. It is not yet on the books.
    fn fresh_pieces(&self, missing: usize) -> Result<Vec<SharedMemory>> {
        // All or nothing, since locking some of it in vain would take seconds.
        self.charge_before_files(missing * PIECE)?;
        let fresh = (0..missing).map(|_| reserve(PIECE)).collect::<Result<Vec<_>>>()?;
        self.share_out(fresh.iter().map(|memory| move || populate(memory, 0..PIECE)))?;
        Ok(fresh)
    }

    /// Copies the pages to their offsets, and makes room there. The device must be idle.
    pub fn save(&self, store: &mut SavedPages, context: Context, pages: &[Saved]) -> Result<()> {
        for piece in store.0.iter_mut().filter(|piece| matches!(&piece.held, Held::Locked(lock) if !lock.is_live())) {
            self.lock_piece(&piece.memory, context).into_iter().for_each(|locked| piece.held = locked);
        }
        let mut fresh = self.fresh_pieces(Saved::end_of(pages).div_ceil(PIECE).saturating_sub(store.0.len()))?;
        let pageable =
            || self.locker.locks.host.charge(PIECE, HostUse::Private).map(|_charge| Held::Pageable { _charge });
        self.on_own_stream(context, |stream| {
            for (piece, offsets, address) in pages.iter().flat_map(parts) {
                // Each piece is locked while those before it are being filled.
                while let Some(memory) = fresh.pop_if(|_| store.0.len() <= piece) {
                    store.0.push(Piece { held: self.lock_piece(&memory, context).map_or_else(pageable, Ok)?, memory });
                }
                self.driver.queue_download_to(&store.0[piece].memory, offsets, address, stream)?;
            }
            Ok(())
        })
    }

    pub fn restore(&self, store: &SavedPages, context: Context, pages: &[Saved]) -> Result<()> {
        self.on_own_stream(context, |stream| {
            for (piece, offsets, address) in pages.iter().flat_map(parts) {
                self.driver.queue_upload(address, &store.0[piece].memory.range().slice(offsets), stream)?;
            }
            Ok(())
        })
    }

    /// Waits for whatever `queue` has queued, even if it fails.
    fn on_own_stream(&self, context: Context, queue: impl FnOnce(Stream) -> Result<()>) -> Result<()> {
        let driver = self.driver;
        let run = || {
            let stream = driver.create_stream()?;
            let queued = queue(stream);
            let done = twice(|| driver.finish(stream));
            let _ = twice(|| driver.destroy_stream(stream));
            done.map(|()| queued)
        };
        driver.within(context, || driver.relaxed(run))?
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
