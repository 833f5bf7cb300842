//! The hooks that make pointer queries describe the caller's allocation, and not the pages under it.

use std::ffi::c_void;

use super::guarded;
use crate::driver::table::invoke;
use crate::driver::{Code, Driver, PointerAttribute as Attribute};
use crate::runtime::{Pointer, PointerFacts, PointerKind};

/// Asked about in place of a dead pointer, so that the driver gives its own answer for an unknown one.
const NOWHERE: usize = 4096;
const READ_WRITE: u32 = 3;

enum Value {
    Wide(usize),
    Narrow(u32),
}

impl Value {
    /// # Safety
    /// `out` must have room for the attribute that the value answers.
    unsafe fn write(self, out: *mut c_void) {
        // SAFETY: each attribute's value has that attribute's width.
        unsafe {
            match self {
                Self::Wide(value) => out.cast::<usize>().write_unaligned(value),
                Self::Narrow(value) => out.cast::<u32>().write_unaligned(value),
            }
        }
    }
}

impl Pointer {
    fn for_driver(&self, address: usize) -> usize {
        if matches!(self, Self::Dead) { NOWHERE } else { address }
    }

    /// The answers that differ from the driver's.
    fn correction(&self, driver: &Driver, attribute: Attribute, address: usize) -> Option<Value> {
        use PointerKind::{Fixed, Plain, Pooled};
        let Self::Live(PointerFacts { range, kind, device, sync_memops }) = self else { return None };
        Some(match (attribute, *kind) {
            (Attribute::RANGE_START, _) => Value::Wide(range.start),
            (Attribute::RANGE_SIZE, _) => Value::Wide(range.len()),
            (Attribute::SYNC_MEMOPS, _) => Value::Narrow((*sync_memops).into()),
            (Attribute::HANDLE_TYPES, _) => Value::Wide(0),
            (Attribute::BUFFER_ID, Plain { buffer_id, .. } | Pooled { buffer_id, .. }) => Value::Wide(buffer_id),
            (Attribute::CONTEXT, Plain { context, .. }) => Value::Wide(context.0),
            (Attribute::IS_IPC_CAPABLE, Plain { exportable, .. }) => Value::Narrow(exportable.into()),
            (Attribute::POOL, Pooled { pool, .. }) => Value::Wide(pool.0),
            // Mapped memory is open to a device, and with no context there is none.
            (Attribute::ACCESS_FLAGS, Plain { .. } | Pooled { .. }) if driver.current_context().is_none() => {
                Value::Narrow(READ_WRITE)
            }
            // The driver calls a spilled page host memory, and knows nothing of an address that has no page.
            (Attribute::MEMORY_TYPE, _) => Value::Narrow(Attribute::DEVICE_MEMORY),
            (Attribute::DEVICE_ORDINAL, _) => Value::Narrow(device.0.cast_unsigned()),
            (Attribute::DEVICE_POINTER, Fixed) => Value::Wide(address),
            (Attribute::IS_MANAGED, Fixed) => Value::Narrow(0),
            _ => return None,
        })
    }
}

pub unsafe extern "C" fn get(out: *mut c_void, attribute: u32, address: usize) -> Code {
    guarded(|runtime| {
        let pointer = runtime.describe(address);
        // SAFETY: the caller gives an output for this attribute, and a null one is forwarded.
        unsafe {
            match pointer.correction(runtime.driver(), Attribute(attribute), address).filter(|_| !out.is_null()) {
                Some(value) => value.write(out),
                None if Attribute(attribute) == Attribute::HOST_POINTER && matches!(pointer, Pointer::Live(_)) => {
                    return Code::INVALID_VALUE;
                }
                None => {
                    return invoke!(runtime.driver().table.pointer_get, out, attribute, pointer.for_driver(address));
                }
            }
        }
        Code::SUCCESS
    })
}

pub unsafe extern "C" fn get_several(
    count: u32,
    attributes: *const u32,
    outs: *const *mut c_void,
    address: usize,
) -> Code {
    guarded(|runtime| {
        let (pointer, entry) = (runtime.describe(address), &runtime.driver().table.pointer_get_several);
        // SAFETY: the arguments are the caller's.
        let code = unsafe { invoke!(entry, count, attributes, outs, pointer.for_driver(address)) };
        if !code.succeeded() || matches!(pointer, Pointer::Foreign) {
            return code;
        }
        for index in 0..count as usize {
            // SAFETY: the driver has just read both lists, and written each attribute to its output.
            unsafe {
                let (attribute, out) = (Attribute(attributes.add(index).read()), outs.add(index).read());
                // The driver takes an address that it does not know for a host pointer.
                let value = match (attribute, &pointer) {
                    _ if out.is_null() => None,
                    (Attribute::HOST_POINTER, Pointer::Live(_)) => Some(Value::Wide(0)),
                    (Attribute::HOST_POINTER, _) if out.cast::<usize>().read_unaligned() == NOWHERE => {
                        Some(Value::Wide(address))
                    }
                    _ => pointer.correction(runtime.driver(), attribute, address),
                };
                value.into_iter().for_each(|value| value.write(out));
            }
        }
        code
    })
}

pub unsafe extern "C" fn set(value: *const c_void, attribute: u32, address: usize) -> Code {
    guarded(|runtime| match runtime.describe(address) {
        Pointer::Live(_) if Attribute(attribute) == Attribute::SYNC_MEMOPS && !value.is_null() => {
            // SAFETY: the caller gives this attribute's value, which is an unsigned int.
            runtime.set_sync_memops(address, unsafe { value.cast::<u32>().read_unaligned() } != 0);
            Code::SUCCESS
        }
        // SAFETY: the arguments are the caller's.
        pointer => unsafe {
            invoke!(runtime.driver().table.pointer_set, value, attribute, pointer.for_driver(address))
        },
    })
}

pub unsafe extern "C" fn address_range(base: *mut usize, size: *mut usize, address: usize) -> Code {
    guarded(|runtime| {
        let pointer = runtime.describe(address);
        // SAFETY: the arguments are the caller's, whose outputs are writable or null.
        unsafe {
            let code = invoke!(runtime.driver().table.address_range, base, size, pointer.for_driver(address));
            match pointer {
                // The driver does not find a part of a region that has no page.
                Pointer::Live(PointerFacts { range, .. }) if code.succeeded() || code == Code::NOT_FOUND => {
                    base.as_mut().into_iter().for_each(|base| *base = range.start);
                    size.as_mut().into_iter().for_each(|size| *size = range.len());
                    Code::SUCCESS
                }
                _ => code,
            }
        }
    })
}
