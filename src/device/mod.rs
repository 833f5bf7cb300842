//! The devices in use: what each one's lock guards, and the way from a context, a stream or a handle to its device.

mod allocations;
mod blocks;
mod captures;
mod contexts;
mod exports;
mod list;
mod passing;
mod peerings;
mod pool;
mod setup;
mod stash;
mod streams;
mod tables;

pub use allocations::{Allocation, Labels, Source, new_buffer_id};
pub use blocks::Blocks;
pub use captures::OpenCapture;
pub use list::{Devices, needs_gate};
pub use peerings::{Peering, Peerings};
pub use setup::{Device, limits};
pub use streams::OnStream;
pub use tables::Locked;
