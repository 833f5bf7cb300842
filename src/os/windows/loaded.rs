//! The libraries that are loaded.

use std::path::PathBuf;

use super::{CUDA_LIBRARY, HIP_LIBRARIES, Library, NVML_LIBRARY};

/// Those of the GPU's libraries whose names begin with one of these.
pub fn named(stems: &[&str]) -> Vec<PathBuf> {
    let all = [CUDA_LIBRARY, NVML_LIBRARY].into_iter().chain(HIP_LIBRARIES.iter().copied());
    let wanted = all.filter(|name| stems.iter().any(|stem| name.starts_with(stem)));
    wanted.filter(|name| Library::already_loaded(name).is_some()).map(PathBuf::from).collect()
}

/// Windows has one namespace.
pub fn out_of_reach(_: &[&str]) -> Vec<PathBuf> {
    Vec::new()
}
