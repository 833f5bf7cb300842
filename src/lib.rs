//! A drop-in GPU memory manager. `docs/architecture.md` follows one allocation through these layers.
//!
//! The stable interfaces are the C ABI, the Python package and the command. The Rust API serves this workspace only.

// Each layer uses only those listed after it.
mod capi;

pub mod hooks;

pub mod runtime;

pub mod graph;

pub mod weights;

mod heap;

mod arena;

pub mod plan;

pub mod driver;

pub mod os;

mod sync;

mod index;

pub mod size;

pub mod error;
