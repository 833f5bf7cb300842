//! What makes vramp's memory answer like the driver's. Each file stands for one family of the driver's calls.

pub mod allocate;
mod answer;
pub mod capture;
mod contexts;
mod counted;
pub mod driver_room;
pub mod free;
pub mod gated;
mod ipc;
mod launches;
pub mod memory_info;
pub mod peers;
pub mod pointers;
mod pools;
mod program_pages;
pub mod routes;
mod spill;
pub mod stand_ins;

pub use answer::Answer;
pub use contexts::Contexts;
pub use ipc::Ipc;
pub use launches::Launches;
pub use pools::{Pools, release_disused};
pub use program_pages::ProgramPages;
