//! Memory at fixed addresses: regions, whose pages come and go, and scratch buffers, which only grow.

mod priorities;
mod region;
mod scratch;

pub use priorities::{Callbacks, Eviction, PageOut, Reach, Regions, Victims};
pub use region::{PageOutCallback, PageState, Region, RegionOptions, RegionStats, Signature};
pub use scratch::Scratch;
