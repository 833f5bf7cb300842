//! The hooks that make the default pool answer for the memory that vramp serves in its place.

use std::ffi::c_void;

use super::guarded;
use crate::driver::table::invoke;
use crate::driver::{Code, Pool, PoolAttribute};

pub unsafe extern "C" fn get_attribute(pool: Pool, attribute: u32, value: *mut c_void) -> Code {
    guarded(|runtime| {
        // SAFETY: the arguments are the caller's.
        let code = unsafe { invoke!(runtime.driver().table.pool_get, pool, attribute, value) };
        if let Some(attribute) = PoolAttribute::from_number(attribute).filter(|_| code.succeeded() && !value.is_null())
        {
            let value = value.cast::<usize>();
            // SAFETY: the driver has just written this attribute's 64 bits there.
            unsafe { value.write_unaligned(value.read_unaligned() + runtime.pool_share(pool, attribute)) };
        }
        code
    })
}

pub unsafe extern "C" fn set_attribute(pool: Pool, attribute: u32, value: *mut c_void) -> Code {
    guarded(|runtime| {
        // SAFETY: the arguments are the caller's.
        let code = unsafe { invoke!(runtime.driver().table.pool_set, pool, attribute, value) };
        if let Some(attribute) = PoolAttribute::from_number(attribute).filter(|_| code.succeeded()) {
            runtime.reset_pool_peak(pool, attribute);
        }
        code
    })
}

pub extern "C" fn trim(pool: Pool, keep: usize) -> Code {
    guarded(|runtime| {
        let trimmed = runtime.driver().trim_pool(pool, keep);
        trimmed.map(|()| runtime.trim_pool(pool, keep)).map_or_else(|error| error.code, |()| Code::SUCCESS)
    })
}
