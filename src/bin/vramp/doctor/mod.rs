//! `vramp doctor`: runs the checks, and prints them for a person or for a bug report.

mod checks;
mod finding;

use std::io::Write;

use serde_json::json;
use vramp::driver::Client;
use vramp::settings::{Settings, TABLE, stray_variables};

use crate::failure::{Outcome, Status};
use finding::{Finding, Verdict};

/// Raised when a field changes its meaning or goes.
const JSON_VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct Options {
    /// Print JSON, for a bug report
    #[arg(long)]
    json: bool,
}

fn check_settings() -> Finding {
    let (mut settings, mut faults) = (Settings::default(), Vec::new());
    for setting in TABLE {
        if let Some(Err(error)) = setting.inherited().map(|text| settings.set(setting, &text)) {
            faults.push(format!("{}: {error}", setting.variable));
        }
    }
    let absent = settings.drop_absent_devices(|| Client::open().ok()?.device_count().ok());
    faults.extend(absent.iter().map(|(setting, why)| format!("{}: {why}", setting.variable)));
    let strays = stray_variables();
    let verdict = match (faults.is_empty(), strays.iter().map(|stray| stray.is_misspelt()).max()) {
        (true, None) => Verdict::Ok,
        (true, Some(false)) => Verdict::Warning,
        _ => Verdict::Failed,
    };
    faults.extend(strays.iter().map(ToString::to_string));
    let advice = (verdict != Verdict::Ok).then_some("Correct or unset each. vramp does not act on them.");
    let detail = if faults.is_empty() { "every variable that is set can be read".into() } else { faults.join("; ") };
    Finding { check: "settings", device: None, verdict, detail, advice }
}

pub fn run(options: Options) -> Outcome {
    let (mut findings, mut out) = (checks::run_all(), std::io::stdout());
    findings.insert(0, check_settings());
    if options.json {
        let settings = std::env::vars_os().map(|pair| <[_; 2]>::from(pair).map(|text| text.display().to_string()));
        let settings: serde_json::Value =
            settings.filter(|[name, _]| name.starts_with("VRAMP_")).map(|[name, value]| (name, value)).collect();
        let report = json!({
            "format": "vramp-doctor",
            "version": JSON_VERSION,
            "vramp": env!("CARGO_PKG_VERSION"),
            "system": format!("{} {}", std::env::consts::OS, std::env::consts::ARCH),
            "settings": settings,
            "findings": findings,
        });
        writeln!(out, "{report:#}")?;
    } else {
        for Finding { check, device, verdict, detail, advice } in &findings {
            let (verdict, device) = (json!(verdict), device.map(|device| format!(" {device}")).unwrap_or_default());
            writeln!(out, "{:<8} {:<16} {detail}", verdict.as_str().unwrap_or(""), format!("{check}{device}"))?;
            advice.iter().try_for_each(|advice| writeln!(out, "{:<25} {advice}", ""))?;
        }
    }
    match findings.iter().filter(|finding| finding.verdict == Verdict::Failed).count() {
        0 => Ok(()),
        failed => Err(Status::Failed.because(format!("{failed} of the checks failed"))),
    }
}
