//! The pages that a program makes itself with `cuMemCreate`. Each counts until its last reference and mapping go.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::allocate::FromDriver;
use super::{Answer, Runtime};
use crate::driver::{Code, DriverResult, MemoryHandle, Ordinal};

struct Page {
    device: usize,
    size: usize,
    references: usize,
    mappings: usize,
}

#[derive(Default)]
pub(super) struct ProgramPages {
    all: Slab<Page>,
    /// A released handle's number can come back while its memory is still mapped.
    by_handle: FxHashMap<MemoryHandle, usize>,
    by_address: BTreeMap<usize, usize>,
}

impl ProgramPages {
    fn remove_if_unused(&mut self, id: usize) -> Option<Page> {
        (self.all[id].references + self.all[id].mappings == 0).then(|| self.all.remove(id))
    }
}

// The lock is held across each driver call, so that no other thread is given the same handle or address meanwhile.
impl Runtime {
    /// `from_driver` gives the handle's number.
    pub fn create_page(&self, ordinal: Ordinal, size: usize, from_driver: FromDriver) -> Answer<MemoryHandle> {
        let Ok(device) = self.device_numbered(ordinal) else { return Answer::Forward };
        let mut state = device.lock();
        // Nothing is evicted for a size that the driver will refuse.
        let is_valid = |granularity: usize| size > 0 && size.is_multiple_of(granularity);
        if size > state.arena.ledger.total || !self.driver.granularity(ordinal).map_or(true, is_valid) {
            return Answer::Forward;
        }
        let handle = match state.charge_for(size, None, from_driver) {
            Ok(number) => MemoryHandle(number),
            Err(failure) => return Answer::Refused(state.refuse(failure, size, None)),
        };
        state.counters.driver_allocations += 1;
        drop(state);
        let mut pages = self.program_pages.lock();
        let id = pages.all.insert(Page { device: device.index, size, references: 1, mappings: 0 });
        pages.by_handle.insert(handle, id);
        Answer::Served(handle)
    }

    pub fn map_page(&self, address: usize, handle: MemoryHandle, map: impl FnOnce() -> Code) -> Code {
        let mut pages = self.program_pages.lock();
        let code = map();
        if let Some(&id) = pages.by_handle.get(&handle).filter(|_| code.succeeded()) {
            pages.all[id].mappings += 1;
            pages.by_address.insert(address, id);
        }
        code
    }

    pub fn retain_page(
        &self,
        address: usize,
        retain: impl FnOnce() -> DriverResult<MemoryHandle>,
    ) -> Answer<MemoryHandle> {
        // The driver refuses it for the memory that vramp stands in for.
        if self.lock_owner(address).is_some() {
            return Answer::Refused(Code::INVALID_VALUE);
        }
        let pages = &mut *self.program_pages.lock();
        let handle = match retain() {
            Ok(handle) => handle,
            Err(error) => return Answer::Refused(error.code),
        };
        let mapping = pages.by_address.range(..=address).next_back();
        if let Some((_, &id)) = mapping.filter(|(start, id)| address - **start < pages.all[**id].size) {
            pages.all[id].references += 1;
            pages.by_handle.insert(handle, id);
        }
        Answer::Served(handle)
    }

    pub fn unmap_pages(&self, address: usize, size: usize, unmap: impl FnOnce() -> Code) -> Code {
        self.let_go(unmap, |pages| {
            let unmapped: Vec<_> =
                pages.by_address.extract_if(address..address.saturating_add(size), |_, _| true).collect();
            let drop_mapping = |(_, id): (usize, usize)| {
                pages.all[id].mappings -= 1;
                pages.remove_if_unused(id)
            };
            unmapped.into_iter().filter_map(drop_mapping).collect()
        })
    }

    pub fn release_page(&self, handle: MemoryHandle, release: impl FnOnce() -> Code) -> Code {
        self.let_go(release, |pages| {
            let Some(&id) = pages.by_handle.get(&handle) else { return Vec::new() };
            pages.all[id].references -= 1;
            if pages.all[id].references == 0 {
                pages.by_handle.remove(&handle);
            }
            pages.remove_if_unused(id).into_iter().collect()
        })
    }

    fn let_go(&self, call: impl FnOnce() -> Code, update: impl FnOnce(&mut ProgramPages) -> Vec<Page>) -> Code {
        let mut pages = self.program_pages.lock();
        let code = call();
        let gone = if code.succeeded() { update(&mut pages) } else { Vec::new() };
        drop(pages);
        for (page, device) in gone.iter().filter_map(|page| Some((page, self.device_at(page.device)?))) {
            let mut state = device.lock();
            state.refund(page.size);
            state.counters.frees += 1;
        }
        code
    }
}
