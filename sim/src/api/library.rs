//! Entry points about the library itself: versions, error text and symbol lookup.

use std::ffi::c_char;

use crate::error::{INVALID_VALUE, Result, describe, ensure};
use crate::state::Sim;
use crate::types::Ptr;

const PER_THREAD_STREAM: u64 = 2;

const FOUND: u32 = 0;
const SYMBOL_NOT_FOUND: u32 = 1;
const VERSION_NOT_SUFFICIENT: u32 = 2;

pub struct EntryPoint {
    pub name: &'static str,
    /// CUDA's name for one of HIP's calls, which the control interface takes too.
    pub counterpart: &'static str,
    /// The first driver version with this signature.
    pub version: i32,
    pub per_thread_stream: bool,
    pub address: *const (),
}

impl EntryPoint {
    fn base_name(&self) -> &'static str {
        self.name.split_once('_').map_or(self.name, |(base, _)| base)
    }
}

pub fn version(sim: &mut Sim, out: Ptr<i32>) -> Result {
    out.write(sim.features.version)
}

pub fn error_name(_: &mut Sim, code: u32, out: Ptr<*const c_char>) -> Result {
    out.write(std::ptr::null())?;
    out.write(describe(code).ok_or(INVALID_VALUE)?.0.as_ptr())
}

pub fn error_string(_: &mut Sim, code: u32, out: Ptr<*const c_char>) -> Result {
    out.write(std::ptr::null())?;
    out.write(describe(code).ok_or(INVALID_VALUE)?.1.as_ptr())
}

pub fn look_up(
    sim: &Sim,
    entries: &[EntryPoint],
    symbol: Ptr<c_char>,
    out: Ptr<*const ()>,
    version: i32,
    flags: u64,
) -> Result<u32> {
    let symbol = symbol.read_string()?;
    out.write(std::ptr::null())?;
    ensure(version <= sim.features.version && flags <= PER_THREAD_STREAM, INVALID_VALUE)?;
    let forms = || entries.iter().filter(|entry| entry.base_name() == symbol);
    let best = forms()
        .filter(|entry| entry.version <= version && (flags == PER_THREAD_STREAM || !entry.per_thread_stream))
        .max_by_key(|entry| (entry.version, entry.per_thread_stream));
    match best {
        Some(entry) => out.write(entry.address).map(|()| FOUND),
        None if forms().next().is_some() => Ok(VERSION_NOT_SUFFICIENT),
        None => Ok(SYMBOL_NOT_FOUND),
    }
}
