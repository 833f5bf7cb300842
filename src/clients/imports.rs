//! Blocks of other processes that this one has mapped.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::driver::Context;
use crate::residency::{ExtentId, Residency};
use crate::timeline::Marks;

pub struct Import {
    /// Tells the exporter's block from every other.
    pub secret: u128,
    pub context: Context,
    pub opens: usize,
    pub size: usize,
    pub buffer_id: usize,
    pub mapped: Range<usize>,
    pub extents: Vec<ExtentId>,
}

impl Import {
    pub fn close(self, residency: &mut Residency, last_use: &Marks) {
        residency.unback(self.mapped.start, self.extents, last_use);
        residency.put_addresses(self.mapped);
    }
}

/// By the address that the program was given.
#[derive(Default)]
pub struct Imports(BTreeMap<usize, Import>);

impl Imports {
    pub fn insert(&mut self, address: usize, import: Import) {
        self.0.insert(address, import);
    }

    pub fn remove(&mut self, address: usize) -> Option<Import> {
        self.0.remove(&address)
    }

    /// The import around an address, after its start.
    pub fn around(&self, address: usize) -> Option<(usize, &Import)> {
        let (&start, import) = self.0.range(..=address).next_back()?;
        (address - start < import.size).then_some((start, import))
    }

    /// Gives the address, if the context has the block open already.
    pub fn open_again(&mut self, secret: u128, context: Context) -> Option<usize> {
        let (address, import) = self.0.iter_mut().find(|(_, held)| (held.secret, held.context) == (secret, context))?;
        import.opens += 1;
        Some(*address)
    }

    pub fn close_all_of(&mut self, residency: &mut Residency, context: Context) {
        let closed = self.0.extract_if(.., |_, import| import.context == context);
        closed.for_each(|(_, import)| import.close(residency, &Marks::default()));
    }
}
