//! `vramp set`, `vramp sleep` and `vramp wake`: requests to one running program.

use std::time::Duration;

use vramp::control::{Answer, Request, ask_all};
use vramp::os::tell_user;
use vramp::report::{self, DeviceStatus};
use vramp::settings::{HEADROOM, MAX_HOST, MAX_VRAM, Settings};
use vramp::size::Bytes;

use crate::failure::{Outcome, Status};
use crate::ps::printable;

/// A request may mean moving many pages to the host.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Program {
    /// The program's process id, as `vramp ps` shows it
    pid: u32,
}

#[derive(clap::Args)]
pub struct Change {
    #[command(flatten)]
    program: Program,
    #[command(flatten)]
    limits: Limits,
}

#[derive(clap::Args)]
#[group(required = true)]
struct Limits {
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, help = MAX_VRAM.help)]
    max_vram: Option<String>,
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, help = HEADROOM.help)]
    headroom: Option<String>,
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, help = MAX_HOST.help)]
    max_host: Option<String>,
}

pub fn set(Change { program, limits }: Change) -> Outcome {
    let mut changes = Vec::new();
    for (setting, typed) in [(MAX_VRAM, limits.max_vram), (HEADROOM, limits.headroom), (MAX_HOST, limits.max_host)] {
        let Some(typed) = typed else { continue };
        let refuse = |error| Status::BadInput.because(format!("--{}: {error}", setting.flag.unwrap_or_default()));
        Settings::default().set(&setting, typed.as_ref()).map_err(refuse)?;
        changes.push((setting.name.into(), typed));
    }
    let devices = program.ask(&Request::Set(changes))?;
    for excess in devices.iter().filter_map(|device| device.over_cap.as_ref()) {
        tell_user(printable_lines(excess));
    }
    if let Some(DeviceStatus { stats, .. }) = devices.iter().find(|it| it.stats.host_bytes > it.stats.max_host_bytes) {
        let (held, budget) = (Bytes(stats.host_bytes), Bytes(stats.max_host_bytes));
        tell_user(format_args!("it still needs {held} of host memory, and gets no more until that is under {budget}"));
    }
    Ok(())
}

pub fn sleep(program: Program) -> Outcome {
    let slept = program.ask(&Request::Sleep)?;
    let is_back =
        |(then, now): (&DeviceStatus, DeviceStatus)| !now.is_asleep || now.stats.held_bytes > then.stats.held_bytes;
    if slept.iter().zip(program.ask(&Request::Status).unwrap_or_default()).any(is_back) {
        tell_user(format_args!("process {} has more work, so it has woken again", program.pid));
        return Ok(());
    }
    for DeviceStatus { stats, .. } in slept.iter().filter(|it| it.stats.held_bytes > 0) {
        tell_user(format_args!(
            "{} stays on device {}: it is shared with another process or device, is pinned, is not mapped yet, or is of a \
             kind that does not spill",
            Bytes(stats.held_bytes),
            stats.device
        ));
    }
    Ok(())
}

pub fn wake(program: Program) -> Outcome {
    for DeviceStatus { stats, .. } in program.ask(&Request::Wake)?.iter().filter(|it| it.stats.spilled_bytes > 0) {
        tell_user(format_args!(
            "{} does not fit on device {}, so the program uses it in host memory",
            Bytes(stats.spilled_bytes),
            stats.device
        ));
    }
    Ok(())
}

fn printable_lines(text: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join("\n")
}

impl Program {
    fn ask(&self, request: &Request) -> Outcome<Vec<DeviceStatus>> {
        let answers = ask_all::<report::Status>(|id| id == self.pid, request, PATIENCE)?;
        let why = match answers.into_iter().map(|(_, answer)| answer).next_back() {
            Some(Answer::Given(Ok(status))) => return Ok(status.devices),
            Some(Answer::Given(Err(why))) if matches!(request, Request::Set(_)) => {
                format!("refused, and nothing has changed: {}", printable_lines(&why))
            }
            Some(Answer::Given(Err(why))) => format!("refused: {}", printable_lines(&why)),
            Some(Answer::Silent) => "does not answer, so nothing has changed; it may be stopped".into(),
            Some(Answer::Late) => "has the request, and is still carrying it out; see `vramp ps`".into(),
            Some(Answer::Broken(error)) => format!("could not be asked: {}", printable(&error.to_string())),
            None => "is not one that `vramp ps` lists: it must be yours, and must have allocated device memory under \
                     vramp; for a script, give the id of the program that it has started"
                .into(),
        };
        Err(Status::Failed.because(format!("process {} {why}", self.pid)))
    }
}
