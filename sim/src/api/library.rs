//! Entry points about the library itself: start-up, versions, error text and symbol lookup.

use std::ffi::c_char;

use super::dispatch::note_fork;
use super::exports::ENTRY_POINTS;
use super::types::Ptr;
use crate::error::{INVALID_VALUE, NO_DEVICE, Result, describe, ensure};
use crate::memory::bytes;
use crate::state::Sim;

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

pub fn init(sim: &mut Sim, flags: u32) -> Result {
    ensure(flags == 0, INVALID_VALUE)?;
    if let (false, Ok(list)) =
        (sim.initialized, std::env::var(if cfg!(hip) { "HIP_VISIBLE_DEVICES" } else { "CUDA_VISIBLE_DEVICES" }))
    {
        sim.show_only(&list);
    }
    ensure(!sim.devices.is_empty(), NO_DEVICE)?;
    if !sim.initialized {
        bytes::after_fork_in_child(note_fork);
        sim.initialized = true;
    }
    Ok(())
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

pub fn find(sim: &mut Sim, symbol: Ptr<c_char>, out: Ptr<*const ()>, version: i32, flags: u64) -> Result {
    look_up(sim, symbol, out, version, flags).map(drop)
}

pub fn find_with_status(
    sim: &mut Sim,
    symbol: Ptr<c_char>,
    out: Ptr<*const ()>,
    version: i32,
    flags: u64,
    status: Ptr<u32>,
) -> Result {
    status.write_unless_null(look_up(sim, symbol, out, version, flags)?);
    Ok(())
}

fn look_up(sim: &Sim, symbol: Ptr<c_char>, out: Ptr<*const ()>, version: i32, flags: u64) -> Result<u32> {
    let symbol = symbol.read_string()?;
    out.write(std::ptr::null())?;
    ensure(version <= sim.features.version && flags <= PER_THREAD_STREAM, INVALID_VALUE)?;
    let forms = || ENTRY_POINTS.iter().filter(|entry| entry.base_name() == symbol);
    let best = forms()
        .filter(|entry| entry.version <= version && (flags == PER_THREAD_STREAM || !entry.per_thread_stream))
        .max_by_key(|entry| (entry.version, entry.per_thread_stream));
    match best {
        Some(entry) => out.write(entry.address).map(|()| FOUND),
        None if forms().next().is_some() => Ok(VERSION_NOT_SUFFICIENT),
        None => Ok(SYMBOL_NOT_FOUND),
    }
}
