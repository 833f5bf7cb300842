//! The one interface to the GPU driver.
//!
//! Device addresses are plain integers that no Rust reference points into, so most calls here are safe functions.
#![allow(unsafe_code)]

mod client;
mod code;
mod contexts;
mod copies;
mod host;
mod memory;
mod pointers;
mod pools;
mod streams;
pub mod table;

pub use client::{Client, HostBuffer};
pub use code::{Code, DriverError, DriverResult, twice};
pub use copies::StagingBuffer;
pub use host::{AppendOnlyBuffer, HostBytes, HostRange, SharedMemory};
pub use memory::{Grant, IpcHandle, Location, MemoryInfo, PageFeatures};
pub use pointers::PointerAttribute;
pub use pools::PoolAttribute;
pub use streams::CaptureStatus;

use crate::error::{ErrorKind, Result};
use crate::os::{DRIVER_LIBRARY, Library};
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

pub struct Driver {
    pub table: Table,
}

impl Driver {
    /// Loads the driver library without initialising it.
    pub fn open() -> Result<Self> {
        let library = Library::open(DRIVER_LIBRARY)
            .map_err(|error| ErrorKind::NoDriver.because(format!("the CUDA driver cannot be loaded: {error}")))?;
        Ok(Self { table: Table::resolve(library) })
    }
}
