//! The allocators behind `cuMemAlloc` and `cuMemAllocAsync`.
//!
//! They are separate because the driver's are: a pool has its own statistics, trim and access rights.

mod bins;
mod ordered;
mod plain;
mod segments;
mod spill;
mod zone;

pub use ordered::{OrderedBlock, OrderedHeap};
pub use plain::{PlainBlock, PlainHeap};

/// Every block starts at a multiple of this, as the driver's do.
pub const ALIGNMENT: usize = 512;
pub const LARGEST_SMALL_BLOCK: usize = crate::size::MIB;
