//! The options of `vramp run`, which are made from the table of settings.

use std::ffi::OsString;

use clap::{Arg, ArgMatches, Command, value_parser};
use vramp::settings::{self, Setting, Settings, TABLE};

use crate::failure::{Failure, Outcome, Status};

/// Each flag that was given, with its value.
pub struct Flags(Vec<(&'static Setting, OsString)>);

/// The settings of one run.
pub struct Chosen {
    pub settings: Settings,
    /// Each that was given, by flag or by variable, with the text that passes it on.
    pub given: Vec<(&'static Setting, OsString)>,
    flags: Flags,
}

fn described(setting: &Setting) -> String {
    format!("{} [default: {}]", setting.help, setting.default_text())
}

fn argument(setting: &'static Setting) -> Option<Arg> {
    let argument = Arg::new(setting.name).long(setting.flag?).value_parser(value_parser!(OsString));
    let argument = argument.help(described(setting));
    Some(match setting.placeholder() {
        // A negative size gets its own refusal, and not that of an unknown option.
        Some(placeholder) => argument.value_name(placeholder).allow_hyphen_values(placeholder == "SIZE"),
        None => argument.value_name("on|off").num_args(0..=1).require_equals(true).default_missing_value("on"),
    })
}

impl clap::Args for Flags {
    fn augment_args(command: Command) -> Command {
        let flagless = TABLE.iter().filter(|setting| setting.flag.is_none());
        let lines = flagless.map(|setting| format!("\n  {:<22}{}", setting.variable, described(setting)));
        command.args(TABLE.iter().copied().filter_map(argument)).after_help(format!(
            "Sizes are binary, as in 8G, 7.5GiB or 512m. Each option is also an environment variable, such as {}. \
             These are only variables:{}",
            settings::MAX_VRAM.variable,
            lines.collect::<String>()
        ))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let with_flags = TABLE.iter().filter(|setting| setting.flag.is_some());
        Ok(Self(with_flags.filter_map(|setting| Some((*setting, matches.get_one(setting.name).cloned()?))).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

impl Flags {
    fn value_of(&self, setting: &Setting) -> Option<OsString> {
        self.0.iter().find(|(given, _)| given.name == setting.name).map(|(_, value)| value.clone())
    }

    /// Inherited values are checked too: the library could only warn of a bad one, and would then run without it.
    pub fn with_variables(self) -> Outcome<Chosen> {
        if let Some(stray) = settings::stray_variables().iter().find(|stray| stray.is_misspelt()) {
            return Err(Status::BadInput.because(stray));
        }
        let mut chosen = Chosen { settings: Settings::default(), given: Vec::new(), flags: self };
        for setting in TABLE {
            if let Some(typed) = chosen.flags.value_of(setting).or_else(|| setting.inherited()) {
                let text = chosen.settings.set(setting, &typed).map_err(|error| chosen.refuse(setting, error))?;
                chosen.given.push((setting, text));
            }
        }
        Ok(chosen)
    }
}

impl Chosen {
    /// It names the flag or the variable, whichever was used.
    pub fn refuse(&self, setting: &Setting, why: impl std::fmt::Display) -> Failure {
        Status::BadInput.because(match setting.flag.filter(|_| self.flags.value_of(setting).is_some()) {
            Some(flag) => format!("--{flag}: {why}"),
            None => format!("{}: {why}", setting.variable),
        })
    }
}

/// `--spill true python x.py` would run `true`, and end as if all were well.
pub fn refuse_value_after_switch(command: &[OsString]) -> Outcome {
    let before = std::env::args_os().rev().nth(command.len()).unwrap_or_default();
    let mut switches =
        TABLE.iter().filter(|setting| setting.placeholder().is_none()).filter_map(|setting| setting.flag);
    match (switches.find(|flag| before == *format!("--{flag}")), command) {
        (Some(flag), [word, _, ..]) if settings::switch(word).is_some() => {
            let word = word.display();
            Err(Status::BadInput
                .because(format!("--{flag}: {word} would be run as the program; write --{flag}={word}")))
        }
        _ => Ok(()),
    }
}
