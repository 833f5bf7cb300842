//! Legacy IPC. The importer opens the exporter's memory file through `/proc`.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use crate::bytes::{AddressRange, Backing, Store, page_size};
use crate::error::{INVALID_CONTEXT, INVALID_HANDLE, INVALID_VALUE, Result, ensure};
use crate::state::{Allocation, Call, Import, Origin, Sim};
use crate::types::{IpcHandle, Ptr};

const MAGIC: usize = usize::from_ne_bytes(*b"vrampsim");
const LAZY_ENABLE_PEER_ACCESS: u32 = 1;

impl Sim {
    fn import_mut(&mut self, address: usize) -> Result<&mut Import> {
        match self.linear.allocations.get_mut(&address) {
            Some(Allocation { origin: Origin::Imported(import), .. }) => Ok(import),
            _ => Err(INVALID_VALUE),
        }
    }
}

pub fn get_handle(sim: &mut Sim, out: Ptr<IpcHandle>, address: usize) -> Result {
    sim.current_context()?;
    let (_, allocation) = sim.linear.containing(address).ok_or(INVALID_VALUE)?;
    let (Origin::Plain, Backing::Stored(store, offset)) = (&allocation.origin, &allocation.backing) else {
        return Err(INVALID_VALUE);
    };
    out.write(IpcHandle {
        magic: MAGIC,
        process: std::process::id(),
        descriptor: store.file.as_raw_fd(),
        offset: *offset,
        size: allocation.size,
        buffer_id: allocation.buffer_id,
        device: allocation.device,
        unused: [0; 2],
    })
}

pub fn open(sim: &mut Sim, out: Ptr<usize>, handle: IpcHandle, flags: u32) -> Result {
    let context = sim.current_context()?;
    out.check()?;
    let IpcHandle { magic, process, descriptor, offset, size, buffer_id, device, .. } = handle;
    ensure(magic == MAGIC && flags <= LAZY_ENABLE_PEER_ACCESS && device < sim.devices.len(), INVALID_VALUE)?;
    ensure(process != std::process::id(), INVALID_CONTEXT)?;
    let key = (process, buffer_id);
    if let Some(&address) = sim.linear.imports.get(&key) {
        sim.import_mut(address)?.opens += 1;
        return out.write(address);
    }

    let path = format!("/proc/{process}/fd/{descriptor}");
    let file = File::options().read(true).write(true).open(path).or(Err(INVALID_HANDLE))?;
    let lead = offset % page_size();
    let view = AddressRange::reserve((lead + size).next_multiple_of(page_size()), page_size(), 0)?;
    let store = Store { file };
    view.show(view.start, view.size, &store, offset - lead, true)?;
    let address = view.start + lead;
    let origin = Origin::Imported(Import { key, opens: 1, _view: view });
    let backing = Backing::Stored(Arc::new(store), offset);
    sim.linear.allocations.insert(address, Allocation::new(size, device, Some(context), origin, backing));
    sim.linear.imports.insert(key, address);
    out.write(address)
}

pub fn close(call: &mut Call, address: usize) -> Result {
    let import = call.import_mut(address)?;
    if import.opens == 1 {
        return call.free_when_idle(address);
    }
    import.opens -= 1;
    Ok(())
}
