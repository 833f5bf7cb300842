//! A strict stand-in for `libcuda.so.1`, described in `docs/simulator.md`.
//!
//! `api` is the C surface, `exec` orders and runs queued work, and `memory` holds the bytes. All state is one
//! [`state::Sim`] behind one lock, which a call gives up only to sleep.
#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

mod api;
mod context;
mod device;
mod error;
mod exec;
mod injection;
mod memory;
mod state;
