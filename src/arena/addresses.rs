//! Address space, reserved from the driver in a few large pieces and recycled.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Holes;
use crate::driver::{Driver, DriverResult};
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
}

impl AddressSpace {
    pub fn new(driver: &'static Driver, alignment: usize) -> Self {
        Self { driver, alignment, pieces: BTreeMap::new(), free: Holes::default(), scarce: false }
    }

    pub fn reserved(&self) -> usize {
        self.pieces.values().sum()
    }

    /// How much one taker may hold for future growth.
    pub fn most_to_spare(&self) -> usize {
        if self.scarce { (self.reserved() / 8).next_multiple_of(self.alignment) } else { usize::MAX }
    }

    pub fn contains(&self, address: usize) -> bool {
        self.pieces.range(..=address).next_back().is_some_and(|(start, size)| address - start < *size)
    }

    /// Takes `size` bytes, a multiple of the alignment, from what is already reserved.
    pub fn take(&mut self, size: usize) -> Option<Range<usize>> {
        self.free.take(size, self.alignment)
    }

    /// Reserves a piece of at least `size` bytes, asking for less each time the driver refuses.
    pub fn extend(&mut self, size: usize) -> DriverResult {
        let mut piece = size.max(PREFERRED_PIECE);
        loop {
            match self.driver.reserve_addresses(piece, self.alignment) {
                Ok(start) => {
                    self.scarce |= piece < PREFERRED_PIECE;
                    self.pieces.insert(start, piece);
                    self.put(start..start + piece);
                    return Ok(());
                }
                Err(_) if piece > size => piece = (piece / 2).next_multiple_of(self.alignment).max(size),
                Err(_) if self.free_empty_pieces(PREFERRED_PIECE) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Only as a last resort, since some drivers wear out when addresses come and go. Says whether any went.
    pub fn free_empty_pieces(&mut self, larger_than: usize) -> bool {
        let large =
            self.pieces.iter().filter(|(_, size)| **size > larger_than).map(|(start, size)| *start..start + size);
        let count = self.pieces.len();
        for piece in large.collect::<Vec<_>>() {
            if self.free.take_exactly(piece.clone()) {
                match self.driver.free_addresses(piece.start, piece.len()) {
                    Ok(()) => drop(self.pieces.remove(&piece.start)),
                    Err(_) => self.put(piece),
                }
            }
        }
        self.pieces.len() < count
    }

    pub fn put(&mut self, range: Range<usize>) {
        self.free.put(range, |address| self.pieces.contains_key(&address));
    }
}
