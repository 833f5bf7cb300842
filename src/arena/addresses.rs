//! Address space, reserved from the driver in a few large pieces and recycled.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::driver::{Driver, DriverResult};
use crate::size::GIB;

const PREFERRED_PIECE: usize = 256 * GIB;

pub struct AddressSpace {
    driver: &'static Driver,
    alignment: usize,
    /// Reservations by start. A range never spans two, even when they touch.
    pieces: BTreeMap<usize, usize>,
    free_by_start: BTreeMap<usize, usize>,
    free_by_size: BTreeSet<(usize, usize)>,
    /// The driver has refused a piece.
    scarce: bool,
}

impl AddressSpace {
    pub fn new(driver: &'static Driver, alignment: usize) -> Self {
        let (pieces, free_by_start) = (BTreeMap::new(), BTreeMap::new());
        Self { driver, alignment, pieces, free_by_start, free_by_size: BTreeSet::new(), scarce: false }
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
        let &(available, start) = self.free_by_size.range((size, 0)..).next()?;
        self.remove(start, available);
        if available > size {
            self.insert(start + size, available - size);
        }
        Some(start..start + size)
    }

    /// Reserves a piece of at least `size` bytes, asking for less each time the driver refuses.
    pub fn extend(&mut self, size: usize) -> DriverResult {
        let mut piece = size.max(PREFERRED_PIECE);
        loop {
            match self.driver.reserve_addresses(piece, self.alignment) {
                Ok(start) => {
                    self.scarce |= piece < PREFERRED_PIECE;
                    self.pieces.insert(start, piece);
                    self.insert(start, piece);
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
        let is_freed = |start: &usize, size: &mut usize| {
            *size > larger_than
                && self.free_by_start.get(start) == Some(size)
                && self.driver.free_addresses(*start, *size).is_ok()
        };
        let freed: Vec<_> = self.pieces.extract_if(.., is_freed).collect();
        freed.iter().for_each(|(start, size)| self.remove(*start, *size));
        !freed.is_empty()
    }

    pub fn put(&mut self, range: Range<usize>) {
        let Range { mut start, mut end } = range;
        if !self.pieces.contains_key(&end)
            && let Some(&size) = self.free_by_start.get(&end)
        {
            self.remove(end, size);
            end += size;
        }
        if !self.pieces.contains_key(&start)
            && let Some((&before, &size)) = self.free_by_start.range(..start).next_back()
            && before + size == start
        {
            self.remove(before, size);
            start = before;
        }
        self.insert(start, end - start);
    }

    fn insert(&mut self, start: usize, size: usize) {
        self.free_by_start.insert(start, size);
        self.free_by_size.insert((size, start));
    }

    fn remove(&mut self, start: usize, size: usize) {
        self.free_by_start.remove(&start);
        self.free_by_size.remove(&(size, start));
    }
}
