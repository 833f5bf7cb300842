//! Address translation, and who may touch what.

use crate::bytes::{Backing, Span};
use crate::error::{INVALID_VALUE, Result};
use crate::state::{Allocation, Id, Mapping, Origin, Sim};
use crate::types::{ACCESS_NONE, ACCESS_READ_WRITE};

#[derive(Clone, Copy)]
pub enum Accessor {
    /// Asks only that the memory exists.
    Driver,
    /// Memsets stand in for kernels, so their own device needs access.
    Kernel { context: Id, needs: u32 },
    /// The driver routes a copy of its own allocations through any device. A mapping must be open to this one.
    Copy { context: Id, needs: u32 },
}

impl Sim {
    /// The bytes behind a range, if the accessor may touch them all. A range cannot leave a linear allocation.
    pub fn span(&self, address: usize, size: usize, accessor: Accessor) -> Option<Span> {
        let end = address.checked_add(size)?;
        if let Some((base, allocation)) = self.linear.containing(address) {
            let allowed = end <= base + allocation.size && self.may_touch_allocation(allocation, accessor);
            return allowed.then(|| Span::of(allocation.backing.skip(address - base), size));
        }
        let mut span = Span::default();
        let mut at = address;
        while at < end {
            let (base, mapping) = self.vmm.mapping_containing(at)?;
            if !self.may_touch_mapping(mapping, accessor) {
                return None;
            }
            let physical = &self.vmm.physical[&mapping.handle];
            let piece_end = end.min(base + mapping.size);
            span.push(Backing::Stored(physical.store.clone(), physical.offset + at - base), piece_end - at);
            at = piece_end;
        }
        Some(span)
    }

    /// The check that the driver makes when work is submitted.
    pub fn check_known(&mut self, address: usize, size: usize) -> Result {
        if self.span(address, size, Accessor::Driver).is_some() {
            return Ok(());
        }
        Err(self.violation(INVALID_VALUE, format_args!("work submitted for {size} unmapped bytes at {address:#x}")))
    }

    /// What a context's kernels may do with an allocation.
    pub fn access_to(&self, allocation: &Allocation, context: Id) -> u32 {
        let context = &self.contexts[&context];
        let allowed = match allocation.origin {
            Origin::Pool(pool) => return self.pools[&pool].access(context.device),
            Origin::Managed | Origin::HostAllocated | Origin::HostRegistered | Origin::Imported(_) => true,
            Origin::Plain | Origin::Graph(_) => {
                allocation.device == context.device
                    || allocation.context.is_some_and(|owner| context.peers.contains(&owner))
            }
        };
        if allowed { ACCESS_READ_WRITE } else { ACCESS_NONE }
    }

    fn may_touch_allocation(&self, allocation: &Allocation, accessor: Accessor) -> bool {
        let backed = !matches!(&allocation.origin, Origin::Graph(memory) if !memory.backed);
        match accessor {
            Accessor::Driver => true,
            Accessor::Kernel { context, needs } => backed && self.access_to(allocation, context) >= needs,
            Accessor::Copy { .. } => backed,
        }
    }

    fn may_touch_mapping(&self, mapping: &Mapping, accessor: Accessor) -> bool {
        let through = |context: Id| self.contexts.get(&context).map_or(0, |known| mapping.access(Some(known.device)));
        match accessor {
            Accessor::Driver => true,
            Accessor::Kernel { context, needs } | Accessor::Copy { context, needs } => through(context) >= needs,
        }
    }
}
