//! Listeners, which hear of dropped weights.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::convert::{from_handle, required, to_handle};
use super::errors::{guarded, vramp_error_t};
use super::models::vramp_model_t;
use super::regions::vramp_region_t;
use crate::api::{Dropped, ListenerHandle};
use crate::error::ErrorKind;

/// A registered callback.
pub struct vramp_listener_t;

/// A region or a model that has lost weights. The other of the two is null.
#[repr(C)]
pub struct vramp_drop_t {
    pub region: *mut vramp_region_t,
    pub model: *mut vramp_model_t,
    pub bytes: usize,
}

/// Receives one batch, which lasts until it returns. It runs with no lock held and may call anything: at the end of a
/// call to vramp, or else within a second on vramp's own thread. It never runs inside the program's allocation calls.
pub type vramp_on_drop_t =
    Option<unsafe extern "C" fn(user_data: *mut c_void, drops: *const vramp_drop_t, count: usize)>;

/// There may be 1,024 listeners at most.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_listener_create(
    on_drop: vramp_on_drop_t,
    user_data: *mut c_void,
    listener: *mut *mut vramp_listener_t,
) -> vramp_error_t {
    guarded(|process| {
        // SAFETY: the pointer is valid or null.
        let (out, user_data) = (unsafe { required(listener, "listener") }?, user_data.expose_provenance());
        let on_drop = on_drop.ok_or_else(|| ErrorKind::InvalidArgument.because("`on_drop` is null"))?;
        let convert = |dropped: &Dropped| match *dropped {
            Dropped::Region(region, bytes) => vramp_drop_t { region: to_handle(region.0), model: null_mut(), bytes },
            Dropped::Model(model, bytes) => vramp_drop_t { region: null_mut(), model: to_handle(model.0), bytes },
        };
        let callback = move |batch: &[Dropped]| {
            let drops: Vec<_> = batch.iter().map(convert).collect();
            // SAFETY: the caller promises a callback that any thread may run until the listener is destroyed.
            unsafe { on_drop(std::ptr::with_exposed_provenance_mut(user_data), drops.as_ptr(), drops.len()) };
        };
        out.write(to_handle(process.listeners.add(Box::new(callback))?.0));
        Ok(())
    })
}

/// No call begins afterwards. It waits for those under way, unless it is called from a listener.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_listener_destroy(listener: *mut vramp_listener_t) -> vramp_error_t {
    guarded(|process| process.listeners.remove(ListenerHandle(from_handle(listener))))
}
