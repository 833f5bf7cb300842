//! Statistics, the trace and the words for a failure. It only reads.

/// cbindgen:ignore
mod explain;
/// cbindgen:ignore
mod refusals;
mod stats;
/// cbindgen:ignore
mod stats_file;
/// cbindgen:ignore
mod status;
/// cbindgen:ignore
mod traced;

pub use explain::{Spill, explain, explain_allocation, explain_excess};
pub use refusals::Refusals;
pub use stats::{DeviceStats, holdings};
pub use stats_file::{STATS_FILE, write_stats_file};
pub use status::{DeviceStatus, Status};
pub use traced::{ScopeEnd, Traced, trace_span};
