//! Models.

use std::ffi::{c_char, c_int, c_void};
use std::path::Path;

use super::convert::{
    from_handle, list, optional_text, read_sized, required, stream as to_stream, to_handle, vramp_address_t,
    vramp_stream_t, write_if_wanted, write_sized,
};
use super::errors::{guarded, vramp_error_t};
use super::plans::{read_order, vramp_estimate_t, vramp_weight_t};
use super::regions::vramp_region_t;
use super::transfers::destination;
use crate::api::{ModelHandle, RegionHandle};
use crate::clients::model::{MOST_WEIGHTS, ModelOptions, ModelStats};
use crate::driver::{HostBytes, Ordinal};
use crate::error::{ErrorKind, Result};
use crate::process::Process;
use crate::transfer::Source;

/// Read-only weights with sources. vramp keeps resident as many as fit, and streams the rest ahead of their use.
pub struct vramp_model_t;

/// Leaves a weight's offset to vramp.
pub const VRAMP_ANY_OFFSET: u64 = 0xFFFF_FFFF_FFFF_FFFF;

/// A source flag: vramp page-locks none of it, which leaves that to the program. What is not locked is copied slowly.
pub const VRAMP_SOURCE_NEVER_LOCK: u64 = 1;

/// A source flag: vramp copies the bytes into host memory of its own during the call, and never reads the source again.
pub const VRAMP_SOURCE_COPY: u64 = 2;

#[repr(C)]
pub struct vramp_model_options_t {
    /// Set this to the size of the struct.
    pub struct_size: usize,
    /// The most device memory that the model may plan for. Zero is whatever the cap and the headroom leave.
    pub budget: usize,
    /// The part of the budget to leave for activations. With zero, vramp sees what they take and adapts.
    pub activation_bytes: usize,
}

/// Where a weight's bytes come from. Set either `host` or `path`.
#[repr(C)]
pub struct vramp_source_t {
    /// Set this to the size of the struct.
    pub struct_size: usize,
    /// Without `VRAMP_SOURCE_COPY` it must stay valid and unchanged for as long as it is the weight's source.
    pub host: *const c_void,
    /// The file is opened at once, and stays open as long.
    pub path: *const c_char,
    pub file_offset: u64,
    pub flags: u64,
}

fn handle(model: *mut vramp_model_t) -> ModelHandle {
    ModelHandle(from_handle(model))
}

fn nonzero(bytes: usize) -> Option<usize> {
    Some(bytes).filter(|bytes| *bytes > 0)
}

fn chosen(offset: u64) -> Option<usize> {
    usize::try_from(offset).ok().filter(|_| offset != VRAMP_ANY_OFFSET)
}

unsafe fn read_options(options: *const vramp_model_options_t) -> Result<ModelOptions> {
    // SAFETY: the pointer is valid, and zero is valid for every field.
    let given = (!options.is_null()).then(|| unsafe { read_sized(options, "options") }).transpose()?;
    let (budget, activation_bytes) = given.map_or((0, 0), |given| (given.budget, given.activation_bytes));
    Ok(ModelOptions { capacity: 0, budget: nonzero(budget), activation_bytes })
}

unsafe fn open(process: &Process, source: *const vramp_source_t, size: usize) -> Result<Source> {
    // SAFETY: the pointers are valid or null, zero is valid for every field, and the caller keeps the bytes valid.
    unsafe {
        let source = read_sized(source, "source")?;
        if source.flags & !(VRAMP_SOURCE_NEVER_LOCK | VRAMP_SOURCE_COPY) != 0 {
            return Err(ErrorKind::InvalidArgument.because(format!("{:#x} has unknown source flags", source.flags)));
        }
        let opened = match (source.host.is_null(), optional_text(source.path, "source->path")?) {
            (false, None) if source.host.addr().checked_add(size).is_some() => {
                Ok(process.copies.transfers().memory(HostBytes::new(source.host.cast(), size)))
            }
            (true, Some(path)) => {
                process.copies.transfers().file(Path::new(path), source.file_offset, size).map(Source::under_any_name)
            }
            _ => Err(ErrorKind::InvalidArgument.because("`source` must have either a range of host memory or a path")),
        }?;
        let has = |flag| source.flags & flag != 0;
        let opened =
            if has(VRAMP_SOURCE_COPY) && size > 0 { process.copies.transfers().copy_of(&opened)? } else { opened };
        Ok(if has(VRAMP_SOURCE_NEVER_LOCK) { opened.never_locked() } else { opened })
    }
}

/// Reserves `capacity` bytes of addresses and no memory. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_model_create(
    device: c_int,
    capacity: usize,
    options: *const vramp_model_options_t,
    model: *mut *mut vramp_model_t,
) -> vramp_error_t {
    guarded(|process| {
        // SAFETY: the pointers are valid or null.
        let (out, options) = unsafe { (required(model, "model")?, read_options(options)?) };
        out.write(to_handle(process.models.create(Ordinal(device), ModelOptions { capacity, ..options })?.0));
        Ok(())
    })
}

/// Makes a model at a region's addresses, so that an engine that pages its weights can turn to streaming them.
///
/// The region must have no pins and no page-out callback. Its pages are dropped, and until the model is destroyed its
/// faults miss and it cannot be destroyed. The model has the region's priority, both in what it may take
/// and in when it is evicted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_model_create_in_region(
    region: *mut vramp_region_t,
    options: *const vramp_model_options_t,
    model: *mut *mut vramp_model_t,
) -> vramp_error_t {
    guarded(|process| {
        // SAFETY: the pointers are valid or null.
        let (out, options) = unsafe { (required(model, "model")?, read_options(options)?) };
        out.write(to_handle(process.models.create_in(RegionHandle(from_handle(region)), options)?.0));
        Ok(())
    })
}

/// Waits for the work that uses the model, then drops every weight, acquired or not, and lets go of the sources.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_model_destroy(model: *mut vramp_model_t) -> vramp_error_t {
    guarded(|process| process.models.destroy(handle(model)))
}

/// Adds a weight at `offset` from the model's base, or at `VRAMP_ANY_OFFSET`, and loads nothing. Either output may be
/// null. A model has 1,048,576 weights at most.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_model_declare(
    model: *mut vramp_model_t,
    size: usize,
    source: *const vramp_source_t,
    offset: u64,
    weight: *mut vramp_weight_t,
    address: *mut vramp_address_t,
) -> vramp_error_t {
    // SAFETY: the pointers are valid or null.
    guarded(|process| unsafe {
        let (id, start) = process.models.declare(handle(model), &open(process, source, size)?, chosen(offset))?;
        write_if_wanted(weight, id);
        write_if_wanted(address, start as u64);
        Ok(())
    })
}

/// Gives a weight that is not acquired another source or size, after waiting for its last use. With
/// `VRAMP_ANY_OFFSET` it moves only if it no longer fits. No other weight moves. `address` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_model_redeclare(
    model: *mut vramp_model_t,
    weight: vramp_weight_t,
    size: usize,
    source: *const vramp_source_t,
    offset: u64,
    address: *mut vramp_address_t,
) -> vramp_error_t {
    // SAFETY: the pointers are valid or null.
    guarded(|process| unsafe {
        let start = process.models.redeclare(handle(model), weight, &open(process, source, size)?, chosen(offset))?;
        write_if_wanted(address, start as u64);
        Ok(())
    })
}

/// Removes a weight that is not acquired, after waiting for its last use. A later weight may get its number and its
/// addresses.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_model_undeclare(model: *mut vramp_model_t, weight: vramp_weight_t) -> vramp_error_t {
    guarded(|process| process.models.undeclare(handle(model), weight))
}

/// Copies `size` bytes, from `offset` in a weight, out of its source and into host memory. It uses no device memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_model_read(
    model: *mut vramp_model_t,
    weight: vramp_weight_t,
    offset: usize,
    size: usize,
    to: *mut c_void,
) -> vramp_error_t {
    // SAFETY: the pointer is null or to that many writable bytes.
    guarded(|process| process.models.read(handle(model), weight, offset, unsafe { destination(to, size) }?))
}

/// Declares the steps of a pass. `weights` lists them one after another, and `step_sizes` says how many weights each
/// has; null means one each. With no steps, the order is learned from the acquires, which is the default.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_model_set_order(
    model: *mut vramp_model_t,
    weights: *const vramp_weight_t,
    step_sizes: *const usize,
    step_count: usize,
) -> vramp_error_t {
    guarded(|process| {
        // SAFETY: each pointer is null or to a list of the length given.
        let order = unsafe { read_order(weights, step_sizes, step_count) }?;
        process.models.set_order(handle(model), order)
    })
}

/// Changes the budget, and plans for it at once. Zero removes it. One that is too small is refused with
/// `VRAMP_ERROR_OUT_OF_MEMORY`, and the message gives the smallest that would work.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_model_set_budget(model: *mut vramp_model_t, budget: usize) -> vramp_error_t {
    guarded(|process| process.models.set_budget(handle(model), nonzero(budget)))
}

/// Says whether the model would fit and how fast it would run, and loads nothing. `compute_seconds` is for a pass with
/// every weight resident. For each input, zero stands for what the model would get or has measured.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_model_estimate(
    model: *mut vramp_model_t,
    budget: usize,
    compute_seconds: f64,
    link_bytes_per_second: f64,
    estimate: *mut vramp_estimate_t,
) -> vramp_error_t {
    guarded(|process| {
        let found = process.models.estimate(handle(model), nonzero(budget), compute_seconds, link_bytes_per_second)?;
        // SAFETY: the pointer is valid or null.
        unsafe { write_sized(estimate, "estimate", &found.into()) }
    })
}

/// Loads about `most_bytes` of the weights that will stay resident, taking memory from idle models, and waits for
/// them. `remaining`, which may be null, receives how much is left. Without this call, the first pass loads them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_model_load(
    model: *mut vramp_model_t,
    most_bytes: usize,
    remaining: *mut usize,
) -> vramp_error_t {
    guarded(|process| {
        let left = process.models.load(handle(model), most_bytes)?;
        // SAFETY: the pointer is valid or null.
        unsafe { write_if_wanted(remaining, left) };
        Ok(())
    })
}

/// One step: the weights hold their bytes for the work queued on `stream` from now until they are released. Outside
/// that, an address may show another weight. Acquires nest. During a capture it succeeds only for weights that are
/// acquired already; keep those for as long as the CUDA graph lives. A default stream is that of the model's device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_model_acquire(
    model: *mut vramp_model_t,
    weights: *const vramp_weight_t,
    count: usize,
    stream: vramp_stream_t,
) -> vramp_error_t {
    guarded(|process| {
        // SAFETY: the pointer is null or to a list of that length.
        process.models.acquire(
            handle(model),
            unsafe { list(weights, count, MOST_WEIGHTS, "weights") }?,
            to_stream(stream),
        )
    })
}

/// Stops streaming a weight of which each use reads only this `share`, above 0 and up to 1. It is then resident as a
/// whole or not at all, and weights with larger shares get spare memory first. A share of 1 is for a weight that there
/// is no room for, which is never resident. Its source must be a copy. A share of zero makes it stream again, and so
/// does `vramp_model_acquire`.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_model_set_share(
    model: *mut vramp_model_t,
    weight: vramp_weight_t,
    share: f64,
) -> vramp_error_t {
    guarded(|process| process.models.set_share(handle(model), weight, share))
}

/// Like `vramp_model_acquire` for one weight, and gives the address at which kernels read it until its release. If the
/// weight has a share and is not resident, that is vramp's copy on the host, which they read across the link.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_model_acquire_in_place(
    model: *mut vramp_model_t,
    weight: vramp_weight_t,
    stream: vramp_stream_t,
    address: *mut vramp_address_t,
) -> vramp_error_t {
    guarded(|process| {
        // SAFETY: the pointer is valid or null.
        let out = unsafe { required(address, "address") }?;
        process.models.acquire_in_place(handle(model), weight, to_stream(stream)).map(|at| _ = out.write(at as u64))
    })
}

/// Asks to use a resident weight without acquiring it, for callers to whom two calls for each use are too slow. `words`
/// receives the address of two words that last as long as the weight. For each use, add 1 to the first, and then read
/// the second. If that is 1, queue work on any stream that reads the weight at its address. If it is 0, acquire as
/// usual, and ask again some time. Either way, then take 1 from the first. Keep the compiler from reordering those
/// steps, and count atomically if threads share the weight. A lease is granted only while nothing streams, and ends
/// whenever vramp wants the memory or a capture begins.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_model_lease(
    model: *mut vramp_model_t,
    weight: vramp_weight_t,
    words: *mut *mut u32,
) -> vramp_error_t {
    guarded(|process| {
        // SAFETY: the pointer is valid or null.
        let out = unsafe { required(words, "words") }?;
        process.models.lease(handle(model), weight).map(|at| _ = out.write(std::ptr::with_exposed_provenance_mut(at)))
    })
}

/// Gives how many of a weight's bytes are resident now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_model_resident_bytes(
    model: *mut vramp_model_t,
    weight: vramp_weight_t,
    bytes: *mut usize,
) -> vramp_error_t {
    guarded(|process| {
        // SAFETY: the pointer is valid or null.
        let out = unsafe { required(bytes, "bytes") }?;
        process.models.resident_bytes(handle(model), weight).map(|resident| _ = out.write(resident))
    })
}

/// Undoes one acquire of each weight. The work on them need only be queued, on `stream`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_model_release(
    model: *mut vramp_model_t,
    weights: *const vramp_weight_t,
    count: usize,
    stream: vramp_stream_t,
) -> vramp_error_t {
    guarded(|process| {
        // SAFETY: the pointer is null or to a list of that length.
        process.models.release(
            handle(model),
            unsafe { list(weights, count, MOST_WEIGHTS, "weights") }?,
            to_stream(stream),
        )
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_model_stats(model: *mut vramp_model_t, stats: *mut ModelStats) -> vramp_error_t {
    // SAFETY: the pointer is valid or null.
    guarded(|process| unsafe { write_sized(stats, "stats", &process.models.stats(handle(model))?) })
}

/// Gives it a name for out-of-memory messages and traces: UTF-8, of 256 bytes at most. Do so before its first use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_model_set_name(model: *mut vramp_model_t, name: *const c_char) -> vramp_error_t {
    // SAFETY: the pointer is null or to a terminated string.
    guarded(|process| process.models.set_name(handle(model), unsafe { super::convert::text(name, "name") }?))
}
