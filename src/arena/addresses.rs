//! Address space, reserved from the driver in a few large pieces and recycled.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::holes::Holes;
use crate::driver::{Driver, DriverResult, twice};
use crate::size::GIB;

const PREFERRED_PIECE: usize = 256 * GIB;

pub struct AddressSpace {
    driver: &'static Driver,
    alignment: usize,
    /// Reservations by start. A range never spans two, even when they touch.
    pieces: BTreeMap<usize, usize>,
    free: Holes,
    /// The driver has refused a piece.
    scarce: bool,
    /// The driver keeps released memory until its reservation is freed. So each range gets a piece of its own.
    cycles: bool,
    /// The pieces that may be keeping such memory.
    stale: BTreeSet<usize>,
}

impl AddressSpace {
    pub fn new(driver: &'static Driver, alignment: usize) -> Self {
        Self {
            driver,
            alignment,
            pieces: BTreeMap::new(),
            free: Holes::default(),
            scarce: false,
            cycles: false,
            stale: BTreeSet::new(),
        }
    }

    pub fn cycles(&self) -> bool {
        self.cycles
    }

    pub fn start_cycling(&mut self) {
        self.cycles = true;
        self.free_empty_pieces(0);
    }

    pub fn note_unmapped(&mut self, address: usize) {
        if self.cycles {
            self.stale.extend(self.piece_around(address).map(|piece| piece.start));
        }
    }

    /// Frees each stale piece that has no mapping left, and reserves it again in place.
    pub fn renew(&mut self, is_vacant: impl Fn(&Range<usize>) -> bool) {
        let Self { driver, pieces, stale, alignment, .. } = self;
        stale.retain(|start| {
            let Some(piece) = pieces.get(start).map(|size| *start..start + size) else { return false };
            if !is_vacant(&piece) || driver.free_addresses(piece.start, piece.len()).is_err() {
                return true;
            }
            if let Err(error) = twice(|| driver.reserve_addresses_at(piece.clone(), *alignment)) {
                tracing::error!(%error, "addresses were lost, so nothing can be mapped there again");
                pieces.remove(start);
            }
            false
        });
    }

    fn piece_around(&self, address: usize) -> Option<Range<usize>> {
        let (start, size) = self.pieces.range(..=address).next_back()?;
        Some(*start..start + size).filter(|piece| piece.contains(&address))
    }

    pub fn reserved(&self) -> usize {
        self.pieces.values().sum()
    }

    /// How much one taker may hold for future growth.
    pub fn most_to_spare(&self) -> usize {
        if self.scarce { (self.reserved() / 8).next_multiple_of(self.alignment) } else { usize::MAX }
    }

    pub fn contains(&self, address: usize) -> bool {
        self.piece_around(address).is_some()
    }

    /// Takes `size` bytes, a multiple of the alignment, from what is already reserved.
    pub fn take(&mut self, size: usize) -> Option<Range<usize>> {
        if self.cycles { None } else { self.free.take(size, self.alignment) }
    }

    /// Takes `size` bytes from a new piece, asking for a smaller one each time the driver refuses.
    pub fn extend(&mut self, size: usize) -> DriverResult<Range<usize>> {
        let preferred = if self.cycles { size } else { PREFERRED_PIECE };
        let mut piece = size.max(preferred);
        loop {
            match self.driver.reserve_addresses(piece, self.alignment) {
                Ok(start) => {
                    self.scarce |= piece < preferred;
                    self.pieces.insert(start, piece);
                    self.join(start + size..start + piece);
                    return Ok(start..start + size);
                }
                Err(_) if piece > size => piece = (piece / 2).next_multiple_of(self.alignment).max(size),
                Err(_) if !self.driver.quirks().addresses_wear_out && self.free_empty_pieces(PREFERRED_PIECE) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Only as a last resort, since some drivers wear out when addresses come and go. Says whether any went.
    pub fn free_empty_pieces(&mut self, larger_than: usize) -> bool {
        let large =
            self.pieces.iter().filter(|(_, size)| **size > larger_than).map(|(start, size)| *start..start + size);
        let count = self.pieces.len();
        large.collect::<Vec<_>>().into_iter().for_each(|piece| self.free_if_empty(piece));
        self.pieces.len() < count
    }

    fn free_if_empty(&mut self, piece: Range<usize>) {
        if self.free.take_exactly(piece.clone()) {
            match self.driver.free_addresses(piece.start, piece.len()) {
                Ok(()) => drop(self.pieces.remove(&piece.start)),
                Err(_) => self.join(piece),
            }
        }
    }

    fn join(&mut self, range: Range<usize>) {
        self.free.put(range, |address| self.pieces.contains_key(&address));
    }

    pub fn put(&mut self, range: Range<usize>) {
        let Some(piece) = self.piece_around(range.start) else { return };
        self.join(range);
        if self.cycles {
            self.free_if_empty(piece);
        }
    }
}
