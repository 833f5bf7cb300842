//! `vramp ps`: what this user's running programs hold.

use std::io::{self, Write};
use std::time::Duration;

use serde_json::{Value, json};
use vramp::control::{Answer, Request, ask_all};
use vramp::os;
use vramp::report::{DeviceStatus, Status};
use vramp::size::MIB;

use crate::failure::Outcome;

const PATIENCE: Duration = Duration::from_secs(3);
const LONGEST_COMMAND: usize = 60;
const HEADINGS: [&str; 12] =
    ["PID", "DEVICE", "STATE", "CAP", "HELD", "HEAP", "GRAPHS", "WEIGHTS", "OTHER", "IDLE", "ON HOST", "SHARES"];

#[derive(clap::Args)]
pub struct Options {
    /// Print every figure, in bytes, as JSON
    #[arg(long)]
    json: bool,
}

struct Program {
    id: u32,
    status: Status,
    /// A word for why it gave no figures, and a sentence.
    trouble: Option<(&'static str, String)>,
}

fn program((id, answer): (u32, Answer<Status>)) -> Option<Program> {
    let trouble = match answer {
        Answer::Given(Ok(status)) => return Some(Program { id, status, trouble: None }),
        Answer::Silent => ("stopped", "it does not answer".into()),
        Answer::Late => ("busy", "it has not answered in time".into()),
        Answer::Given(Err(why)) => ("unknown", why),
        Answer::Broken(error) if error.kind() == io::ErrorKind::InvalidData => ("unknown", error.to_string()),
        // It has ended meanwhile.
        Answer::Broken(_) => return None,
    };
    Some(Program { id, status: Status { command: os::command_of(id), devices: Vec::new() }, trouble: Some(trouble) })
}

fn state_of(device: &DeviceStatus) -> &'static str {
    match device {
        DeviceStatus { is_asleep: true, .. } => "asleep",
        DeviceStatus { is_waiting: true, .. } => "waiting",
        DeviceStatus { over_cap: Some(_), .. } => "over-cap",
        _ => "awake",
    }
}

/// A program's text must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|letter| if letter.is_control() { '?' } else { letter }).collect()
}

fn as_json(Program { id, status, trouble }: &Program) -> Value {
    let device = |device| {
        let mut figures = json!(device);
        figures["state"] = state_of(device).into();
        figures
    };
    let (devices, trouble): (Vec<_>, _) = (status.devices.iter().map(device).collect(), trouble.as_ref());
    let (state, why) = (trouble.map_or("running", |(word, _)| word), trouble.map(|(_, why)| why));
    json!({"pid": id, "state": state, "why": why, "command": status.command, "devices": devices})
}

/// Each is the cells under the headings, and what follows them.
fn rows_of(Program { id, status, trouble }: &Program) -> Vec<(Vec<String>, String)> {
    let mut command = printable(&status.command.join(" "));
    if let Some((end, _)) = command.char_indices().nth(LONGEST_COMMAND) {
        command.replace_range(end.., "...");
    }
    if let Some((word, why)) = trouble {
        let cells = [id.to_string(), "-".into(), (*word).into()].into_iter().chain(std::iter::repeat("-".into()));
        return vec![(cells.take(HEADINGS.len()).collect(), format!("{command} ({})", printable(why)))];
    }
    let row = |device: &DeviceStatus| {
        let (it, mebibytes) = (&device.stats, |bytes: usize| format!("{}M", bytes.div_ceil(MIB)));
        let cap = if it.cap_bytes == 0 { "-".into() } else { mebibytes(it.cap_bytes) };
        let other = it.scratch_bytes + it.driver_bytes + it.pooled_bytes;
        let on_host = it.spilled_bytes + it.sleeping_bytes;
        let sizes = [it.held_bytes, it.heap_bytes, it.graph_bytes, it.weight_bytes, other, it.idle_bytes, on_host];
        let start = [id.to_string(), it.device.to_string(), state_of(device).into(), cap];
        let shares = if device.takes_turns { "yes" } else { "no" };
        (start.into_iter().chain(sizes.map(mebibytes)).chain([shares.into()]).collect(), command.clone())
    };
    status.devices.iter().map(row).collect()
}

fn table(programs: &[Program]) -> String {
    let headings = (HEADINGS.map(String::from).to_vec(), "COMMAND".into());
    let rows: Vec<_> = [headings].into_iter().chain(programs.iter().flat_map(rows_of)).collect();
    let width = |column: usize| rows.iter().map(|(cells, _)| cells[column].len()).max().unwrap_or(0);
    let line = |(cells, last): &(Vec<String>, String)| {
        let padded: String = cells.iter().enumerate().map(|(at, cell)| format!("{cell:>0$}  ", width(at))).collect();
        padded + last
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

pub fn run(options: Options) -> Outcome {
    let programs: Vec<_> = ask_all(|_| true, &Request::Status, PATIENCE)?.into_iter().filter_map(program).collect();
    let text = if options.json {
        format!(
            "{:#}",
            json!({"format": "vramp-ps", "version": 1, "programs": Vec::from_iter(programs.iter().map(as_json))})
        )
    } else {
        table(&programs)
    };
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
