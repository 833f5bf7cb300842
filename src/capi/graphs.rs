//! Malloc graphs.

use std::ffi::c_char;

use super::convert::{self, from_handle, required, text, to_handle, vramp_stream_t, write_if_wanted, write_sized};
use super::errors::{guarded, vramp_error_t};
use crate::api::GraphHandle;
use crate::clients::graph::{GraphOptions, GraphStats};
use crate::error::ErrorKind;

/// Remembers the stream-ordered allocations of each scope, and replays them at the same addresses.
pub struct vramp_graph_t;

/// A graph flag: `vramp_graph_pop` reports a break as `VRAMP_ERROR_GRAPH_BREAK`.
pub const VRAMP_GRAPH_STRICT: u64 = 1;

/// A graph flag: the CUDA graphs that are captured in its scopes never run at the same time, as when they are all
/// launched on one stream. They then share their scratch memory.
pub const VRAMP_GRAPH_SERIAL_CAPTURES: u64 = 2;

/// A graph flag, for finding breaks: an allocation that is a break fails as if memory had run out.
pub const VRAMP_GRAPH_REFUSE_BREAKS: u64 = 4;

fn handle(graph: *mut vramp_graph_t) -> GraphHandle {
    GraphHandle(from_handle(graph))
}

/// Makes a graph that watches `stream`, with no pass open and no memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_graph_create(
    stream: vramp_stream_t,
    flags: u64,
    graph: *mut *mut vramp_graph_t,
) -> vramp_error_t {
    guarded(|process| {
        // SAFETY: the pointer is valid or null.
        let out = unsafe { required(graph, "graph") }?;
        let known = [VRAMP_GRAPH_STRICT, VRAMP_GRAPH_SERIAL_CAPTURES, VRAMP_GRAPH_REFUSE_BREAKS];
        if flags & !known.iter().sum::<u64>() != 0 {
            return Err(ErrorKind::InvalidArgument.because(format!("{flags:#x} has unknown graph flags")));
        }
        let [strict, serial_captures, refuses_breaks] = known.map(|flag| flags & flag != 0);
        let options = GraphOptions { strict, serial_captures, refuses_breaks };
        out.write(to_handle(process.graphs.create(convert::stream(stream), options)?.0));
        Ok(())
    })
}

/// Like `vramp_graph_reset`, and the handle dies. Any thread may call it.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_graph_destroy(graph: *mut vramp_graph_t) -> vramp_error_t {
    guarded(|process| process.graphs.destroy(handle(graph)))
}

/// Begins a pass by opening the root scope. Until it is popped, this thread's stream-ordered allocations on the
/// watched stream go through the graph. A thread can have one pass open on each device.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_graph_begin(graph: *mut vramp_graph_t) -> vramp_error_t {
    guarded(|process| process.graphs.begin_pass(handle(graph)))
}

/// Opens a scope inside the current one. Scopes nest 256 deep, and a name is UTF-8 of 256 bytes at most.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_graph_push(graph: *mut vramp_graph_t, name: *const c_char) -> vramp_error_t {
    // SAFETY: the pointer is valid or null.
    guarded(|process| process.graphs.push_scope(handle(graph), unsafe { text(name, "name") }?))
}

/// Closes the innermost scope; closing the root ends the pass. What is still live stays valid until it is freed.
/// `broke`, which may be null, receives whether this visit departed from every earlier one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_graph_pop(graph: *mut vramp_graph_t, broke: *mut bool) -> vramp_error_t {
    // SAFETY: the pointer is valid or null.
    guarded(|process| process.graphs.pop_scope(handle(graph)).map(|value| unsafe { write_if_wanted(broke, value) }))
}

/// Leaves allocations to the heap, unrecorded, until `vramp_graph_resume` or the end of the pass. Pauses do not nest.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_graph_pause(graph: *mut vramp_graph_t) -> vramp_error_t {
    guarded(|process| process.graphs.set_paused(handle(graph), true))
}

#[unsafe(no_mangle)]
pub extern "C" fn vramp_graph_resume(graph: *mut vramp_graph_t) -> vramp_error_t {
    guarded(|process| process.graphs.set_paused(handle(graph), false))
}

/// Watches another stream of the same device. The streams need not be ordered.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_graph_set_stream(graph: *mut vramp_graph_t, stream: vramp_stream_t) -> vramp_error_t {
    guarded(|process| process.graphs.set_stream(handle(graph), convert::stream(stream)))
}

/// Closes every scope, from any thread and any state. Live allocations stay valid, and the graph stays usable.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_graph_abort(graph: *mut vramp_graph_t) -> vramp_error_t {
    guarded(|process| process.graphs.abort_pass(handle(graph)))
}

/// Aborts, forgets everything, and gives back all memory but that under live allocations, after waiting for its
/// last use. First destroy the CUDA graphs that were captured inside its scopes.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_graph_reset(graph: *mut vramp_graph_t) -> vramp_error_t {
    guarded(|process| process.graphs.reset(handle(graph)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_graph_stats(graph: *mut vramp_graph_t, stats: *mut GraphStats) -> vramp_error_t {
    // SAFETY: the pointer is valid or null.
    guarded(|process| unsafe { write_sized(stats, "stats", &process.graphs.stats(handle(graph))?) })
}
