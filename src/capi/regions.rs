//! Regions.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;

use super::convert::{from_handle, read_sized, required, to_handle, vramp_stream_t, write_if_wanted, write_sized};
use super::errors::{guarded, vramp_error_t};
use crate::api::RegionHandle;
use crate::clients::region::{PageState, RegionOptions, RegionStats};
use crate::driver::{Ordinal, Stream};
use crate::error::ErrorKind;
use crate::residency::PageOutCallback;

/// Reserved addresses for one model's weights, backed a page at a time.
pub struct vramp_region_t;

/// Two faults of one range that give the same signature found the same bytes there. Zero is a miss.
pub type vramp_signature_t = u64;

/// The signature of a fault that found no room.
pub const VRAMP_MISS: u64 = 0;

/// A region flag: its page-out callback may also run inside the program's own allocation calls. Set it only if the
/// callback needs no lock that a thread may hold while it allocates.
pub const VRAMP_REGION_PAGE_OUT_IN_HOOKS: u64 = 1;

/// A region flag: vramp may choose which weights miss, so that their copies overlap compute. It is for a program that
/// computes on the default stream, and copies its misses through two buffers in turn. It cannot go with a callback.
pub const VRAMP_REGION_SPREAD_MISSES: u64 = 2;

/// The most streams that one unpin can name.
pub const VRAMP_MAX_STREAMS: usize = 1024;

pub const VRAMP_PAGE_RESIDENT: u8 = 1;
pub const VRAMP_PAGE_PINNED: u8 = 2;

/// Saves a page before it is evicted, and sets `*saved` if it did. Otherwise the page stays.
///
/// It runs on the thread that needs the memory, with no lock held, the page still mapped and its last use finished.
/// It may allocate and copy, but not change a region.
// Not a return value, which ctypes leaves undefined when a signal interrupts its callback.
pub type vramp_page_out_t =
    Option<unsafe extern "C" fn(user_data: *mut c_void, offset: usize, size: usize, saved: *mut bool)>;

#[repr(C)]
pub struct vramp_region_options_t {
    /// Set this to the size of the struct.
    pub struct_size: usize,
    /// The unit of eviction, rounded up to 2 MiB. Zero means 32 MiB.
    pub page_size: usize,
    pub flags: u64,
    /// Null for weights that can be loaded again.
    pub page_out: vramp_page_out_t,
    pub user_data: *mut c_void,
}

fn handle(region: *mut vramp_region_t) -> RegionHandle {
    RegionHandle(from_handle(region))
}

/// Reserves `size` bytes of addresses and no memory. The new region has the highest priority. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_region_create(
    device: c_int,
    size: usize,
    options: *const vramp_region_options_t,
    region: *mut *mut vramp_region_t,
) -> vramp_error_t {
    guarded(|process| {
        // SAFETY: the pointer is valid or null.
        let out = unsafe { required(region, "region") }?;
        let mut converted = RegionOptions { size, ..RegionOptions::default() };
        if !options.is_null() {
            // SAFETY: the pointer is valid, and zero is valid for every field.
            let options = unsafe { read_sized(options, "options") }?;
            if options.flags & !(VRAMP_REGION_PAGE_OUT_IN_HOOKS | VRAMP_REGION_SPREAD_MISSES) != 0 {
                return Err(
                    ErrorKind::InvalidArgument.because(format!("{:#x} has unknown region flags", options.flags))
                );
            }
            let user_data = options.user_data.expose_provenance();
            converted.page_size = Some(options.page_size).filter(|size| *size > 0);
            converted.page_out_in_hooks = options.flags & VRAMP_REGION_PAGE_OUT_IN_HOOKS != 0;
            converted.spreads_misses = options.flags & VRAMP_REGION_SPREAD_MISSES != 0;
            converted.page_out = options.page_out.map(|save| -> PageOutCallback {
                Arc::new(move |offset, size| {
                    let mut saved = false;
                    // SAFETY: the caller promises a callback that any thread may run until the region is destroyed.
                    unsafe { save(std::ptr::with_exposed_provenance_mut(user_data), offset, size, &mut saved) };
                    saved
                })
            });
        }
        out.write(to_handle(process.regions.create(Ordinal(device), &converted)?.0));
        Ok(())
    })
}

/// Waits for the work that uses the region, then drops every page, pinned or not, with no callback.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_region_destroy(region: *mut vramp_region_t) -> vramp_error_t {
    guarded(|process| process.regions.destroy(handle(region)))
}

/// Backs and pins a range, evicting lower priorities if it must. Upload the weight unless the signature equals the
/// one from its last upload. `VRAMP_MISS` is not an error: nothing is pinned, so use a temporary buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_region_fault(
    region: *mut vramp_region_t,
    offset: usize,
    size: usize,
    signature: *mut vramp_signature_t,
) -> vramp_error_t {
    guarded(|process| {
        // SAFETY: the pointer is valid or null.
        let out = unsafe { required(signature, "signature") }?;
        out.write(process.regions.fault(handle(region), offset, size)?.unwrap_or(VRAMP_MISS));
        Ok(())
    })
}

/// Drops the pin of one fault of exactly this range. Its work need only be queued, on the `stream_count` streams
/// given. With none given, eviction waits for all the work queued on the device so far. If one is capturing, or
/// none is given while any capture is open, the pages stay resident for its CUDA graph until `vramp_region_evict`
/// takes them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_region_unpin(
    region: *mut vramp_region_t,
    offset: usize,
    size: usize,
    streams: *const vramp_stream_t,
    stream_count: usize,
) -> vramp_error_t {
    guarded(|process| {
        let streams = match stream_count {
            0 => &[],
            _ if streams.is_null() => return Err(ErrorKind::InvalidArgument.because("`streams` is null")),
            // SAFETY: the caller's array has that many handles, and `Stream` is a transparent wrapper of one.
            1..=VRAMP_MAX_STREAMS => unsafe { std::slice::from_raw_parts(streams.cast::<Stream>(), stream_count) },
            _ => {
                return Err(
                    ErrorKind::LimitExceeded.because(format!("an unpin names {VRAMP_MAX_STREAMS} streams at most"))
                );
            }
        };
        process.regions.unpin(handle(region), offset, size, streams)
    })
}

/// Changes the signature of a range and of those that share its pages, as after an upload that failed half-way.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_region_invalidate(region: *mut vramp_region_t, offset: usize, size: usize) -> vramp_error_t {
    guarded(|process| process.regions.invalidate(handle(region), offset, size))
}

/// Makes the region the last to be evicted, and lifts its watermark. Call it when a model's turn comes.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_region_prioritize(region: *mut vramp_region_t) -> vramp_error_t {
    guarded(|process| process.regions.prioritize(handle(region)))
}

/// Makes the region the first to be evicted.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_region_deprioritize(region: *mut vramp_region_t) -> vramp_error_t {
    guarded(|process| process.regions.deprioritize(handle(region)))
}

/// Sets the offset above which faults miss, rounded up to a page, and evicts the unpinned pages above it.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_region_set_watermark(region: *mut vramp_region_t, offset: usize) -> vramp_error_t {
    guarded(|process| process.regions.set_watermark(handle(region), offset))
}

/// Sets the offset below which pressure evicts nothing, rounded up to a page.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_region_set_floor(region: *mut vramp_region_t, offset: usize) -> vramp_error_t {
    guarded(|process| process.regions.set_floor(handle(region), offset))
}

/// Evicts at least `bytes` from the region's top, as far as pins and the floor allow. `evicted` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_region_evict(
    region: *mut vramp_region_t,
    bytes: usize,
    evicted: *mut usize,
) -> vramp_error_t {
    guarded(|process| {
        // SAFETY: the pointer is valid or null.
        process.regions.evict(handle(region), bytes).map(|bytes| unsafe { write_if_wanted(evicted, bytes) })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_region_stats(region: *mut vramp_region_t, stats: *mut RegionStats) -> vramp_error_t {
    // SAFETY: the pointer is valid or null.
    guarded(|process| unsafe { write_sized(stats, "stats", &process.regions.stats(handle(region))?) })
}

/// Writes the `VRAMP_PAGE_` flags of each of the region's first `count` pages. Entries past its end are left alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_region_pages(
    region: *mut vramp_region_t,
    flags: *mut u8,
    count: usize,
) -> vramp_error_t {
    guarded(|process| {
        for (index, state) in process.regions.page_states(handle(region), count)?.into_iter().enumerate() {
            // SAFETY: the caller's array is null or has `count` entries, and a null one stops at the first.
            unsafe { required(flags.wrapping_add(index), "flags") }?.write(match state {
                PageState::Absent => 0,
                PageState::Resident => VRAMP_PAGE_RESIDENT,
                PageState::Pinned => VRAMP_PAGE_RESIDENT | VRAMP_PAGE_PINNED,
            });
        }
        Ok(())
    })
}

/// Gives it a name for out-of-memory messages and traces: UTF-8, of 256 bytes at most. Do so before its first use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_region_set_name(region: *mut vramp_region_t, name: *const c_char) -> vramp_error_t {
    // SAFETY: the pointer is null or to a terminated string.
    guarded(|process| process.regions.set_name(handle(region), unsafe { super::convert::text(name, "name") }?))
}
