//! Where bytes live, the calls that allocate them, and who may touch them.

pub mod access;
pub mod host;
pub mod ipc;
pub mod linear;
pub mod mapping;
pub mod os;
pub mod pointer;
pub mod pool;
mod ranges;
pub mod share;
pub mod span;
mod store;
pub mod vmm;
