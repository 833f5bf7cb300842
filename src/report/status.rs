//! What a running program tells the command about itself.

use serde::{Deserialize, Serialize};

use super::stats::DeviceStats;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub command: Vec<String>,
    /// Those that it has used.
    pub devices: Vec<DeviceStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DeviceStatus {
    pub is_asleep: bool,
    pub takes_turns: bool,
    /// For its turn.
    pub is_waiting: bool,
    /// What keeps it above its cap, if it is.
    pub over_cap: Option<String>,
    #[serde(flatten)]
    pub stats: DeviceStats,
}
