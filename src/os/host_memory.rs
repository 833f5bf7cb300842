//! How much host memory the process could have.

use std::path::PathBuf;
use std::sync::LazyLock;

pub use super::reading::Reading;

/// For tests: a folder with Linux's `proc` and `sys` trees, to read in place of the system's figures. A release build
/// has none.
static TEST_ROOT: LazyLock<Option<PathBuf>> =
    LazyLock::new(
        || if cfg!(debug_assertions) { std::env::var_os("VRAMP_TEST_ROOT").map(PathBuf::from) } else { None },
    );

/// Call on the program's thread. Reading the environment on another would race with its `setenv`.
pub fn read_environment() {
    LazyLock::force(&TEST_ROOT);
}

impl Reading {
    pub fn now() -> Self {
        TEST_ROOT.as_deref().map_or_else(super::memory::reading, Self::under)
    }
}
