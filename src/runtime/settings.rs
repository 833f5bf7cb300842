//! The settings, and the environment variables that carry them.

use std::path::PathBuf;
use std::str::FromStr;

use crate::arena::Limits;
use crate::error::{Error, ErrorKind};
use crate::size::{DeviceSizes, MIB};

pub const MAX_VRAM_VARIABLE: &str = "VRAMP_MAX_VRAM";
pub const HEADROOM_VARIABLE: &str = "VRAMP_HEADROOM";
pub const MODE_VARIABLE: &str = "VRAMP_MODE";
pub const STATS_VARIABLE: &str = "VRAMP_STATS";
pub const LOG_VARIABLE: &str = "VRAMP_LOG";

const DEFAULT_HEADROOM: usize = 256 * MIB;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// Allocations are served from the arena.
    #[default]
    Arena,
    /// The driver serves allocations outside a malloc graph. They are counted, capped and evicted for.
    Count,
    /// Nothing is hooked. Calls to vramp still succeed, so that a program that makes them keeps working.
    Off,
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().to_ascii_lowercase().as_str() {
            "arena" => Ok(Self::Arena),
            "count" => Ok(Self::Count),
            "off" => Ok(Self::Off),
            _ => Err(ErrorKind::InvalidArgument.because(format!("{text:?} is not a mode; use arena, count or off"))),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub max_vram: DeviceSizes,
    pub headroom: DeviceSizes,
    pub mode: Mode,
    pub stats_file: Option<PathBuf>,
    /// What was wrong with the environment. It is told at the first use of a GPU, so other programs stay silent.
    pub complaints: Vec<String>,
}

impl Settings {
    pub fn from_environment() -> Self {
        let mut complaints = Vec::new();
        let stats_file = std::env::var_os(STATS_VARIABLE).filter(|path| !path.is_empty());
        Self {
            max_vram: read(MAX_VRAM_VARIABLE, &mut complaints),
            headroom: read(HEADROOM_VARIABLE, &mut complaints),
            mode: read(MODE_VARIABLE, &mut complaints),
            // The program may change its directory before it exits.
            stats_file: stats_file.map(|path| std::path::absolute(&path).unwrap_or(path.into())),
            complaints,
        }
    }

    pub fn limits(&self, ordinal: usize, total: usize) -> Limits {
        Limits {
            cap: self.max_vram.for_device(ordinal).map(|size| size.of(total)).filter(|&cap| cap > 0),
            headroom: self.headroom.for_device(ordinal).map_or(DEFAULT_HEADROOM, |size| size.of(total)),
        }
    }
}

fn read<T: FromStr<Err = Error> + Default>(variable: &str, complaints: &mut Vec<String>) -> T {
    let Some(value) = std::env::var_os(variable).filter(|value| !value.is_empty()) else { return T::default() };
    value.to_string_lossy().parse().unwrap_or_else(|error| {
        complaints.push(format!("{variable} is ignored: {error}"));
        T::default()
    })
}
