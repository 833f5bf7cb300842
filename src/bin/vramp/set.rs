//! `vramp set`: changes the limits of a running program.

use std::time::Duration;

use vramp::control::Request;
use vramp::settings::{HEADROOM, MAX_HOST, MAX_VRAM, Settings};

use crate::failure::{Outcome, Status};
use crate::programs::{self, Answer};
use crate::ps::printable;

/// Meeting a cap may mean moving many pages to the host.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Options {
    /// The program's process id, as `vramp ps` shows it
    pid: u32,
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

pub fn run(Options { pid, limits }: Options) -> Outcome {
    let mut changes = Vec::new();
    for (setting, typed) in [(MAX_VRAM, limits.max_vram), (HEADROOM, limits.headroom), (MAX_HOST, limits.max_host)] {
        let Some(typed) = typed else { continue };
        let refuse = |error| Status::BadInput.because(format!("--{}: {error}", setting.flag.unwrap_or_default()));
        Settings::default().set(&setting, typed.as_ref()).map_err(refuse)?;
        changes.push((setting.name.into(), typed));
    }
    let why = match programs::ask(|id| id == pid, &Request::Set(changes), PATIENCE)?.pop().map(|(_, answer)| answer) {
        Some(Answer::Given(Ok(status))) => {
            for excess in status.devices.iter().filter_map(|device| device.over_cap.as_ref()) {
                vramp::os::tell_user(excess.lines().map(printable).collect::<Vec<_>>().join("\n"));
            }
            return Ok(());
        }
        Some(Answer::Given(Err(why))) => format!("refused, and nothing has changed: {}", printable(&why)),
        Some(Answer::Silent) => "does not answer, so nothing has changed; it may be stopped".into(),
        Some(Answer::Late) => "has the change, and is still carrying it out; see `vramp ps`".into(),
        Some(Answer::Broken(error)) => format!("could not be asked: {}", printable(&error.to_string())),
        None => "is not one that `vramp ps` lists: it must be yours, and must have used a GPU under vramp".into(),
    };
    Err(Status::Failed.because(format!("process {pid} {why}")))
}
