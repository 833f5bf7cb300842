//! A buffer that grows in place and is never evicted.

use std::ops::Range;

use crate::arena::{Arena, Claim, Marks, Need, PageId, Usage};

pub struct Scratch {
    addresses: Range<usize>,
    capacity: usize,
    backed: usize,
    pages: Vec<PageId>,
}

impl Scratch {
    /// Takes addresses for `capacity` bytes, and no memory.
    pub fn new(arena: &mut Arena, capacity: usize) -> Result<Self, Need> {
        let size = capacity.next_multiple_of(arena.small_page());
        Ok(Self { addresses: arena.take_addresses(size, size)?, capacity, backed: 0, pages: Vec::new() })
    }

    pub fn base(&self) -> usize {
        self.addresses.start
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn backed(&self) -> usize {
        self.backed
    }

    /// Backs the first `size` bytes, which must be within the capacity.
    pub fn grow(&mut self, arena: &mut Arena, size: usize, claim: Claim) -> Result<(), Need> {
        let size = size.next_multiple_of(arena.small_page());
        if size > self.backed {
            let range = self.base() + self.backed..self.base() + size;
            self.pages.extend(arena.back_evenly(range, arena.large_page(), Usage::Fixed, claim)?);
            self.backed = size;
        }
        Ok(())
    }

    /// Gives everything back. The result is the work that must end before the memory is really free.
    pub fn destroy(self, arena: &mut Arena) -> Marks {
        let mut last_use = Marks::default();
        if !self.pages.is_empty() {
            last_use = arena.mark_device();
            arena.unback(self.addresses.start, self.pages, &last_use);
        }
        arena.put_addresses(self.addresses);
        last_use
    }
}
