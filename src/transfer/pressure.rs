//! What files do when host memory is short: they give up their locks, and stay out of the page cache.

use std::ops::Range;
use std::sync::Weak;
use std::time::Instant;

use super::piece::Piece;
use super::{Source, Transfers};
use crate::error::Result;
use crate::host_budget::{HostCharge, HostShortage, HostUse};

impl Transfers {
    fn open_files(&self) -> Vec<Source> {
        self.files.lock().values().filter_map(Weak::upgrade).map(Source::whole).collect()
    }

    /// How many of the bytes that are read in every pass can stay in RAM. The locked ones always do.
    fn cacheable(&self, repeated_bytes: usize) -> usize {
        let host = &self.locker.locks.host;
        match repeated_bytes {
            _ if host.is_unified() => 0,
            bytes if bytes <= host.reading().room() => bytes,
            bytes => bytes.min(host.limit()),
        }
    }

    /// Files that are read round and round and do not all fit would each push the next out of the cache.
    pub(super) fn reading_through_the_cache(
        &self,
        (source, piece): (&Source, &Piece),
        offsets: Range<usize>,
        repeated: bool,
        read: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Some(file) = source.file() else { return read() };
        let start = Instant::now();
        read()?;
        let all_files = || {
            self.files
                .lock()
                .iter()
                .filter(|(_, file)| file.strong_count() > 0)
                .map(|((_, version), _)| version.len())
                .sum()
        };
        let host = &self.locker.locks.host;
        if host.is_unified() || (repeated && host.reading().room() < all_files()) {
            self.uncached.lock().add(offsets.len(), start.elapsed());
            file.forget_cached(offsets, piece.offsets.clone());
        }
        Ok(())
    }

    pub fn uncached_bytes(&self) -> usize {
        self.uncached.lock().bytes
    }

    /// Of the file bytes that a pass reads: how many come from storage, and how many seconds that takes.
    pub fn storage_share(&self, repeated_bytes: usize) -> (usize, f64) {
        let share = repeated_bytes - self.cacheable(repeated_bytes);
        (share, share as f64 / self.uncached.lock().storage_speed())
    }

    /// Books memory of vramp's own, for which files give up their locks.
    pub(super) fn charge_before_files(&self, bytes: usize) -> Result<HostCharge, HostShortage> {
        let charge = || self.locker.locks.host.charge(bytes, HostUse::Private);
        charge().or_else(|_| {
            self.unlock_files(bytes);
            charge()
        })
    }

    /// Unlocks files until `wanted` more bytes fit in the host budget. That waits for the whole device.
    pub fn unlock_files(&self, wanted: usize) {
        let host = &self.locker.locks.host;
        let is_short = || host.held().saturating_add(wanted) > host.limit();
        // Unlocking is put off during a capture, so every piece would seem to be needed.
        if self.locker.locks.is_capturing() {
            return;
        }
        for file in self.open_files() {
            file.pieces().iter().rev().take_while(|_| is_short()).for_each(|piece| piece.unlock());
        }
    }
}
