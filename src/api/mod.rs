//! The calls that a program makes on vramp itself. Each finds its device, and puts one client to work.

mod copies;
mod graphs;
mod host_buffers;
mod limits;
mod listeners;
mod models;
mod planning;
mod regions;
mod scratch;
mod spreading;
mod streaming;
mod unified;

pub use copies::{Copies, FileHandle};
pub use graphs::{GraphHandle, Graphs};
pub use host_buffers::{HostBufferHandle, HostBuffers};
pub use listeners::{Dropped, ListenerHandle, Listeners};
pub use models::Models;
pub use planning::ModelHandle;
pub use regions::{RegionHandle, Regions, look_for_room};
pub use scratch::{ScratchBuffers, ScratchHandle};
