//! `vramp comfyui`: switches a whole Python environment to vramp's `comfy_aimdo`, and back.

use std::path::PathBuf;
use std::process::Command;

use vramp::os::launch;

use crate::failure::{Outcome, Status};
use crate::files::File;

#[derive(clap::Args)]
pub struct Options {
    #[arg(value_parser = ["enable", "disable", "status"])]
    action: String,
    /// The Python that runs ComfyUI [default: the one that vramp is installed in, or else python3]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
}

/// Returns only on failure.
pub fn run(options: Options) -> Outcome {
    let beside = std::env::current_exe()?.with_file_name("python3");
    let python = options.python.unwrap_or(if beside.is_file() { beside } else { "python3".into() });
    let script = File::Package.find()?.join("_comfyui_switch.py");
    let mut command = Command::new(&python);
    // Isolated, so that neither the package's folder nor PYTHONPATH is on the import path.
    command.arg("-I").arg(script).arg(options.action).arg(File::Library.find()?);
    let error = launch::replace_process(&mut command);
    Err(Status::Failed.because(format!("cannot run {}: {error}; name ComfyUI's with --python", python.display())))
}
