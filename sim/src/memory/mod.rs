//! The calls that allocate and map memory, and who may touch it.

pub mod access;
pub mod host;
pub mod linear;
pub mod mapping;
pub mod pointer;
pub mod pool;
#[cfg_attr(not(all(target_os = "linux", target_arch = "x86_64")), path = "no_sharing.rs")]
pub mod sharing;
pub mod vmm;
