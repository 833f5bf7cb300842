//! The one interface to the GPU driver, with CUDA or HIP behind it.
//!
//! Device addresses are plain integers that no Rust reference points into, so most calls here are safe functions.
#![allow(unsafe_code)]

mod choice;
mod client;
mod code;
mod contexts;
mod copies;
pub mod hip;
mod host;
mod memory;
pub mod nvml;
mod pointers;
mod pools;
pub mod shapes;
mod stream_key;
mod streams;
pub mod table;

pub use choice::{Backend, chosen};
pub use client::{Client, HostBuffer};
pub use code::{Code, DriverError, DriverResult, twice};
pub use copies::StagingBuffer;
pub use host::{AppendOnlyBuffer, HostBytes, HostRange, SharedMemory};
pub use memory::{Grant, IpcHandle, Location, MemoryInfo, PageFeatures};
pub use pointers::PointerAttribute;
pub use pools::{PoolAttribute, PoolPolicy, PoolProperties};
pub use stream_key::StreamKey;
pub use streams::CaptureStatus;

use crate::os::Library;
use table::Table;

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident),* $(,)?) => {$(
        $(#[$doc])*
        #[repr(transparent)]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub struct $name(pub usize);
    )*};
}

handles! {
    Context,
    /// A share of a device, within its primary context. It has a `Context` of its own too.
    GreenContext,
    Stream,
    Event,
    Pool,
    /// Physical memory from `cuMemCreate`.
    MemoryHandle,
    CudaGraph,
    CudaGraphExec,
}

/// A device's ordinal, as the driver counts them.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ordinal(pub i32);

impl Stream {
    pub const NULL: Self = Self(0);
    pub const LEGACY: Self = Self(1);
    pub const PER_THREAD: Self = Self(2);

    /// Replaces the null handle, whose meaning depends on the entry point, with the one it stands for.
    #[inline]
    pub fn or(self, default: Self) -> Self {
        if self == Self::NULL { default } else { self }
    }

    /// Whether the handle means a different stream in each context.
    #[inline]
    pub fn is_default(self) -> bool {
        self.0 <= Self::PER_THREAD.0
    }
}

/// What may not be assumed of a back end.
#[derive(Clone, Copy)]
pub struct Quirks {
    /// It may not show one page at two addresses, or pages of several sizes in one reservation. Only a trial tells.
    pub mapping_is_in_doubt: bool,
    /// It may keep a released page's memory until the reservation is freed. Only a trial tells.
    pub may_hold_memory: bool,
    /// Reserving fails once addresses have come and gone too often, so none are ever given back.
    pub addresses_wear_out: bool,
    /// One call unmaps, or grants access to, only one mapping.
    pub one_mapping_per_call: bool,
    pub lacks_host_pages: bool,
}

pub struct Driver {
    pub table: Table,
    pub backend: Backend,
    pub library: Library,
}

impl Driver {
    /// Whose calls go the same way for now.
    pub fn duplicate(&self) -> Self {
        Self { table: self.table.duplicate(), ..*self }
    }

    #[inline]
    pub fn is_hip(&self) -> bool {
        self.backend == Backend::Hip
    }

    pub fn quirks(&self) -> Quirks {
        let is_hip = self.is_hip();
        Quirks {
            mapping_is_in_doubt: is_hip,
            may_hold_memory: is_hip && cfg!(target_os = "linux"),
            addresses_wear_out: is_hip && cfg!(windows),
            one_mapping_per_call: is_hip,
            lacks_host_pages: is_hip,
        }
    }

    /// The handle to give the driver. Older HIP knows the legacy stream only as null.
    #[inline]
    pub fn native(&self, stream: Stream) -> Stream {
        if stream == Stream::LEGACY && self.is_hip() { Stream::NULL } else { stream }
    }
}
