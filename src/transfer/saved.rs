//! The host's copy of a sleeping device's pages.

use std::ops::Range;

use super::{HostBuffer, Transfers};
use crate::arena::{HostBudget, Saved};
use crate::driver::{Context, DriverResult, Stream, twice};
use crate::error::Result;
use crate::size::MIB;

/// It is page-locked this much at a time.
const PIECE: usize = 32 * MIB;

pub struct SavedPages(HostBuffer);

impl SavedPages {
    pub fn new(host: &HostBudget, capacity: usize) -> Result<Self> {
        HostBuffer::new(host, capacity.next_multiple_of(PIECE), 0).map(Self)
    }

    pub fn size(&self) -> usize {
        self.0.size
    }
}

impl Transfers {
    /// Copies the pages to their offsets, after making room there. The device must be idle.
    pub fn save(&self, store: &mut SavedPages, context: Context, pages: &[Saved]) -> Result<()> {
        let (old, end) = (store.size(), Saved::end_of(pages));
        if end > old {
            self.resize(&mut store.0, end.next_multiple_of(PIECE))?;
            // What cannot be locked is only slower.
            (old..end).step_by(PIECE).for_each(|offset| _ = self.lock_part(&mut store.0, context, offset, PIECE));
        }
        let memory = &store.0.memory;
        self.copy_all(context, pages, |offsets, address, stream| {
            self.driver.queue_download_to(memory, offsets, address, stream)
        })
    }

    pub fn restore(&self, store: &SavedPages, context: Context, pages: &[Saved]) -> Result<()> {
        let memory = store.0.memory.range();
        self.copy_all(context, pages, |offsets, address, stream| {
            self.driver.queue_upload(address, &memory.slice(offsets), stream)
        })
    }

    /// Unlocks it, which waits for the whole device.
    pub fn discard(&self, mut store: SavedPages) {
        let _ = self.resize(&mut store.0, 0);
    }

    fn copy_all(
        &self,
        context: Context,
        pages: &[Saved],
        copy: impl Fn(Range<usize>, usize, Stream) -> DriverResult,
    ) -> Result<()> {
        let driver = self.driver;
        let copy_page = |Saved { addresses, offset }: &Saved, stream| {
            let (mut at, end) = (*offset, offset + addresses.len());
            while at < end {
                let until = end.min((at + 1).next_multiple_of(PIECE));
                copy(at..until, addresses.start + (at - offset), stream)?;
                at = until;
            }
            Ok(())
        };
        let run = || {
            let stream = driver.create_own_stream()?;
            let queued = pages.iter().try_for_each(|page| copy_page(page, stream));
            let done = twice(|| driver.wait_for_stream(stream));
            let _ = twice(|| driver.destroy_own_stream(stream));
            queued.and(done)
        };
        Ok(driver.within(context, || driver.relaxed(run))?)
    }
}
