//! Every allocation that is not VMM: the table of them, plain allocation, and both frees.

use std::collections::{BTreeMap, BTreeSet};

use super::bytes::ipc::Import;
use super::bytes::{AddressRange, page_size};
use super::slab::Slab;
use super::span::Backing;
use crate::api::types::Ptr;
use crate::error::{INVALID_VALUE, OUT_OF_MEMORY, Result, ensure};
use crate::exec::graph::GraphMemory;
use crate::exec::work::Work;
use crate::state::{Call, Id, Sim, new_id};

const ALIGNMENT: usize = 512;
/// Addresses for all allocations together. One mapping holds them, since the kernel allows too few for one each.
const WINDOW_SIZE: usize = 2 << 40;

#[derive(Default)]
pub struct Linear {
    pub allocations: BTreeMap<usize, Allocation>,
    /// Pool blocks whose free is still queued, which that queue may reuse: (queue, pool, size, address).
    reusable: BTreeSet<(Id, Id, usize, usize)>,
    /// The addresses of opened IPC handles, by exporting process and buffer id.
    pub imports: BTreeMap<(u32, Id), usize>,
    window: Option<Window>,
    /// What lies under `cuMemHostAlloc` memory, by address.
    host_blocks: BTreeMap<usize, Vec<u8>>,
}

struct Window {
    addresses: AddressRange,
    slab: Slab,
}

pub struct Allocation {
    pub size: usize,
    pub device: usize,
    /// The context that takes it along when destroyed.
    pub context: Option<Id>,
    pub origin: Origin,
    pub backing: Backing,
    pub buffer_id: Id,
    pub sync_memops: bool,
    /// The queue that holds its free.
    pub freed_in: Option<Id>,
}

pub enum Origin {
    Plain,
    Managed,
    Pool(Id),
    Graph(GraphMemory),
    HostAllocated,
    HostRegistered,
    #[cfg_attr(not(all(target_os = "linux", target_arch = "x86_64")), allow(dead_code))]
    Imported(Import),
}

impl Origin {
    /// Pools keep their own books, and managed memory may oversubscribe the device.
    fn is_charged(&self) -> bool {
        matches!(self, Self::Plain | Self::Graph(_))
    }

    pub fn is_host(&self) -> bool {
        matches!(self, Self::HostAllocated | Self::HostRegistered)
    }
}

impl Allocation {
    pub fn new(size: usize, device: usize, context: Option<Id>, origin: Origin, backing: Backing) -> Self {
        Self { size, device, context, origin, backing, buffer_id: new_id(), sync_memops: false, freed_in: None }
    }

    fn footprint(&self) -> usize {
        self.size.next_multiple_of(ALIGNMENT)
    }
}

pub fn footprint(size: usize) -> Result<usize> {
    size.checked_next_multiple_of(ALIGNMENT).filter(|&size| size <= WINDOW_SIZE).ok_or(OUT_OF_MEMORY)
}

impl Linear {
    pub fn containing(&self, address: usize) -> Option<(usize, &Allocation)> {
        let (&base, allocation) = self.allocations.range(..=address).next_back()?;
        (address - base < allocation.size).then_some((base, allocation))
    }

    pub fn is_page_locked(&self, address: usize) -> bool {
        self.containing(address).is_some_and(|(_, allocation)| allocation.origin.is_host())
    }

    /// Makes an allocation's bytes fresh again.
    pub fn scrub(&self, address: usize) {
        if let Some(allocation) = self.allocations.get(&address)
            && let Backing::Stored(store, offset) = &allocation.backing
        {
            let range = *offset..offset + allocation.footprint();
            store.discard(range.clone(), range);
        }
    }

    /// Revives a block whose free is queued in `queue`. The new buffer id turns that free into nothing.
    /// The size must be the same, because the work ahead of the free is still checked against it.
    pub fn reuse(&mut self, queue: Id, pool: Id, size: usize) -> Option<usize> {
        let key = *self.reusable.range((queue, pool, size, 0)..(queue, pool, size + 1, 0)).next()?;
        self.reusable.remove(&key);
        let allocation = self.allocations.get_mut(&key.3)?;
        (allocation.buffer_id, allocation.sync_memops, allocation.freed_in) = (new_id(), false, None);
        Some(key.3)
    }

    fn place(&mut self, footprint: usize, on_host: bool) -> Result<(usize, Backing)> {
        if on_host {
            let mut block = Vec::<u8>::new();
            block.try_reserve_exact(footprint + page_size()).or(Err(OUT_OF_MEMORY))?;
            let address = block.as_mut_ptr().expose_provenance().next_multiple_of(page_size());
            self.host_blocks.insert(address, block);
            return Ok((address, Backing::Process(address)));
        }
        let window = match &mut self.window {
            Some(window) => window,
            empty => empty.insert(Window::new()?),
        };
        let offset = window.slab.take(footprint, ALIGNMENT)?;
        Ok((window.addresses.start + offset, Backing::Stored(window.slab.store.clone(), offset)))
    }
}

impl Window {
    fn new() -> Result<Self> {
        let slab = Slab::new(WINDOW_SIZE)?;
        let addresses = AddressRange::reserve(WINDOW_SIZE, 2 << 20, 0)?;
        addresses.show(addresses.start, WINDOW_SIZE, &slab.store, 0, true)?;
        Ok(Self { addresses, slab })
    }
}

impl Sim {
    pub fn new_allocation(&mut self, size: usize, device: usize, context: Option<Id>, origin: Origin) -> Result<usize> {
        let footprint = footprint(size)?;
        let charged = if origin.is_charged() { footprint } else { 0 };
        self.charge(device, charged)?;
        let placed = self.linear.place(footprint, origin.is_host());
        let (address, backing) = placed.inspect_err(|_| self.devices[device].refund(charged))?;
        self.linear.allocations.insert(address, Allocation::new(size, device, context, origin, backing));
        Ok(address)
    }

    /// The checks and the work common to the calls that allocate in the current context.
    pub fn allocate_in_context(&mut self, out: Ptr<usize>, size: usize, origin: Origin) -> Result {
        let context = self.owning_context()?;
        out.check()?;
        ensure(size > 0, INVALID_VALUE)?;
        self.refuse_if_unsafe_for_capture()?;
        out.write(self.new_allocation(size, self.contexts[&context].device, Some(context), origin)?)
    }

    pub fn remove_allocation(&mut self, address: usize) {
        let Some(allocation) = self.linear.allocations.remove(&address) else { return };
        let footprint = allocation.footprint();
        match allocation.origin {
            Origin::HostRegistered | Origin::HostAllocated => return drop(self.linear.host_blocks.remove(&address)),
            Origin::Imported(import) => {
                self.linear.imports.remove(&import.key);
                return;
            }
            Origin::Pool(pool) => {
                if let Some(queue) = allocation.freed_in {
                    self.linear.reusable.remove(&(queue, pool, allocation.size, address));
                }
                self.return_to_pool(pool, allocation.size, footprint, allocation.freed_in.is_some());
            }
            origin if origin.is_charged() => self.devices[allocation.device].refund(footprint),
            _ => {}
        }
        if let Some(window) = &mut self.linear.window {
            window.slab.give_back(address - window.addresses.start, footprint);
        }
    }

    /// Does nothing if the address has since passed to another allocation.
    pub fn complete_free(&mut self, address: usize, buffer_id: Id) {
        if self.linear.allocations.get(&address).is_some_and(|allocation| allocation.buffer_id == buffer_id) {
            self.remove_allocation(address);
        }
    }

    pub fn free_allocations_of(&mut self, context: Id) {
        let owned = self.linear.allocations.iter().filter(|(_, allocation)| allocation.context == Some(context));
        for address in owned.map(|(&address, _)| address).collect::<Vec<_>>() {
            self.remove_allocation(address);
        }
    }

    fn freeable(&mut self, address: usize) -> Result<&mut Allocation> {
        let allocation = self.linear.allocations.get_mut(&address).ok_or(INVALID_VALUE)?;
        let is_foreign = allocation.origin.is_host() || matches!(allocation.origin, Origin::Imported(_));
        ensure(allocation.freed_in.is_none() && !is_foreign, INVALID_VALUE)?;
        Ok(allocation)
    }
}

impl Call {
    /// Waits for the context that owns an allocation, if one does, and then removes it.
    pub fn free_when_idle(&mut self, address: usize) -> Result {
        self.refuse_if_unsafe_for_capture()?;
        let Allocation { context, buffer_id, .. } = self.linear.allocations[&address];
        if let Some(context) = context {
            self.finish_context(context)?;
        }
        self.complete_free(address, buffer_id);
        Ok(())
    }
}

pub fn allocate(sim: &mut Sim, out: Ptr<usize>, size: usize) -> Result {
    sim.allocate_in_context(out, size, Origin::Plain)
}

pub fn allocate_pitched(
    sim: &mut Sim,
    out: Ptr<usize>,
    pitch_out: Ptr<usize>,
    width: usize,
    height: usize,
    element_size: u32,
) -> Result {
    pitch_out.check()?;
    ensure(matches!(element_size, 4 | 8 | 16), INVALID_VALUE)?;
    let pitch = footprint(width)?;
    allocate(sim, out, pitch.saturating_mul(height))?;
    pitch_out.write(pitch)
}

pub fn allocate_managed(sim: &mut Sim, out: Ptr<usize>, size: usize, attachment: u32) -> Result {
    ensure(matches!(attachment, 1 | 2), INVALID_VALUE)?;
    sim.allocate_in_context(out, size, Origin::Managed)
}

pub fn free(call: &mut Call, address: usize) -> Result {
    if address == 0 {
        return Ok(());
    }
    if !matches!(call.freeable(address)?.origin, Origin::Graph(_)) {
        return call.free_when_idle(address);
    }
    call.refuse_if_unsafe_for_capture()?;
    let lease = call.claim_graph_memory(address)?;
    call.set_graph_memory_backed(&lease, false);
    drop(lease);
    call.collect_graph_memory();
    Ok(())
}

pub fn free_in_stream(call: &mut Call, address: usize, stream: Id) -> Result {
    let queue = call.queue_of(stream)?;
    if address == 0 {
        return Ok(());
    }
    if call.capture_of(queue)?.is_some() {
        return call.add_free_node(queue, address);
    }
    call.refuse_if_unsafe_for_capture()?;
    let is_idle = call.is_idle(queue);
    let allocation = call.freeable(address)?;
    if matches!(allocation.origin, Origin::Graph(_)) {
        let lease = call.claim_graph_memory(address)?;
        call.enqueue(queue, Work::GraphFree(lease));
    } else if is_idle {
        // Frees alone run early: that is what exposes a use on another stream that was not ordered ahead.
        call.remove_allocation(address);
    } else {
        allocation.freed_in = Some(queue);
        let (buffer_id, size, footprint) = (allocation.buffer_id, allocation.size, allocation.footprint());
        if let Origin::Pool(pool) = allocation.origin {
            call.linear.reusable.insert((queue, pool, size, address));
            call.pool_mut(pool).note_queued_free(size, footprint);
        }
        call.enqueue(queue, Work::Free { address, buffer_id });
    }
    Ok(())
}
