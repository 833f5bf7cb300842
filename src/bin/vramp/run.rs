//! `vramp run`: checks the settings, puts them in the environment, and becomes the program.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;

use vramp::driver::Backend;
use vramp::os::{self, LaunchError, launch};
use vramp::output::{self, for_this_process};
use vramp::report::STATS_FILE;
use vramp::settings::{DRIVER, DriverChoice, LIBRARY, SHARE, SPILL, STATS, Scope, TRACE};
use vramp::trace::TRACE_FILE;

use crate::failure::{Failure, Outcome, Status};
use crate::files::File;
use crate::options::{self, Chosen, Flags};

const SIMULATED_DEVICES_VARIABLE: &str = "VRAMP_SIM_DEVICES";
const SIMULATED_SHARING_VARIABLE: &str = "VRAMP_SIM_SHARED";

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    flags: Flags,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Returns only on failure.
pub fn run(options: Options) -> Outcome {
    let (program, arguments) = options.command.split_first().expect("clap requires a command");
    let mut command = Command::new(program);
    command.args(arguments);

    options::refuse_value_after_switch(&options.command)?;
    let mut chosen = options.flags.with_variables()?;
    // The number of real devices is known only to the program, which may choose them itself.
    let simulated_count = Some(chosen.settings.simulate.0.len()).filter(|count| *count > 0);
    if let Some((setting, why)) = chosen.settings.drop_absent_devices(|| simulated_count).first() {
        return Err(chosen.refuse(setting, why));
    }
    if chosen.settings.share && !chosen.settings.spill && chosen.given.iter().any(|(it, _)| it.name == SPILL.name) {
        return Err(chosen.refuse(&SPILL, format_args!("it cannot be off, since {} needs it", SHARE.label())));
    }
    let for_library = chosen.given.iter().filter(|(setting, _)| setting.scope != Scope::Command);
    command.envs(for_library.map(|(setting, text)| (setting.variable, text)));

    let settings = &chosen.settings;
    let mut libraries = vec![File::Library.find().map_err(cannot_preload)?];
    command.envs(settings.library.0.iter().map(|path| (LIBRARY.variable, path)));
    if simulated_count.is_some() {
        let sizes: Vec<_> = settings.simulate.0.iter().map(usize::to_string).collect();
        command.env(SIMULATED_DEVICES_VARIABLE, sizes.join(","));
        if settings.share && std::env::var_os(SIMULATED_SHARING_VARIABLE).is_none() {
            command.env(SIMULATED_SHARING_VARIABLE, launch::private_folder()?.join("simulated").join(sizes.join("-")));
        }
        libraries.push(simulate(&mut command, &settings.driver).map_err(cannot_preload)?);
    }
    if settings.comfyui {
        let package = File::Package.find().map_err(cannot_preload)?;
        launch::import_first(&mut command, &package.join("compat"))
            .map_err(|error| Status::CannotPreload.because(format!("cannot set Python's import path: {error}")))?;
    }
    prepare_outputs(&mut command, &chosen)?;

    if let Some(program) = launch::privileged(&command) {
        let why = "the system preloads nothing into a program that gains privileges";
        os::tell_user(format_args!("not in effect for {}: {why}; put `vramp run` after it", program.display()));
    }
    Err(match launch::become_program(&mut command, &libraries) {
        LaunchError::Preloading(error) => Status::CannotPreload.because(format!("cannot preload the library: {error}")),
        LaunchError::Starting(error) if error.kind() == ErrorKind::NotFound => {
            Status::CommandNotFound.because(format!("{}: command not found", program.display()))
        }
        LaunchError::Starting(error) => {
            Status::CannotExecute.because(format!("cannot run {}: {error}", program.display()))
        }
    })
}

/// A mistake here would otherwise show only when the program ends.
fn prepare_outputs(command: &mut Command, chosen: &Chosen) -> Outcome {
    let (stats, trace) = (chosen.settings.stats.0.as_deref(), chosen.settings.trace.0.as_deref());
    if stats.zip(trace).is_some_and(|(stats, trace)| output::are_one_file(stats, trace)) {
        return Err(chosen.refuse(&STATS, format_args!("{} names the same file; each needs its own", TRACE.label())));
    }
    for (setting, pattern, kind) in [(&STATS, stats, STATS_FILE), (&TRACE, trace, TRACE_FILE)] {
        let Some(pattern) = pattern else { continue };
        let path = for_this_process(pattern);
        output::check(&path, kind)
            .map_err(|error| chosen.refuse(setting, format_args!("{}: {error}", path.display())))?;
        command.env(setting.variable, os::output::name_for_children(pattern));
    }
    // An old trace is kept, since its process may still be writing it.
    let Some(trace) = trace.map(for_this_process) else { return Ok(()) };
    output::set_aside(&trace)
        .map_err(|error| chosen.refuse(&TRACE, format_args!("cannot rename {}: {error}", trace.display())))
}

fn cannot_preload(failure: Failure) -> Failure {
    Status::CannotPreload.because(failure.message)
}

/// Has the command use the simulator of the driver that was chosen, and gives its path.
fn simulate(command: &mut Command, driver: &DriverChoice) -> Outcome<PathBuf> {
    let is_hip = match driver {
        DriverChoice::Library(path) => path.file_name().is_some_and(|name| name.to_string_lossy().contains("hip")),
        named => *named == DriverChoice::Hip,
    };
    let simulator = File::simulator_as(if is_hip { Backend::Hip } else { Backend::Cuda })?;
    match launch::make_importable(command, &simulator)?.or(is_hip.then_some(Path::new("hip"))) {
        Some(name) => command.env(DRIVER.variable, name),
        None => command.env_remove(DRIVER.variable),
    };
    Ok(simulator)
}
