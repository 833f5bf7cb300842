//! The kinds of value that a setting can have.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf, is_separator};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;

use super::DeviceSizes;
use super::text::{OFF, is_among, refusal, switch};
use crate::error::Result;
use crate::size::{self, Size};

pub(super) trait Value {
    /// The text has been tidied. A refusal leaves the value as it was.
    fn read(&mut self, text: &OsStr) -> Result<()>;

    fn placeholder(&self) -> Option<&'static str>;

    /// What is passed on to a child process, where that is not the text that was read.
    fn canonical(&self) -> Option<OsString> {
        None
    }

    fn device_sizes(&mut self) -> Option<&mut DeviceSizes> {
        None
    }
}

impl Value for bool {
    fn read(&mut self, text: &OsStr) -> Result<()> {
        let advice = || refusal(format!("{text:?} is neither on nor off; write 1, on, true or yes, or their opposite"));
        *self = switch(text).ok_or_else(advice)?;
        Ok(())
    }

    fn placeholder(&self) -> Option<&'static str> {
        None
    }

    fn canonical(&self) -> Option<OsString> {
        Some(u8::from(*self).to_string().into())
    }
}

impl Value for Option<Size> {
    fn read(&mut self, text: &OsStr) -> Result<()> {
        let text = text.to_string_lossy();
        if is_among(OFF, &text) && text != "0" {
            return Err(refusal(format!("{text:?} could mean no memory or no limit; write a size, or unlimited")));
        }
        *self = Some(text.trim_end_matches(',').parse()?);
        Ok(())
    }

    fn placeholder(&self) -> Option<&'static str> {
        Some("SIZE")
    }
}

impl Value for DeviceSizes {
    fn read(&mut self, text: &OsStr) -> Result<()> {
        *self = text.to_string_lossy().parse()?;
        Ok(())
    }

    fn placeholder(&self) -> Option<&'static str> {
        Some("SIZE")
    }

    fn device_sizes(&mut self) -> Option<&mut DeviceSizes> {
        Some(self)
    }
}

/// The bytes of each. With none, the real driver is used.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SimulatedDevices(pub Vec<usize>);

impl Value for SimulatedDevices {
    fn read(&mut self, text: &OsStr) -> Result<()> {
        let text = text.to_string_lossy();
        let bytes = |entry: &str| match entry.trim() {
            "" => Err(refusal(format!("{text:?} lacks a size, or has a comma too many; write it like 8G or 8G,4G"))),
            entry => match entry.parse()? {
                Size::Bytes(bytes @ 1..) => Ok(bytes),
                _ => Err(refusal(format!("{entry:?} is not the size of a device; write it like 8G"))),
            },
        };
        // A zero is more likely a size that was worked out wrongly, and must not lead to the real GPU.
        let is_off = is_among(OFF, &text) && text != "0";
        self.0 =
            if is_off { Vec::new() } else { size::entries(&text)?.into_iter().map(bytes).collect::<Result<_>>()? };
        Ok(())
    }

    fn placeholder(&self) -> Option<&'static str> {
        Some("SIZE")
    }
}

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

impl Value for Mode {
    fn read(&mut self, text: &OsStr) -> Result<()> {
        *self = match text.to_ascii_lowercase().to_str() {
            Some("arena") => Self::Arena,
            Some("count") => Self::Count,
            Some("off") => Self::Off,
            _ => return Err(refusal(format!("{text:?} is not a mode; use arena, count or off"))),
        };
        Ok(())
    }

    fn placeholder(&self) -> Option<&'static str> {
        Some("arena|count|off")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum DriverChoice {
    /// Whichever is found.
    #[default]
    Any,
    Cuda,
    Hip,
    /// The absolute path of a file.
    Library(PathBuf),
}

impl Value for DriverChoice {
    fn read(&mut self, text: &OsStr) -> Result<()> {
        let unknown = || refusal(format!("{text:?} is not cuda, hip or the path of a library"));
        *self = match text.to_ascii_lowercase().to_str() {
            Some("auto") => Self::Any,
            Some("cuda" | "nvidia") => Self::Cuda,
            Some("hip" | "rocm" | "amd") => Self::Hip,
            _ => Self::Library(absolute(text).ok().filter(|path| path.is_file()).ok_or_else(unknown)?),
        };
        Ok(())
    }

    fn placeholder(&self) -> Option<&'static str> {
        Some("cuda|hip|PATH")
    }

    fn canonical(&self) -> Option<OsString> {
        Some(match self {
            Self::Any => OsString::new(),
            Self::Cuda => "cuda".into(),
            Self::Hip => "hip".into(),
            Self::Library(path) => path.into(),
        })
    }
}

/// An absolute path, or `None` if no file is wanted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OutputPath(pub Option<PathBuf>);

impl Value for OutputPath {
    fn read(&mut self, text: &OsStr) -> Result<()> {
        self.0 = match switch(text) {
            Some(false) => None,
            Some(true) => return Err(refusal(format!("{text:?} does not say where; name a file, such as run.json"))),
            None if text == "-" => return Err(refusal("\"-\" is not a file name; standard output is /dev/stdout")),
            None if text.to_string_lossy().ends_with(is_separator) => {
                return Err(refusal(format!("{} is a folder; name a file", text.display())));
            }
            None => Some(absolute(text)?),
        };
        Ok(())
    }

    fn placeholder(&self) -> Option<&'static str> {
        Some("FILE")
    }

    fn canonical(&self) -> Option<OsString> {
        self.0.clone().map(OsString::from)
    }
}

/// An absolute path, or `None` if the library is to be looked for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LibraryPath(pub Option<PathBuf>);

impl Value for LibraryPath {
    fn read(&mut self, text: &OsStr) -> Result<()> {
        self.0 = Some(absolute(text)?);
        Ok(())
    }

    fn placeholder(&self) -> Option<&'static str> {
        Some("PATH")
    }

    fn canonical(&self) -> Option<OsString> {
        self.0.clone().map(OsString::from)
    }
}

/// The program may change its folder. No shell expands the `~` of `--stats=~/x`, or one in an env file.
fn absolute(text: &OsStr) -> Result<PathBuf> {
    let path = match Path::new(text).strip_prefix("~") {
        Ok(rest) => std::env::home_dir().ok_or_else(|| refusal(format!("{text:?} needs a home folder")))?.join(rest),
        Err(_) => text.into(),
    };
    std::path::absolute(path).map_err(|_| refusal(format!("{text:?} is not a file name")))
}

/// `None` if nothing is logged.
#[derive(Clone, Debug, Default)]
pub struct LogFilter(pub Option<Targets>);

impl Value for LogFilter {
    fn read(&mut self, text: &OsStr) -> Result<()> {
        let refuse = || refusal(format!("{text:?} is not a log filter; use error, warn, info, debug or trace"));
        let packed: String = text.to_string_lossy().to_ascii_lowercase().split_whitespace().collect();
        let directives: Vec<_> = packed.split(',').filter(|directive| !directive.is_empty()).collect();
        // A filter takes any other word for the name of a module, so a misspelt level would log nothing.
        let is_known = |directive: &&str| {
            directive.contains('=') || directive.starts_with("vramp") || directive.parse::<LevelFilter>().is_ok()
        };
        if !directives.iter().all(is_known) {
            return Err(refuse());
        }
        self.0 = match directives[..] {
            [] | ["off"] => None,
            _ => Some(directives.join(",").parse().map_err(|_| refuse())?),
        };
        Ok(())
    }

    fn placeholder(&self) -> Option<&'static str> {
        Some("FILTER")
    }

    fn canonical(&self) -> Option<OsString> {
        self.0.as_ref().map(|targets| targets.to_string().into())
    }
}
