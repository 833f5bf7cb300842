//! Green contexts. Each is a context of its own that holds the primary one, and whose memory is the primary's.

use crate::context;
use crate::error::{INVALID_CONTEXT, Result, ensure};
use crate::state::{Call, Id, Sim, new_id};
use crate::types::Ptr;

/// A green context's handle is not its context's.
pub const HANDLE_OFFSET: Id = 8;

impl Sim {
    fn green_context(&self, green: Id) -> Result<Id> {
        let context = green.wrapping_sub(HANDLE_OFFSET);
        ensure(self.contexts.get(&context).is_some_and(|found| found.primary.is_some()), INVALID_CONTEXT)?;
        Ok(context)
    }
}

/// A device has no parts to share out, so the resource says nothing.
pub fn resource(sim: &mut Sim, device: i32, out: Ptr<u8>, _kind: u32) -> Result {
    sim.ordinal(device).and(out.check())
}

pub fn describe(_: &mut Sim, out: Ptr<Id>, resources: Ptr<u8>, _count: u32) -> Result {
    resources.check().and_then(|()| out.write(new_id()))
}

pub fn create(sim: &mut Sim, out: Ptr<Id>, _description: Id, device: i32, _flags: u32) -> Result {
    let (ordinal, context) = (sim.ordinal(device)?, new_id());
    out.write(context + HANDLE_OFFSET)?;
    let primary = sim.retain_primary(ordinal);
    sim.open_context(context, ordinal);
    sim.context_mut(context).primary = Some(primary);
    Ok(())
}

pub fn as_context(sim: &mut Sim, out: Ptr<Id>, green: Id) -> Result {
    out.write(sim.green_context(green)?)
}

pub fn create_stream(sim: &mut Sim, out: Ptr<Id>, green: Id, flags: u32, _priority: i32) -> Result {
    let context = sim.green_context(green)?;
    sim.create_stream(context, out, flags)
}

pub fn destroy(call: &mut Call, green: Id) -> Result {
    let context = call.green_context(green)?;
    let device = i32::try_from(call.contexts[&context].device).unwrap_or(-1);
    context::close(call, context).and(context::release_primary(call, device))
}
