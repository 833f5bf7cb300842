//! What a pointer query should say of an address in the arena.

use std::ops::Range;

use super::Runtime;
use super::allocations::{Labels, Source};
use super::device::Locked;
use crate::driver::{Code, Context, DriverError, Ordinal, Pool};
use crate::heap::PlainBlock;
use crate::os;

pub enum Pointer {
    /// The driver knows best.
    Foreign,
    /// It may be mapped, but nothing is allocated there.
    Dead,
    Live(PointerFacts),
}

pub struct PointerFacts {
    pub range: Range<usize>,
    pub kind: PointerKind,
    pub device: Ordinal,
    pub sync_memops: bool,
}

#[derive(Clone, Copy)]
pub enum PointerKind {
    Plain {
        buffer_id: usize,
        context: Context,
        exportable: bool,
    },
    Pooled {
        buffer_id: usize,
        pool: Pool,
    },
    /// A region, a model or a scratch buffer, which is device memory whether or not it has a page now.
    Fixed,
}

impl Runtime {
    pub fn describe(&self, address: usize) -> Pointer {
        let owner = self.lock_owner(address);
        owner.map_or(Pointer::Foreign, |mut state| state.facts(address).map_or(Pointer::Dead, Pointer::Live))
    }

    /// CUDA refuses the flag on mapped memory, so every context that reaches the memory gets it, for all its copies.
    /// HIP has no such contexts, and is asked by `forward`.
    pub fn set_sync_memops(&self, address: usize, value: bool, forward: impl FnOnce() -> Code) -> Code {
        let Some(mut state) = self.lock_owner(address) else { return forward() };
        let code = if self.driver.is_hip() {
            forward()
        } else {
            let mut contexts =
                state.arena.contexts_with_access().chain(self.driver.current_context()).filter(|_| value);
            let set = contexts.try_for_each(|context| self.driver.synchronise_copies_in(context));
            set.map_or_else(refuse_sync_memops, |()| Code::SUCCESS)
        };
        if let Some((_, labels, _)) = state.allocations.around(address).filter(|_| code.succeeded()) {
            labels.sync_memops = value;
        }
        code
    }
}

fn refuse_sync_memops(error: DriverError) -> Code {
    os::tell_user_once!("SYNC_MEMOPS needs a driver for CUDA 12.1 or later, or --mode count: {error}");
    error.code
}

impl Locked<'_> {
    fn facts(&mut self, address: usize) -> Option<PointerFacts> {
        let device = self.device.ordinal;
        let regions = self.regions.iter().map(|region| (region.base(), region.size()));
        let models = self.models.iter().map(|model| (model.addresses().start, model.addresses().len()));
        let mut fixed =
            regions.chain(models).chain(self.scratch.values().map(|scratch| (scratch.base(), scratch.capacity())));
        if let Some((base, size)) = fixed.find(|(base, size)| (*base..base + size).contains(&address)) {
            return Some(PointerFacts {
                range: base..base + size,
                kind: PointerKind::Fixed,
                device,
                sync_memops: false,
            });
        }
        drop(fixed);
        if let Some(facts) = self.sharing.import_facts(address, device) {
            return Some(facts);
        }
        let (start, &mut Labels { buffer_id, sync_memops }, allocation) = self.allocations.around(address)?;
        let kind = match allocation.source {
            Source::Plain(block, context) => PointerKind::Plain {
                buffer_id,
                context,
                exportable: self.arena.can_export() && !matches!(block, PlainBlock::Spilled(_)),
            },
            _ => PointerKind::Pooled { buffer_id, pool: self.device.default_pool().unwrap_or_default() },
        };
        Some(PointerFacts { range: start..start + allocation.size, kind, device, sync_memops })
    }
}
