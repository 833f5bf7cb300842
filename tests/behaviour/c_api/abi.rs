//! The declarations of `vramp.h`. A handle is a number here, and a null output is `None`.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};

use vramp::clients::graph::GraphStats;
use vramp::clients::region::RegionStats;
use vramp::driver::Stream;
use vramp::report::DeviceStats;

pub type Handle = usize;
pub type Outcome = u32;

pub const OK: Outcome = 0;
pub const INVALID_ARGUMENT: Outcome = 1;
pub const INVALID_HANDLE: Outcome = 2;
pub const OUT_OF_MEMORY: Outcome = 6;
pub const NOT_PINNED: Outcome = 9;
pub const GRAPH_STATE: Outcome = 10;
pub const GRAPH_BREAK: Outcome = 11;
pub const CALLBACK_FAILED: Outcome = 12;
pub const LIMIT_EXCEEDED: Outcome = 14;

/// A C string that lives for good, or null.
#[repr(transparent)]
pub struct Text(*const c_char);

impl From<Option<&'static CStr>> for Text {
    fn from(text: Option<&'static CStr>) -> Self {
        Self(text.map_or(std::ptr::null(), CStr::as_ptr))
    }
}

#[repr(C)]
pub struct Settings {
    pub struct_size: usize,
    pub max_vram: Text,
    pub headroom: Text,
}

#[repr(C)]
pub struct RegionOptions {
    pub struct_size: usize,
    pub page_size: usize,
    pub flags: u64,
    pub page_out: Option<extern "C" fn(user_data: usize, offset: usize, size: usize, saved: &mut bool)>,
    pub user_data: usize,
}

// SAFETY: these are the header's signatures. Each pointer is a reference, and `program` gives true struct sizes.
unsafe extern "C" {
    safe fn vramp_last_error() -> *const c_char;
    pub safe fn vramp_init(settings: &Settings) -> Outcome;
    pub safe fn vramp_stats(device: i32, stats: &mut DeviceStats) -> Outcome;
    pub safe fn vramp_trim() -> Outcome;

    pub safe fn vramp_region_create(device: i32, size: usize, options: &RegionOptions, out: &mut Handle) -> Outcome;
    pub safe fn vramp_region_destroy(region: Handle) -> Outcome;
    pub safe fn vramp_region_fault(region: Handle, offset: usize, size: usize, signature: &mut u64) -> Outcome;
    fn vramp_region_unpin(region: Handle, offset: usize, size: usize, streams: *const Stream, count: usize) -> Outcome;
    pub safe fn vramp_region_invalidate(region: Handle, offset: usize, size: usize) -> Outcome;
    pub safe fn vramp_region_prioritize(region: Handle) -> Outcome;
    pub safe fn vramp_region_deprioritize(region: Handle) -> Outcome;
    pub safe fn vramp_region_set_watermark(region: Handle, bytes: usize) -> Outcome;
    pub safe fn vramp_region_set_floor(region: Handle, bytes: usize) -> Outcome;
    pub safe fn vramp_region_evict(region: Handle, bytes: usize, evicted: Option<&mut usize>) -> Outcome;
    pub safe fn vramp_region_stats(region: Handle, stats: &mut RegionStats) -> Outcome;
    fn vramp_region_pages(region: Handle, flags: *mut u8, count: usize) -> Outcome;

    pub safe fn vramp_scratch_create(device: i32, capacity: usize, out: &mut Handle, base: &mut usize) -> Outcome;
    pub safe fn vramp_scratch_grow(scratch: Handle, size: usize, backed: &mut usize) -> Outcome;
    pub safe fn vramp_scratch_destroy(scratch: Handle) -> Outcome;

    pub safe fn vramp_graph_create(stream: Stream, flags: u64, out: &mut Handle) -> Outcome;
    pub safe fn vramp_graph_destroy(graph: Handle) -> Outcome;
    pub safe fn vramp_graph_begin(graph: Handle) -> Outcome;
    pub safe fn vramp_graph_push(graph: Handle, name: Text) -> Outcome;
    pub safe fn vramp_graph_pop(graph: Handle, broke: Option<&mut bool>) -> Outcome;
    pub safe fn vramp_graph_pause(graph: Handle) -> Outcome;
    pub safe fn vramp_graph_resume(graph: Handle) -> Outcome;
    pub safe fn vramp_graph_set_stream(graph: Handle, stream: Stream) -> Outcome;
    pub safe fn vramp_graph_abort(graph: Handle) -> Outcome;
    pub safe fn vramp_graph_reset(graph: Handle) -> Outcome;
    pub safe fn vramp_graph_stats(graph: Handle, stats: &mut GraphStats) -> Outcome;
}

pub fn last_error() -> String {
    // SAFETY: the message lasts until this thread's next failure.
    unsafe { CStr::from_ptr(vramp_last_error()) }.to_string_lossy().into_owned()
}

pub fn unpin(region: Handle, offset: usize, size: usize, streams: &[Stream]) -> Outcome {
    // SAFETY: the count is the slice's.
    unsafe { vramp_region_unpin(region, offset, size, streams.as_ptr(), streams.len()) }
}

pub fn pages(region: Handle, flags: &mut [u8]) -> Outcome {
    // SAFETY: the count is the slice's.
    unsafe { vramp_region_pages(region, flags.as_mut_ptr(), flags.len()) }
}
