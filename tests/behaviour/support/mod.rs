mod gpu;
mod network;
mod process;
mod simulator;

pub use gpu::{Block, Gate, Gpu};
pub use network::Network;
pub use process::Machine;
pub use simulator::ALWAYS;
pub use vramp::driver::{Code, Ordinal, Stream};
pub use vramp::error::ErrorKind;
pub use vramp::size::{GIB, KIB, MIB};
