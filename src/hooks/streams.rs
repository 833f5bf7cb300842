//! The hooks that follow the lives of streams and captures. They pass every call on unchanged.

use super::reply::guarded;
use crate::cuda::capture;
use crate::driver::table::{Entry, invoke};
use crate::driver::{Code, CudaGraph, Stream};
use crate::process::Process;

fn destroy(process: &Process, entry: &Entry<unsafe extern "C" fn(Stream) -> Code>, stream: Stream) -> Code {
    process.devices.forget_stream(stream);
    // SAFETY: the argument is the caller's.
    unsafe { invoke!(entry, stream) }
}

pub extern "C" fn stream_destroy(stream: Stream) -> Code {
    guarded(|process| destroy(process, &process.driver().table.stream_destroy, stream))
}

pub extern "C" fn stream_destroy_v1(stream: Stream) -> Code {
    guarded(|process| destroy(process, &process.driver().table.stream_destroy_v1, stream))
}

/// Defines hooks that wrap the original call in a function of `capture`. Each is named after its entry point.
macro_rules! capture_hooks {
    ($($name:ident($($argument:ident: $type:ty),*) = $method:ident, $default:ident;)*) => {$(
        pub unsafe extern "C" fn $name(stream: Stream $(, $argument: $type)*) -> Code {
            guarded(|process| {
                // SAFETY: the arguments are the caller's.
                let original = || unsafe { invoke!(process.driver().table.$name, stream $(, $argument)*) };
                capture::$method(&process.devices, stream.or(Stream::$default), original)
            })
        }
    )*};
}

capture_hooks! {
    begin_capture_v1() = begin, LEGACY;
    begin_capture_v1_ptsz() = begin, PER_THREAD;
    begin_capture(mode: u32) = begin, LEGACY;
    begin_capture_ptsz(mode: u32) = begin, PER_THREAD;
    begin_capture_to(graph: CudaGraph, nodes: usize, edges: usize, count: usize, mode: u32) = begin, LEGACY;
    begin_capture_to_ptsz(graph: CudaGraph, nodes: usize, edges: usize, count: usize, mode: u32) = begin, PER_THREAD;
    begin_recapture(mode: u32, graph: CudaGraph, callback: usize, data: usize) = begin, LEGACY;
    begin_recapture_ptsz(mode: u32, graph: CudaGraph, callback: usize, data: usize) = begin, PER_THREAD;
    begin_graphics_capture(parameters: usize) = begin, LEGACY;
    begin_graphics_capture_ptsz(parameters: usize) = begin, PER_THREAD;
    end_graphics_capture() = end, LEGACY;
    end_graphics_capture_ptsz() = end, PER_THREAD;
    end_capture(graph: *mut CudaGraph) = end, LEGACY;
    end_capture_ptsz(graph: *mut CudaGraph) = end, PER_THREAD;
}
