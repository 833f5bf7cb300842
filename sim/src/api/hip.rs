//! Every HIP entry point: its name, CUDA's for the same call, its signature and the function behind it.
#![allow(unsafe_code)]

use super::dispatch::dispatch;
use super::library::{self, EntryPoint};
use crate::error::{NOT_READY, Result};
use crate::exec::{capture, copy, event, graph, stream};
use crate::memory::sharing::ipc;
use crate::memory::{host, linear, mapping, pointer, pool, vmm};
use crate::state::{Call, Id};
use crate::types::*;
use crate::{context, device, hip, start};

/// A failure stays with the thread until it is asked for.
#[inline(never)]
fn run(name: &'static str, body: &dyn Fn(&mut Call) -> Result) -> u32 {
    let code = dispatch(name, false, &|call| call.start_by_itself().and_then(|()| body(call)));
    if ![0, NOT_READY.0].contains(&code) {
        Call::begin().thread().last_error = code;
    }
    code
}

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> u32 {
    std::mem::take(&mut Call::begin().thread().last_error)
}

macro_rules! exports {
    ($($name:ident $(= $counterpart:ident)? ($($argument:ident: $type:ty),*) => $body:path;)*) => {
        $(#[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            run(stringify!($name), &|call| $body(call, $($argument),*))
        })*

        pub const ENTRY_POINTS: &[EntryPoint] = &[$(EntryPoint {
            name: stringify!($name),
            counterpart: stringify!($($counterpart)?),
            version: 0,
            per_thread_stream: false,
            address: $name as *const (),
        }),*];
    };
}

exports! {
    hipInit = cuInit(flags: u32) => start::init;
    hipRuntimeGetVersion(out: Ptr<i32>) => library::version;
    hipGetDeviceCount = cuDeviceGetCount(out: Ptr<i32>) => device::count;
    hipDeviceGetName = cuDeviceGetName(out: Ptr<u8>, capacity: i32, device: i32) => device::name;
    hipDeviceGetAttribute = cuDeviceGetAttribute(out: Ptr<i32>, attribute: u32, device: i32) => hip::attribute;
    hipDeviceTotalMem = cuDeviceTotalMem_v2(out: Ptr<usize>, device: i32) => device::total_memory;
    hipMemGetInfo = cuMemGetInfo_v2(free: Ptr<usize>, total: Ptr<usize>) => device::memory_info;
    hipGetDevice = cuCtxGetDevice(out: Ptr<i32>) => context::current_device;
    hipDeviceSynchronize = cuCtxSynchronize() => context::synchronize_current;
    hipSetDevice(device: i32) => hip::set_device;
    hipDeviceReset() => hip::reset;
    hipGetDevicePropertiesR0600(out: Ptr<[usize; 184]>, device: i32) => hip::properties;
    hipDeviceEnablePeerAccess(peer: i32, flags: u32) => hip::enable_peer_access;
    hipDeviceDisablePeerAccess(peer: i32) => hip::disable_peer_access;

    hipStreamCreateWithFlags = cuStreamCreate(out: Ptr<Id>, flags: u32) => stream::create;
    hipStreamDestroy = cuStreamDestroy_v2(stream: Id) => stream::destroy;
    hipStreamSynchronize = cuStreamSynchronize(stream: Id) => stream::synchronize;
    hipStreamQuery = cuStreamQuery(stream: Id) => stream::query;
    hipStreamWaitEvent = cuStreamWaitEvent(stream: Id, event: Id, flags: u32) => event::wait_in_stream;
    hipStreamGetDevice = cuStreamGetCtx(stream: Id, out: Ptr<i32>) => hip::stream_device;
    hipStreamWaitValue32(stream: Id, address: usize, value: u32, flags: u32, mask: u32) => hip::wait_value;
    hipEventCreateWithFlags = cuEventCreate(out: Ptr<Id>, flags: u32) => event::create;
    hipEventDestroy = cuEventDestroy_v2(event: Id) => event::destroy;
    hipEventRecord = cuEventRecord(event: Id, stream: Id) => event::record;
    hipEventQuery = cuEventQuery(event: Id) => event::query;
    hipEventSynchronize = cuEventSynchronize(event: Id) => event::synchronize;
    hipEventElapsedTime = cuEventElapsedTime_v2(out: Ptr<f32>, start: Id, end: Id) => event::elapsed_time;

    hipMalloc = cuMemAlloc_v2(out: Ptr<usize>, size: usize) => hip::allocate;
    hipExtMallocWithFlags(out: Ptr<usize>, size: usize, flags: u32) => hip::allocate_flagged;
    hipMallocPitch(out: Ptr<usize>, pitch: Ptr<usize>, width: usize, rows: usize) => hip::allocate_rows;
    hipMalloc3D(out: Ptr<usize>, extent: hip::Extent) => hip::allocate_volume;
    hipFree = cuMemFree_v2(address: usize) => linear::free;
    hipFreeAsync = cuMemFreeAsync(address: usize, stream: Id) => linear::free_in_stream;
    hipHostMalloc = cuMemHostAlloc(out: Ptr<usize>, size: usize, flags: u32) => host::allocate;
    hipHostFree = cuMemFreeHost(address: usize) => host::free;
    hipHostRegister = cuMemHostRegister_v2(address: usize, size: usize, flags: u32) => host::register;
    hipHostUnregister = cuMemHostUnregister(address: usize) => host::unregister;
    hipMemsetD32Async = cuMemsetD32Async(to: usize, value: u32, count: usize, stream: Id) => copy::fill_words_in_stream;
    hipMemcpyHtoD = cuMemcpyHtoD_v2(to: usize, from: usize, size: usize) => copy::upload;
    hipMemcpyDtoH = cuMemcpyDtoH_v2(to: usize, from: usize, size: usize) => copy::download;
    hipMemcpyHtoDAsync = cuMemcpyHtoDAsync_v2(to: usize, from: usize, size: usize, stream: Id)
        => copy::upload_in_stream;
    hipMemcpyDtoHAsync = cuMemcpyDtoHAsync_v2(to: usize, from: usize, size: usize, stream: Id)
        => copy::download_in_stream;
    hipMemcpyDtoDAsync = cuMemcpyDtoDAsync_v2(to: usize, from: usize, size: usize, stream: Id)
        => copy::on_device_in_stream;

    hipMemGetAllocationGranularity = cuMemGetAllocationGranularity
        (out: Ptr<usize>, properties: Ptr<AllocationProperties>, option: u32) => vmm::granularity;
    hipMemAddressReserve = cuMemAddressReserve(out: Ptr<usize>, size: usize, alignment: usize, hint: usize, flags: u64)
        => vmm::reserve;
    hipMemAddressFree = cuMemAddressFree(address: usize, size: usize) => vmm::free_reservation;
    hipMemCreate = cuMemCreate(out: Ptr<Id>, size: usize, properties: Ptr<AllocationProperties>, flags: u64)
        => hip::create;
    hipMemRelease = cuMemRelease(handle: Id) => vmm::release;
    hipMemRetainAllocationHandle = cuMemRetainAllocationHandle(out: Ptr<Id>, address: usize) => vmm::retain;
    hipMemMap = cuMemMap(address: usize, size: usize, offset: usize, handle: Id, flags: u64) => mapping::map;
    hipMemUnmap = cuMemUnmap(address: usize, size: usize) => hip::unmap;
    hipMemSetAccess = cuMemSetAccess(address: usize, size: usize, grants: Ptr<AccessDescriptor>, count: usize)
        => hip::set_access;

    hipMallocAsync = cuMemAllocAsync(out: Ptr<usize>, size: usize, stream: Id) => pool::allocate;
    hipMallocFromPoolAsync = cuMemAllocFromPoolAsync(out: Ptr<usize>, size: usize, pool: Id, stream: Id)
        => pool::allocate_from;
    hipDeviceGetDefaultMemPool = cuDeviceGetDefaultMemPool(out: Ptr<Id>, device: i32) => pool::get_default;
    hipDeviceGetMemPool = cuDeviceGetMemPool(out: Ptr<Id>, device: i32) => pool::get_current;
    hipDeviceSetMemPool = cuDeviceSetMemPool(device: i32, pool: Id) => pool::set_current;
    hipMemPoolCreate = cuMemPoolCreate(out: Ptr<Id>, properties: Ptr<PoolProperties>) => pool::create;
    hipMemPoolDestroy = cuMemPoolDestroy(pool: Id) => pool::destroy;
    hipMemPoolGetAttribute = cuMemPoolGetAttribute(pool: Id, attribute: u32, out: Untyped) => pool::get_attribute;
    hipMemPoolSetAttribute = cuMemPoolSetAttribute(pool: Id, attribute: u32, value: Untyped) => pool::set_attribute;
    hipMemPoolTrimTo = cuMemPoolTrimTo(pool: Id, keep: usize) => pool::trim;
    hipMemPoolSetAccess = cuMemPoolSetAccess(pool: Id, grants: Ptr<AccessDescriptor>, count: usize) => pool::set_access;
    hipMemPoolGetAccess = cuMemPoolGetAccess(out: Ptr<u32>, pool: Id, location: Ptr<Location>) => pool::get_access;

    hipMemGetAddressRange = cuMemGetAddressRange_v2(base: Ptr<usize>, size: Ptr<usize>, address: usize)
        => pointer::address_range;
    hipPointerGetAttribute = cuPointerGetAttribute(out: Untyped, attribute: u32, address: usize)
        => hip::pointer_attribute;
    hipPointerGetAttributes(out: Ptr<hip::Description>, address: usize) => hip::describe_pointer;
    hipIpcGetMemHandle = cuIpcGetMemHandle(out: Ptr<IpcHandle>, address: usize) => ipc::get_handle;

    hipStreamBeginCapture = cuStreamBeginCapture_v2(stream: Id, mode: u32) => capture::begin;
    hipStreamEndCapture = cuStreamEndCapture(stream: Id, out: Ptr<Id>) => capture::end;
    hipStreamIsCapturing = cuStreamIsCapturing(stream: Id, out: Ptr<u32>) => capture::status;
    hipThreadExchangeStreamCaptureMode = cuThreadExchangeStreamCaptureMode(mode: Ptr<u32>) => capture::exchange_mode;
    hipGraphInstantiateWithFlags = cuGraphInstantiateWithFlags(out: Ptr<Id>, graph: Id, flags: u64)
        => graph::instantiate;
    hipGraphLaunch = cuGraphLaunch(executable: Id, stream: Id) => graph::launch;
    hipGraphDestroy = cuGraphDestroy(graph: Id) => graph::destroy;
    hipGraphExecDestroy = cuGraphExecDestroy(executable: Id) => graph::destroy_executable;
}
