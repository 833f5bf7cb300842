//! Memory that other processes can open.

pub mod ipc;
pub mod share;
