//! Sharing physical allocations between processes as file descriptors.
//!
//! The first export moves an allocation out of the slab into a file of its own, which the kernel then keeps alive
//! for every holder. A trailer after the bytes tells the importer where they are located.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::IntoRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::bytes::{Store, duplicate};
use crate::error::{INVALID_VALUE, NOT_SUPPORTED, Result, ensure};
use crate::state::{Id, Physical, Sim, Vmm};
use crate::types::{AllocationProperties, HANDLE_FILE_DESCRIPTOR, Location, Ptr};

const MAGIC: [u8; 4] = *b"vsim";

/// The magic, then the location's kind and id.
type Trailer = [[u8; 4]; 3];

impl Vmm {
    fn move_to_own_file(&mut self, handle: Id) -> Result {
        let physical = self.physical_mut(handle);
        let Physical { size, offset, properties: AllocationProperties { location, .. }, .. } = *physical;
        let store = Store::new(size)?;
        let trailer: Trailer = [MAGIC, location.kind.to_ne_bytes(), location.id.to_ne_bytes()];
        store.file.write_all_at(trailer.as_flattened(), size as u64)?;
        physical.store.copy_into(offset..offset + size, &store)?;
        (physical.store, physical.offset, physical.has_own_file) = (Arc::new(store), 0, true);
        physical.mapped_at.clone().into_iter().try_for_each(|address| self.refresh_host_view(address))?;
        self.return_to_slab(offset, size);
        Ok(())
    }
}

fn read_trailer(file: &File) -> Option<(usize, Location)> {
    let size = usize::try_from(file.metadata().ok()?.len()).ok()?.checked_sub(size_of::<Trailer>())?;
    let mut trailer = Trailer::default();
    file.read_exact_at(trailer.as_flattened_mut(), size as u64).ok()?;
    let [magic, kind, id] = trailer;
    (magic == MAGIC).then_some((size, Location { kind: u32::from_ne_bytes(kind), id: i32::from_ne_bytes(id) }))
}

pub fn export(sim: &mut Sim, out: Ptr<i32>, handle: Id, kind: u32, flags: u64) -> Result {
    out.check()?;
    let physical = sim.held_physical(handle)?;
    ensure(flags == 0 && kind == HANDLE_FILE_DESCRIPTOR && physical.properties.handle_types == kind, INVALID_VALUE)?;
    if !physical.has_own_file {
        sim.vmm.move_to_own_file(handle)?;
    }
    out.write(sim.vmm.physical[&handle].store.file.try_clone()?.into_raw_fd())
}

pub fn import(sim: &mut Sim, out: Ptr<Id>, descriptor: usize, kind: u32) -> Result {
    out.check()?;
    ensure(kind == HANDLE_FILE_DESCRIPTOR, NOT_SUPPORTED)?;
    let file = duplicate(descriptor.try_into().or(Err(INVALID_VALUE))?)?;
    let (size, location) = read_trailer(&file).ok_or(INVALID_VALUE)?;
    let device = sim.locate(location)?;
    out.write(sim.vmm.add_physical(Physical {
        size,
        properties: AllocationProperties::exportable(location),
        device,
        charged_to: None,
        store: Arc::new(Store { file }),
        offset: 0,
        has_own_file: true,
        references: 1,
        mapped_at: BTreeSet::new(),
        last_home: None,
    }))
}
