//! Where each of a device's bytes lies, and who gives way when memory is short.
//!
//! [`Residency`] is the table. Nothing that takes it by `&mut` waits or evicts: what cannot go on rolls back and
//! returns a [`Need`]. [`Locked`] is the table under its lock. It meets the need, with the lock let go for every wait,
//! copy and callback, and asks again.

mod addresses;
mod clients;
mod digest;
mod driver_pools;
mod extents;
mod fixing;
mod hold;
mod host_store;
mod lending;
mod lock;
mod mapping;
mod movable;
mod mover;
mod napping;
mod need;
mod owned;
mod owners;
mod paging;
mod pool;
mod reclaim;
mod request;
mod retiring;
mod saving;
mod sharing;
mod sleeping;
mod spilling;
mod swap;
mod table;
mod trial;
mod twins;
mod victims;
mod waiting;

pub use clients::{Asker, Cause, Clients, Holdings, Loss, Spare};
pub use extents::ExtentId;
pub use host_store::HostStore;
pub use lock::{Lock, Locked, State};
pub use mapping::pieces;
pub use movable::{Movable, MoveCounts};
pub use mover::in_callback;
pub use need::{Claim, Failure, Need};
pub use owners::{Home, MOST_DEVICES, Owner, OwnerId, PageOutCallback};
pub use reclaim::{Step, Terms};
pub use request::Requester;
pub use table::Residency;
pub use victims::{Callbacks, Reach, Victims};
pub use waiting::{LONG_WAIT, Patience};
