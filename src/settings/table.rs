//! Every setting. A row here gives it a field of `Settings`, a variable, a flag and a name in `vramp_init`.
//!
//! `docs/reference/command.md` needs a row too, and a test holds the two together.

use self::Scope::{AnyTime, Command, Start};
use self::Unset::{Is, Means};
use super::text::{OFF, ON, UNLIMITED};
use super::values::Value;
use super::{DeviceSizes, DriverChoice, LibraryPath, LogFilter, Mode, OutputPath, SimulatedDevices};
use crate::size::Size;

/// One row of the table.
pub struct Setting {
    /// What `vramp_init` and Python call it.
    pub name: &'static str,
    pub variable: &'static str,
    /// Of `vramp run`, without its dashes.
    pub flag: Option<&'static str>,
    pub scope: Scope,
    pub default: Unset,
    pub help: &'static str,
    /// Other words for some of its values. "none" is not the same size for every setting.
    pub(super) words: &'static [(&'static [&'static str], &'static str)],
    pub(super) field: fn(&mut Settings) -> &mut dyn Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The library does not read it.
    Command,
    /// The library reads it as it attaches.
    Start,
    /// `vramp_init` can also change it.
    AnyTime,
}

/// What holds when a setting is not given.
#[derive(Clone, Copy)]
pub enum Unset {
    /// As if this had been typed.
    Is(&'static str),
    /// The field is empty, and these words say what comes of that.
    Means(&'static str),
}

macro_rules! table {
    ($($row:ident, $name:ident: $kind:ty { $($column:ident: $cell:expr),* $(,)? })*) => {
        $(pub const $row: Setting =
            Setting { name: stringify!($name), field: |settings| &mut settings.$name, $($column: $cell),* };)*

        pub const TABLE: &[&Setting] = &[$(&$row),*];

        #[derive(Clone, Debug)]
        pub struct Settings {
            $(pub $name: $kind,)*
            /// What was wrong with the environment. It is told at the first use of a GPU, so other programs stay silent.
            pub complaints: Vec<String>,
        }

        impl Settings {
            pub(super) fn empty() -> Self {
                Self { $($name: Default::default(),)* complaints: Vec::new() }
            }
        }
    };
}

table! {
    MAX_VRAM, max_vram: DeviceSizes {
        variable: "VRAMP_MAX_VRAM", flag: Some("max-vram"), scope: AnyTime, default: Means("no cap"),
        words: &[(OFF, "0"), (UNLIMITED, "0")],
        help: "The most device memory that the program may allocate: 8G, 80%, 0=8G,1=20G, or 0 for no cap",
    }
    HEADROOM, headroom: DeviceSizes {
        variable: "VRAMP_HEADROOM", flag: Some("headroom"), scope: AnyTime,
        default: Means("256M; more on unified memory"), words: &[(OFF, "0")],
        help: "What is kept free on the device for other programs",
    }
    EXTRA_HEADROOM, extra_headroom: DeviceSizes {
        variable: "VRAMP_EXTRA_HEADROOM", flag: None, scope: AnyTime, default: Is("0"), words: &[(OFF, "0")],
        help: "What is added to the headroom and the reserve, whether they were given or are the defaults",
    }
    RESERVE, reserve: DeviceSizes {
        variable: "VRAMP_RESERVE", flag: None, scope: AnyTime, default: Is("0"), words: &[(OFF, "0")],
        help: "How much of the device is left to the driver and other programs, whether they use it or not",
    }
    MAX_HOST, max_host: Option<Size> {
        variable: "VRAMP_MAX_HOST", flag: Some("max-host"), scope: AnyTime, default: Means("75%"),
        words: &[(UNLIMITED, "100%")],
        help: "The most host memory that vramp may lock or fill: a size, or a share of what is available",
    }
    SPILL, spill: bool {
        variable: "VRAMP_SPILL", flag: Some("spill"), scope: Start, default: Is("off"), words: &[],
        help: "Let the program outgrow the GPU: what does not fit goes to host memory, and comes back as it is needed",
    }
    SHARE, share: bool {
        variable: "VRAMP_SHARE", flag: Some("share"), scope: Start, default: Is("off"), words: &[],
        help: "Take turns on the GPU with your other programs that have this option; it implies --spill",
    }
    AGGRESSIVE_OFFLOAD, aggressive_offload: bool {
        variable: "VRAMP_AGGRESSIVE_OFFLOAD", flag: Some("aggressive-offload"), scope: Start, default: Is("off"),
        words: &[],
        help: "On unified memory, drop a model's weights as soon as another takes over, and trim after each pass",
    }
    KEEP_BELOW, keep_below: Option<Size> {
        variable: "VRAMP_KEEP_BELOW", flag: Some("keep-below"), scope: Start, default: Is("1G"), words: &[(OFF, "0")],
        help: "The size below which --aggressive-offload spares a model",
    }
    MODE, mode: Mode {
        variable: "VRAMP_MODE", flag: Some("mode"), scope: Start, default: Is("arena"),
        words: &[(OFF, "off"), (ON, "arena")],
        help: "arena serves allocations, count leaves them to the driver but caps them, off does nothing",
    }
    DRIVER, driver: DriverChoice {
        variable: "VRAMP_DRIVER", flag: Some("driver"), scope: Start, default: Means("what is found"), words: &[],
        help: "The driver to manage, or the path of a HIP runtime that the program brings",
    }
    COMFYUI, comfyui: bool {
        variable: "VRAMP_COMFYUI", flag: Some("comfyui"), scope: Command, default: Is("off"), words: &[],
        help: "Put vramp's comfy_aimdo first on Python's import path, so that ComfyUI runs on vramp",
    }
    SIMULATE, simulate: SimulatedDevices {
        variable: "VRAMP_SIMULATE", flag: Some("simulate"), scope: Command, default: Is("off"), words: &[],
        help: "Replace the driver with a simulated device of this size, or several, as in 8G,4G",
    }
    STATS, stats: OutputPath {
        variable: "VRAMP_STATS", flag: Some("stats"), scope: Start, default: Is("off"), words: &[],
        help: "Write statistics here as JSON at exit; %p stands for the process id",
    }
    TRACE, trace: OutputPath {
        variable: "VRAMP_TRACE", flag: Some("trace"), scope: Start, default: Is("off"), words: &[],
        help: "Write a trace here, for Perfetto or `vramp report`; a second process puts its id in the name",
    }
    MAX_LOCKED, max_locked: Option<Size> {
        variable: "VRAMP_MAX_LOCKED", flag: None, scope: Start, default: Means("the host budget"),
        words: &[(UNLIMITED, "100%")],
        help: "The most host memory that is locked in place",
    }
    EXPLAIN, explain: bool {
        variable: "VRAMP_EXPLAIN", flag: None, scope: Start, default: Is("on"), words: &[],
        help: "Whether a failed allocation, or shared memory that nobody opens, is explained on standard error",
    }
    WATCH, watch: bool {
        variable: "VRAMP_WATCH", flag: None, scope: Start, default: Is("on"), words: &[],
        help: "Whether threads look out for memory that other programs take, and answer commands such as `vramp ps`",
    }
    LOG, log: LogFilter {
        variable: "VRAMP_LOG", flag: None, scope: Start, default: Is("off"),
        words: &[(OFF, "off"), (ON, "info"), (&["warning"], "warn")],
        help: "What is logged on standard error: a level such as debug, or a filter such as vramp::heap=debug",
    }
    LIBRARY, library: LibraryPath {
        variable: "VRAMP_LIBRARY", flag: None, scope: Command, default: Means("what vramp paths finds"), words: &[],
        help: "The path of vramp's shared library",
    }
}
