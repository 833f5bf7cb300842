//! One store shared by many allocations, so that they need one descriptor between them.

use std::sync::Arc;

use super::platform::Store;
use super::ranges::FreeRanges;
use crate::error::{OUT_OF_MEMORY, Result};

pub struct Slab {
    pub store: Arc<Store>,
    free: FreeRanges,
}

impl Slab {
    pub fn new(size: usize) -> Result<Self> {
        Ok(Self { store: Arc::new(Store::new(size)?), free: FreeRanges::new(size) })
    }

    pub fn take(&mut self, size: usize, alignment: usize) -> Result<usize> {
        self.free.take(size, alignment).ok_or(OUT_OF_MEMORY)
    }

    pub fn give_back(&mut self, offset: usize, size: usize) {
        let unused = self.free.give_back(offset..offset + size);
        self.store.discard(offset..offset + size, unused);
    }
}
