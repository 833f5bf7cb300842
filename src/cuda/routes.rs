//! How a program's copy must go when it involves another device than the one that it was issued on.
//!
//! The driver takes `cuMemAlloc` memory wherever it is told to. It takes mapped memory only to the devices that have
//! access to it, unless the call names the contexts.

use crate::device::Devices;
use crate::driver::shapes::End;
use crate::driver::{Context, Ordinal, PointerAttribute, Stream};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    AsAsked,
    /// All the device memory is another device's, so the copy is made from there.
    Visit {
        issuer: Context,
        owner: Context,
    },
    /// By a peer copy, with the target's context and the source's.
    Between([Context; 2]),
}

#[derive(Clone, Copy)]
struct Holder {
    device: Ordinal,
    context: Context,
}

/// `ends` are the target and the source. A copy that the driver will refuse goes to it as it is.
pub fn route(devices: &Devices, ends: [End; 2], stream: Stream) -> Route {
    let ours = ends.map(|end| if let End::Address(address) = end { holder_in_arena(devices, address) } else { None });
    let issuer = || {
        let context = devices.key_of(stream).ok()?.context;
        Some(Holder { device: devices.of_context(context).ok()?.profile.ordinal, context })
    };
    let Some(issuer) = ours.iter().flatten().next().and_then(|_| issuer()) else { return Route::AsAsked };
    let holders = [0, 1].map(|index| match ends[index] {
        End::Host => None,
        End::Array => Some(issuer),
        End::Address(address) => ours[index].or_else(|| holder_in_driver(devices, address)),
    });
    let is_out_of_reach = |(end, holder): (End, Option<Holder>)| match (end, holder) {
        (End::Address(address), Some(holder)) if holder.device != issuer.device => {
            let access = || devices.driver.pointer_attribute(address, PointerAttribute::ACCESS_FLAGS);
            devices.driver.within(issuer.context, access) != Ok(PointerAttribute::READ_WRITE)
        }
        _ => false,
    };
    match holders {
        _ if !ends.into_iter().zip(holders).any(is_out_of_reach) => Route::AsAsked,
        [Some(to), Some(from)] if to.device != from.device => Route::Between([to.context, from.context]),
        [Some(owner), _] | [_, Some(owner)] => Route::Visit { issuer: issuer.context, owner: owner.context },
        [None, None] => Route::AsAsked,
    }
}

fn holder_in_arena(devices: &Devices, address: usize) -> Option<Holder> {
    let state = devices.lock_owner(address)?;
    Some(Holder { device: state.clients.profile.ordinal, context: state.residency.timeline.any_context()? })
}

fn holder_in_driver(devices: &Devices, address: usize) -> Option<Holder> {
    let device = devices.driver.device_holding(address).ok()??;
    let own = devices.driver.pointer_attribute(address, PointerAttribute::CONTEXT).ok().filter(|own| *own != 0);
    Some(Holder { device, context: own.map(Context).or_else(|| devices.driver.active_primary_context(device))? })
}
