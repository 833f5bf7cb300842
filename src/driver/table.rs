//! The driver's entry points, each under the exact versioned name whose signature is declared here.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering};

use cudarc::driver::sys::CUmemAllocationProp;

use super::{
    Code, Context, CudaGraph, CudaGraphExec, Event, Grant, IpcHandle, Location, MemoryHandle, Ordinal, Pool, Stream,
};
use crate::os::Library;

/// One entry point of signature `F`. A driver that lacks it has address zero.
pub struct Entry<F> {
    pub name: &'static str,
    address: AtomicUsize,
    signature: PhantomData<F>,
}

impl<F: Copy> Entry<F> {
    fn resolve(library: Library, name: &'static str) -> Self {
        Self { name, address: AtomicUsize::new(library.address_of(name).unwrap_or(0)), signature: PhantomData }
    }

    #[inline]
    pub fn function(&self) -> Option<F> {
        let address = self.address.load(Ordering::Acquire);
        // SAFETY: `F` is a function pointer type, and a non-zero address is code with that signature.
        (address != 0).then(|| unsafe { std::mem::transmute_copy(&address) })
    }

    /// Where calls go. Storing a trampoline here keeps vramp's own calls out of its hooks.
    ///
    /// # Safety
    /// Only the address of code with the signature `F`, valid for the life of the process, may be stored.
    pub unsafe fn target(&self) -> &AtomicUsize {
        &self.address
    }
}

/// Calls an entry point and gives its `Code`. The caller supplies the `unsafe` block.
macro_rules! invoke {
    ($entry:expr $(, $argument:expr)* $(,)?) => {
        match $entry.function() {
            Some(function) => function($($argument),*),
            None => $crate::driver::Code::NOT_SUPPORTED,
        }
    };
}

/// Like `invoke!`, but gives a `DriverResult` that names the call.
macro_rules! call {
    ($entry:expr $(, $argument:expr)* $(,)?) => {
        match $crate::driver::table::invoke!($entry $(, $argument)*) {
            $crate::driver::Code::SUCCESS => Ok(()),
            code => Err($crate::driver::DriverError { call: $entry.name, code }),
        }
    };
}

pub(crate) use {call, invoke};

macro_rules! entry_points {
    ($($field:ident = $name:literal ($($argument:ty),*);)*) => {
        pub struct Table {
            $(pub $field: Entry<unsafe extern "C" fn($($argument),*) -> Code>,)*
        }

        impl Table {
            pub(super) fn resolve(library: Library) -> Self {
                Self { $($field: Entry::resolve(library, $name),)* }
            }
        }
    };
}

entry_points! {
    init = "cuInit"(u32);
    device_count = "cuDeviceGetCount"(*mut i32);
    device_name = "cuDeviceGetName"(*mut u8, i32, Ordinal);
    device_attribute = "cuDeviceGetAttribute"(*mut i32, u32, Ordinal);
    device_total = "cuDeviceTotalMem_v2"(*mut usize, Ordinal);

    primary_state = "cuDevicePrimaryCtxGetState"(Ordinal, *mut u32, *mut i32);
    primary_retain = "cuDevicePrimaryCtxRetain"(*mut Context, Ordinal);
    primary_release = "cuDevicePrimaryCtxRelease_v2"(Ordinal);
    primary_release_v1 = "cuDevicePrimaryCtxRelease"(Ordinal);
    primary_reset = "cuDevicePrimaryCtxReset_v2"(Ordinal);
    primary_reset_v1 = "cuDevicePrimaryCtxReset"(Ordinal);
    context_create = "cuCtxCreate_v2"(*mut Context, u32, Ordinal);
    context_create_v3 = "cuCtxCreate_v3"(*mut Context, usize, i32, u32, Ordinal);
    context_create_v4 = "cuCtxCreate_v4"(*mut Context, usize, u32, Ordinal);
    context_destroy = "cuCtxDestroy_v2"(Context);
    context_destroy_v1 = "cuCtxDestroy"(Context);
    enable_peer = "cuCtxEnablePeerAccess"(Context, u32);
    disable_peer = "cuCtxDisablePeerAccess"(Context);
    context_current = "cuCtxGetCurrent"(*mut Context);
    context_set = "cuCtxSetCurrent"(Context);
    context_push = "cuCtxPushCurrent_v2"(Context);
    context_pop = "cuCtxPopCurrent_v2"(*mut Context);
    context_device = "cuCtxGetDevice"(*mut Ordinal);
    context_synchronize = "cuCtxSynchronize"();
    context_record = "cuCtxRecordEvent"(Context, Event);

    alloc = "cuMemAlloc_v2"(*mut usize, usize);
    alloc_pitch = "cuMemAllocPitch_v2"(*mut usize, *mut usize, usize, usize, u32);
    free = "cuMemFree_v2"(usize);
    alloc_async = "cuMemAllocAsync"(*mut usize, usize, Stream);
    alloc_async_ptsz = "cuMemAllocAsync_ptsz"(*mut usize, usize, Stream);
    alloc_from_pool = "cuMemAllocFromPoolAsync"(*mut usize, usize, Pool, Stream);
    alloc_from_pool_ptsz = "cuMemAllocFromPoolAsync_ptsz"(*mut usize, usize, Pool, Stream);
    free_async = "cuMemFreeAsync"(usize, Stream);
    free_async_ptsz = "cuMemFreeAsync_ptsz"(usize, Stream);
    memory_info = "cuMemGetInfo_v2"(*mut usize, *mut usize);

    default_pool = "cuDeviceGetDefaultMemPool"(*mut Pool, Ordinal);
    current_pool = "cuDeviceGetMemPool"(*mut Pool, Ordinal);
    set_current_pool = "cuDeviceSetMemPool"(Ordinal, Pool);
    set_location_pool = "cuMemSetMemPool"(*mut Location, u32, Pool);
    pool_destroy = "cuMemPoolDestroy"(Pool);
    pool_get_access = "cuMemPoolGetAccess"(*mut u32, Pool, *const Location);
    pool_set_access = "cuMemPoolSetAccess"(Pool, *const Grant, usize);
    pool_get = "cuMemPoolGetAttribute"(Pool, u32, *mut c_void);
    pool_set = "cuMemPoolSetAttribute"(Pool, u32, *mut c_void);
    pool_trim = "cuMemPoolTrimTo"(Pool, usize);

    granularity = "cuMemGetAllocationGranularity"(*mut usize, *const CUmemAllocationProp, u32);
    address_reserve = "cuMemAddressReserve"(*mut usize, usize, usize, usize, u64);
    address_free = "cuMemAddressFree"(usize, usize);
    create = "cuMemCreate"(*mut MemoryHandle, usize, *const CUmemAllocationProp, u64);
    release = "cuMemRelease"(MemoryHandle);
    map = "cuMemMap"(usize, usize, usize, MemoryHandle, u64);
    unmap = "cuMemUnmap"(usize, usize);
    set_access = "cuMemSetAccess"(usize, usize, *const Grant, usize);
    retain_handle = "cuMemRetainAllocationHandle"(*mut MemoryHandle, usize);
    export_handle = "cuMemExportToShareableHandle"(*mut c_void, MemoryHandle, u32, u64);
    import_handle = "cuMemImportFromShareableHandle"(*mut MemoryHandle, usize, u32);

    address_range = "cuMemGetAddressRange_v2"(*mut usize, *mut usize, usize);
    pointer_get = "cuPointerGetAttribute"(*mut c_void, u32, usize);
    pointer_get_several = "cuPointerGetAttributes"(u32, *const u32, *const *mut c_void, usize);
    pointer_set = "cuPointerSetAttribute"(*const c_void, u32, usize);
    ipc_get = "cuIpcGetMemHandle"(*mut IpcHandle, usize);
    ipc_open = "cuIpcOpenMemHandle_v2"(*mut usize, IpcHandle, u32);
    ipc_open_v1 = "cuIpcOpenMemHandle"(*mut usize, IpcHandle, u32);
    ipc_close = "cuIpcCloseMemHandle"(usize);

    stream_create = "cuStreamCreate"(*mut Stream, u32);
    stream_destroy = "cuStreamDestroy_v2"(Stream);
    stream_destroy_v1 = "cuStreamDestroy"(Stream);
    stream_context = "cuStreamGetCtx"(Stream, *mut Context);
    stream_synchronize = "cuStreamSynchronize"(Stream);
    stream_wait_event = "cuStreamWaitEvent"(Stream, Event, u32);
    stream_wait_value = "cuStreamWaitValue32_v2"(Stream, usize, u32, u32);
    event_create = "cuEventCreate"(*mut Event, u32);
    event_destroy = "cuEventDestroy_v2"(Event);
    event_record = "cuEventRecord"(Event, Stream);
    event_query = "cuEventQuery"(Event);
    event_synchronize = "cuEventSynchronize"(Event);
    event_elapsed = "cuEventElapsedTime_v2"(*mut f32, Event, Event);
    event_elapsed_v1 = "cuEventElapsedTime"(*mut f32, Event, Event);

    is_capturing = "cuStreamIsCapturing"(Stream, *mut u32);
    exchange_capture_mode = "cuThreadExchangeStreamCaptureMode"(*mut u32);
    begin_capture_v1 = "cuStreamBeginCapture"(Stream);
    begin_capture_v1_ptsz = "cuStreamBeginCapture_ptsz"(Stream);
    begin_capture = "cuStreamBeginCapture_v2"(Stream, u32);
    begin_capture_ptsz = "cuStreamBeginCapture_v2_ptsz"(Stream, u32);
    begin_capture_to = "cuStreamBeginCaptureToGraph"(Stream, CudaGraph, usize, usize, usize, u32);
    begin_capture_to_ptsz = "cuStreamBeginCaptureToGraph_ptsz"(Stream, CudaGraph, usize, usize, usize, u32);
    end_capture = "cuStreamEndCapture"(Stream, *mut CudaGraph);
    end_capture_ptsz = "cuStreamEndCapture_ptsz"(Stream, *mut CudaGraph);
    graph_instantiate = "cuGraphInstantiateWithFlags"(*mut CudaGraphExec, CudaGraph, u64);
    graph_launch = "cuGraphLaunch"(CudaGraphExec, Stream);
    graph_destroy = "cuGraphDestroy"(CudaGraph);
    graph_exec_destroy = "cuGraphExecDestroy"(CudaGraphExec);

    host_alloc = "cuMemHostAlloc"(*mut *mut c_void, usize, u32);
    host_free = "cuMemFreeHost"(usize);
    host_register = "cuMemHostRegister_v2"(usize, usize, u32);
    host_unregister = "cuMemHostUnregister"(usize);
    fill_async = "cuMemsetD32Async"(usize, u32, usize, Stream);
    upload = "cuMemcpyHtoD_v2"(usize, *const c_void, usize);
    upload_async = "cuMemcpyHtoDAsync_v2"(usize, usize, usize, Stream);
    download = "cuMemcpyDtoH_v2"(*mut c_void, usize, usize);
    download_async = "cuMemcpyDtoHAsync_v2"(*mut c_void, usize, usize, Stream);
    copy_async = "cuMemcpyDtoDAsync_v2"(usize, usize, usize, Stream);
}
