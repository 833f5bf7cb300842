//! Searches for a sequence of C API calls and hooked allocations that upsets the books or the simulator.
#![no_main]

#[path = "../../tests/behaviour/c_api/abi.rs"]
mod abi;
#[path = "../../tests/behaviour/c_api/program.rs"]
mod program;

#[path = "../../tests/behaviour/support"]
#[allow(dead_code)]
mod support {
    mod gpu;
    mod simulator;

    pub use gpu::{Block, Gpu};
    pub use vramp::driver::{Code, Ordinal, Stream};
    pub use vramp::size::{GIB, KIB, MIB};

    /// Hooks are never removed, so all inputs share one instance.
    pub static GPU: std::sync::LazyLock<Gpu> =
        std::sync::LazyLock::new(|| Gpu::attach(Some(simulator::Simulator::load())));
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| program::play(&support::GPU, bytes));
