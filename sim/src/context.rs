//! Contexts, each thread's stack of them, and peer access.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::*;
use crate::state::{Call, Context, Id, Sim, new_id};
use crate::types::Ptr;

const SYNC_MEMOPS: u32 = 0x80;

impl Sim {
    pub fn current_context(&mut self) -> Result<Id> {
        let context = *self.thread().contexts.last().ok_or(INVALID_CONTEXT)?;
        ensure(self.contexts.contains_key(&context), CONTEXT_IS_DESTROYED)?;
        Ok(context)
    }

    /// The context that owns what is allocated now.
    pub fn owning_context(&mut self) -> Result<Id> {
        let context = self.current_context()?;
        Ok(self.contexts[&context].primary.unwrap_or(context))
    }

    /// Whether the copies that take no stream always wait.
    pub fn syncs_memops(&mut self) -> Result<bool> {
        let context = self.owning_context()?;
        Ok(self.contexts[&context].flags & SYNC_MEMOPS != 0)
    }

    pub fn retain_primary(&mut self, device: usize) -> Id {
        let context = self.devices[device].primary_context;
        self.devices[device].primary_retains += 1;
        if !self.contexts.contains_key(&context) {
            self.open_context(context, device);
        }
        context
    }

    pub fn current_device(&mut self) -> Result<usize> {
        let context = self.current_context()?;
        Ok(self.contexts[&context].device)
    }

    /// Checks a context argument, where null means the current one.
    pub fn context_or_current(&mut self, context: Id) -> Result<Id> {
        match context {
            0 => self.current_context(),
            _ if self.contexts.contains_key(&context) => Ok(context),
            _ => Err(self.violation(CONTEXT_IS_DESTROYED, format_args!("use of dead context {context:#x}"))),
        }
    }

    pub fn context_mut(&mut self, context: Id) -> &mut Context {
        self.contexts.get_mut(&context).expect("the context was checked")
    }

    fn check_room_for_context(&self, device: usize) -> Result {
        ensure(self.devices[device].free() >= self.features.context_bytes, OUT_OF_MEMORY)
    }

    fn is_primary(&self, context: Id) -> bool {
        self.devices.iter().any(|device| device.primary_context == context)
    }

    /// A primary context's handle stays valid while the context is inactive.
    fn check_bindable(&mut self, context: Id) -> Result {
        if self.contexts.contains_key(&context) || self.is_primary(context) {
            return Ok(());
        }
        Err(self.violation(INVALID_CONTEXT, format_args!("dead context {context:#x} made current")))
    }

    pub fn open_context(&mut self, handle: Id, device: usize) {
        let context = Context {
            device,
            unique_id: new_id(),
            legacy_queue: self.new_queue(handle, true),
            per_thread_queues: BTreeMap::new(),
            busy_queues: BTreeSet::new(),
            peers: BTreeSet::new(),
            primary: None,
            flags: 0,
        };
        self.contexts.insert(handle, context);
    }
}

/// Finishes the context's work, then drops all that it owns.
pub fn close(call: &mut Call, context: Id) -> Result {
    let finished = call.finish_context(context);
    let sim = &mut **call;
    sim.lose_captures(|capture| capture.context == context);
    sim.captures.retain(|_, capture| capture.context != context);
    sim.modules.remove_those_of(context);
    sim.free_allocations_of(context);
    sim.events.retain(|_, event| event.context != context);
    sim.queues.retain(|_, queue| queue.context != context);
    sim.streams.retire_unless(|queue| sim.queues.contains_key(&queue));
    sim.contexts.remove(&context);
    for other in sim.contexts.values_mut() {
        other.peers.remove(&context);
    }
    finished
}

pub fn retain_primary(sim: &mut Sim, out: Ptr<Id>, device: i32) -> Result {
    let ordinal = sim.ordinal(device)?;
    out.check()?;
    if !sim.contexts.contains_key(&sim.devices[ordinal].primary_context) {
        sim.check_room_for_context(ordinal)?;
    }
    out.write(sim.retain_primary(ordinal))
}

pub fn release_primary(call: &mut Call, device: i32) -> Result {
    let ordinal = call.ordinal(device)?;
    let retains = &mut call.devices[ordinal].primary_retains;
    *retains = retains.checked_sub(1).ok_or(INVALID_CONTEXT)?;
    if *retains == 0 { reset_primary(call, device) } else { Ok(()) }
}

pub fn reset_primary(call: &mut Call, device: i32) -> Result {
    let context = call.devices[call.ordinal(device)?].primary_context;
    close(call, context)
}

pub fn primary_state(sim: &mut Sim, device: i32, flags: Ptr<u32>, active: Ptr<i32>) -> Result {
    let context = sim.devices[sim.ordinal(device)?].primary_context;
    flags.write(0)?;
    active.write(sim.contexts.contains_key(&context).into())
}

pub fn create(sim: &mut Sim, out: Ptr<Id>, _flags: u32, device: i32) -> Result {
    let ordinal = sim.ordinal(device)?;
    sim.check_room_for_context(ordinal)?;
    let context = new_id();
    out.write(context)?;
    sim.open_context(context, ordinal);
    sim.thread().contexts.push(context);
    Ok(())
}

pub fn create_v3(sim: &mut Sim, out: Ptr<Id>, _affinities: usize, _count: i32, flags: u32, device: i32) -> Result {
    create(sim, out, flags, device)
}

pub fn create_v4(sim: &mut Sim, out: Ptr<Id>, _parameters: usize, flags: u32, device: i32) -> Result {
    create(sim, out, flags, device)
}

pub fn destroy(call: &mut Call, context: Id) -> Result {
    ensure(context != 0, INVALID_VALUE)?;
    ensure(!call.is_primary(context), INVALID_CONTEXT)?;
    call.context_or_current(context)?;
    call.thread().contexts.pop_if(|current| *current == context);
    close(call, context)
}

/// Nothing here attaches, so the caller is the last user.
pub fn detach(call: &mut Call, context: Id) -> Result {
    ensure(call.current_context()? == context, INVALID_CONTEXT)?;
    destroy(call, context)
}

pub fn get_flags(sim: &mut Sim, out: Ptr<u32>) -> Result {
    let context = sim.owning_context()?;
    out.write(sim.contexts[&context].flags)
}

pub fn set_flags(sim: &mut Sim, flags: u32) -> Result {
    let context = sim.owning_context()?;
    sim.context_mut(context).flags = flags;
    Ok(())
}

pub fn get_current(sim: &mut Sim, out: Ptr<Id>) -> Result {
    out.write(sim.thread().contexts.last().copied().unwrap_or(0))
}

pub fn set_current(sim: &mut Sim, context: Id) -> Result {
    if context != 0 {
        sim.check_bindable(context)?;
    }
    let stack = &mut sim.thread().contexts;
    stack.pop();
    stack.extend((context != 0).then_some(context));
    Ok(())
}

pub fn push(sim: &mut Sim, context: Id) -> Result {
    ensure(context != 0, INVALID_VALUE)?;
    sim.check_bindable(context)?;
    sim.thread().contexts.push(context);
    Ok(())
}

pub fn pop(sim: &mut Sim, out: Ptr<Id>) -> Result {
    out.write_unless_null(sim.thread().contexts.pop().ok_or(INVALID_CONTEXT)?);
    Ok(())
}

pub fn current_device(sim: &mut Sim, out: Ptr<i32>) -> Result {
    device(sim, out, 0)
}

pub fn device(sim: &mut Sim, out: Ptr<i32>, context: Id) -> Result {
    let context = sim.context_or_current(context)?;
    out.write_int(sim.contexts[&context].device)
}

pub fn unique_id(sim: &mut Sim, context: Id, out: Ptr<Id>) -> Result {
    let context = sim.context_or_current(context)?;
    out.write(sim.contexts[&context].unique_id)
}

pub fn synchronize_current(call: &mut Call) -> Result {
    synchronize(call, 0)
}

pub fn synchronize(call: &mut Call, context: Id) -> Result {
    let context = call.context_or_current(context)?;
    call.refuse_if_context_captures(context)?;
    call.finish_context(context)
}

pub fn enable_peer_access(sim: &mut Sim, peer: Id, flags: u32) -> Result {
    let context = sim.current_context()?;
    ensure(flags == 0, INVALID_VALUE)?;
    let peer_device = sim.contexts.get(&peer).ok_or(INVALID_CONTEXT)?.device;
    let has_links = sim.features.peer_access;
    let context = sim.context_mut(context);
    ensure(has_links && peer_device != context.device, PEER_ACCESS_UNSUPPORTED)?;
    ensure(context.peers.insert(peer), PEER_ACCESS_ALREADY_ENABLED)
}

pub fn disable_peer_access(sim: &mut Sim, peer: Id) -> Result {
    let context = sim.current_context()?;
    ensure(sim.contexts.contains_key(&peer), INVALID_CONTEXT)?;
    ensure(sim.context_mut(context).peers.remove(&peer), PEER_ACCESS_NOT_ENABLED)
}
