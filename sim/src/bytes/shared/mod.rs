//! Device memory as memory files, really mapped: the host can dereference it, and other processes can open it.

mod addresses;
mod os;
mod store;

pub use addresses::AddressRange;
pub use os::{after_fork_in_child, duplicate, page_size};
pub use store::Store;

pub const CAN_SHARE: bool = true;
