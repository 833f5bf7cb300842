//! Memory at fixed addresses: regions, whose pages come and go; models, which vramp loads itself; and
//! scratch buffers, which only grow.

mod model;
mod models;
mod priorities;
mod region;
mod scratch;

pub use model::{HeapUse, MOST_WEIGHTS, Model, ModelOptions, ModelStats, Piece, Supply, Urgency};
pub use models::Models;
pub use priorities::{Callbacks, Eviction, PageOut, Reach, Regions, Victims};
pub use region::{PageOutCallback, PageState, Region, RegionOptions, RegionStats, Signature};
pub use scratch::Scratch;
