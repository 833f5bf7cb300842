//! A drop-in GPU memory manager. `docs/architecture.md` follows one allocation through these layers.
//!
//! The stable interfaces are the C ABI, the Python package and the command. The Rust API serves this workspace only.

// Each layer uses only those listed after it. The header's generator knows types by their bare names, so it is kept
// out of the layers that have none for it.
mod capi;

/// cbindgen:ignore
pub mod hooks;

/// cbindgen:ignore
pub mod process;

/// cbindgen:ignore
pub mod api;

/// cbindgen:ignore
mod cuda;

/// cbindgen:ignore
mod device;

/// cbindgen:ignore
mod pager;

pub mod report;

pub mod clients;

/// cbindgen:ignore
pub mod residency;

/// cbindgen:ignore
mod timeline;

/// cbindgen:ignore
mod arena;

/// cbindgen:ignore
pub mod transfer;

/// cbindgen:ignore
mod host_budget;

/// cbindgen:ignore
mod turns;

/// cbindgen:ignore
pub mod control;

/// cbindgen:ignore
mod gate;

/// cbindgen:ignore
pub mod forecast;

/// cbindgen:ignore
pub mod plan;

/// cbindgen:ignore
pub mod driver;

/// cbindgen:ignore
pub mod trace;

/// cbindgen:ignore
pub mod output;

/// cbindgen:ignore
pub mod settings;

/// cbindgen:ignore
mod poison;

/// cbindgen:ignore
mod sync;

/// cbindgen:ignore
pub mod os;

mod index;

pub mod size;

pub mod error;
