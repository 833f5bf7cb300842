//! The settings. `table` defines each once, for the flags, the variables, `vramp_init` and the docs' check.

mod device_sizes;
mod strays;
mod table;
mod text;
mod values;

use std::ffi::{OsStr, OsString};

pub use device_sizes::DeviceSizes;
pub use strays::{Stray, stray_variables};
pub use table::*;
pub use text::switch;
pub use values::{DriverChoice, LibraryPath, LogFilter, Mode, OutputPath, SimulatedDevices};

use crate::error::Result;
use text::refusal;

impl Setting {
    /// Its variable's value. A blank one counts as not set.
    pub fn inherited(&self) -> Option<OsString> {
        std::env::var_os(self.variable).filter(|value| !text::tidy(value).is_empty())
    }

    /// What the help shows in place of a value. A switch has none.
    pub fn placeholder(&self) -> Option<&'static str> {
        (self.field)(&mut Settings::empty()).placeholder()
    }

    pub fn default_text(&self) -> &'static str {
        let (Unset::Is(text) | Unset::Means(text)) = self.default;
        text
    }

    /// For a message to someone who may have used either the flag or the variable.
    pub fn label(&self) -> String {
        self.flag.map_or(self.variable.into(), |flag| format!("--{flag} ({})", self.variable))
    }
}

impl Default for Settings {
    fn default() -> Self {
        let mut settings = Self::empty();
        for setting in TABLE {
            if let Unset::Is(text) = setting.default {
                settings.set(setting, text.as_ref()).expect("the table's defaults can be read");
            }
        }
        settings
    }
}

impl Settings {
    /// Call once the program has started the driver. Each mistake is told once.
    pub fn tell_of_mistakes(&mut self, device_count: impl Fn() -> Option<usize>) {
        self.complaints.drain(..).for_each(crate::os::tell_user);
        self.tell_of_absent_devices(device_count);
    }

    pub fn tell_of_absent_devices(&mut self, count: impl Fn() -> Option<usize>) {
        for (setting, why) in self.drop_absent_devices(count) {
            crate::os::tell_user(format_args!("a size in {} has no effect, as {why}", setting.label()));
        }
    }

    pub fn spills(&self) -> bool {
        self.spill || self.share
    }

    pub fn cap(&self, ordinal: usize, total: usize) -> Option<usize> {
        self.max_vram.for_device(ordinal).map(|size| size.of(total)).filter(|&cap| cap > 0)
    }

    /// What the library reads. It prints nothing: a bad value is left out, and noted in `complaints`.
    pub fn from_environment() -> Self {
        let mut settings = Self::default();
        for setting in TABLE.iter().filter(|setting| setting.scope != Scope::Command) {
            if let Some(Err(error)) = setting.inherited().map(|text| settings.set(setting, &text)) {
                settings.complaints.push(format!("{} is ignored: {error}", setting.variable));
            }
        }
        settings.complaints.extend(stray_variables().iter().map(Stray::to_string));
        settings
    }

    /// The defaults, and this one setting as its variable gives it.
    pub fn with_only(setting: &Setting) -> Result<Self> {
        let mut settings = Self::default();
        if let Some(text) = setting.inherited() {
            settings.set(setting, &text).map_err(|error| refusal(format!("{}: {error}", setting.variable)))?;
        }
        Ok(settings)
    }

    /// Reads a value as it was typed. Gives the text that means the same to a child process, in any folder.
    pub fn set(&mut self, setting: &Setting, typed: &OsStr) -> Result<OsString> {
        let (value, text) = ((setting.field)(self), text::replace_words(text::tidy(typed), setting.words));
        value.read(&text)?;
        Ok(value.canonical().unwrap_or(text))
    }

    /// Like `set`, for a program that is running.
    pub fn change(&mut self, name: &str, typed: &str) -> Result<()> {
        let why = match TABLE.iter().find(|setting| setting.name == name) {
            Some(setting @ Setting { scope: Scope::AnyTime, .. }) => match self.set(setting, typed.as_ref()) {
                Ok(_) => return Ok(()),
                Err(error) => error.message,
            },
            Some(setting) => format!("it cannot change once vramp is loaded; use {}", setting.label()),
            None => {
                let names = TABLE.iter().filter(|setting| setting.scope == Scope::AnyTime).map(|setting| setting.name);
                format!("there is no such setting; these can be changed: {}", names.collect::<Vec<_>>().join(", "))
            }
        };
        Err(refusal(format!("`{name}`: {why}")))
    }

    /// Takes out the sizes for devices that the process lacks, and says what was wrong with each setting that had one.
    ///
    /// `count` is asked only if a device is named, and gives `None` while the number of devices is unknown.
    pub fn drop_absent_devices(&mut self, count: impl Fn() -> Option<usize>) -> Vec<(&'static Setting, String)> {
        let check = |setting: &&'static Setting| {
            let sizes = (setting.field)(self).device_sizes().filter(|sizes| sizes.names_devices())?;
            Some((*setting, sizes.drop_absent(count()?)?))
        };
        TABLE.iter().filter_map(check).collect()
    }
}

#[cfg(test)]
mod tests;
