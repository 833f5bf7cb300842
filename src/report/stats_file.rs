//! The file that the statistics are written to at exit.

use std::path::Path;

use serde::Serialize;

use super::stats::DeviceStats;
use crate::os;
use crate::output::{self, Kind};

const STATS_FILE_FORMAT: &str = "vramp-stats";
/// Raised when a field changes its meaning or goes. New fields do not raise it.
const STATS_FILE_VERSION: u32 = 1;

/// The whole file must be statistics. A log that merely begins with some is not vramp's to replace.
pub const STATS_FILE: Kind = Kind {
    name: "a statistics file",
    recognises: |content| {
        serde_json::from_slice::<serde_json::Value>(content).is_ok_and(|file| file["format"] == STATS_FILE_FORMAT)
    },
};

#[derive(Serialize)]
struct StatsFile {
    format: &'static str,
    version: u32,
    pid: u32,
    devices: Vec<DeviceStats>,
}

pub fn write_stats_file(path: &Path, devices: Vec<DeviceStats>) {
    let pid = std::process::id();
    let path = output::for_this_process(path);
    let text = serde_json::to_string_pretty(&StatsFile {
        format: STATS_FILE_FORMAT,
        version: STATS_FILE_VERSION,
        pid,
        devices,
    });
    let write = |text: String| output::write_whole(&path, STATS_FILE, (text + "\n").as_bytes());
    if let Err(error) = text.map_err(std::io::Error::from).and_then(write) {
        os::tell_user(format_args!("cannot write statistics to {}: {error}", path.display()));
    }
}
