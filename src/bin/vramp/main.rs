//! The `vramp` command.
#![forbid(unsafe_code)]

mod comfyui;
mod demo;
mod doctor;
mod failure;
mod files;
mod options;
mod ps;
mod report;
mod run;
mod steer;

use std::process::ExitCode;

use clap::Parser;

/// A drop-in GPU memory manager
#[derive(Parser)]
#[command(name = "vramp", version)]
enum Subcommand {
    /// Run a program with its GPU memory managed by vramp
    Run(run::Options),
    /// List your running programs that use vramp, and what they hold
    Ps(ps::Options),
    /// Change the limits of a running program
    Set(steer::Change),
    /// Empty the GPU of a program that runs with --share or --spill, until its next work
    Sleep(steer::Program),
    /// Bring such a program's memory back to the GPU now
    Wake(steer::Program),
    /// Switch the ComfyUI of a Python environment to vramp, or back
    Comfyui(comfyui::Options),
    /// Page a model that is larger than the cap, and verify its bytes
    Demo(demo::Options),
    /// Try the driver, the hooks, mapping, host memory and the link, and say what works
    Doctor(doctor::Options),
    /// Make one web page of a trace
    Report(report::Options),
    /// Print where the library, the header and the simulator are
    Paths {
        /// Print this file's path alone
        file: Option<files::File>,
    },
}

fn main() -> ExitCode {
    let outcome = match Subcommand::parse() {
        Subcommand::Run(options) => run::run(options),
        Subcommand::Ps(options) => ps::run(options),
        Subcommand::Set(options) => steer::set(options),
        Subcommand::Sleep(program) => steer::sleep(program),
        Subcommand::Wake(program) => steer::wake(program),
        Subcommand::Comfyui(options) => comfyui::run(options),
        Subcommand::Demo(options) => demo::run(options),
        Subcommand::Doctor(options) => doctor::run(options),
        Subcommand::Report(options) => report::run(options),
        Subcommand::Paths { file } => files::print_paths(file),
    };
    outcome.map_or_else(failure::Failure::report, |()| ExitCode::SUCCESS)
}
