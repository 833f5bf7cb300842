//! The page. Every text from the trace goes through `escaped`.

use super::chart::{self, Style, Track, escaped};
use super::summary::{MEMORY_KINDS, Series, Summary};

const MOST_TRACKS: usize = 7;
const MOST_ROWS: usize = 20;
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";

fn size(bytes: f64) -> String {
    let mebibytes = bytes / 1048576.0;
    if mebibytes < 1000.0 { format!("{mebibytes:.0} MiB") } else { format!("{:.1} GiB", mebibytes / 1024.0) }
}

fn points(series: &Series, figure: impl Fn(&[f64]) -> f64) -> Vec<(f64, f64)> {
    series.0.iter().map(|(time, figures)| (*time, figure(figures))).collect()
}

fn peak(points: &[(f64, f64)]) -> f64 {
    points.iter().map(|(_, figure)| *figure).fold(0.0, f64::max)
}

fn or_else(content: String, nothing: &str) -> String {
    if content.is_empty() { format!("<p>{nothing}</p>") } else { content }
}

fn memory(summary: &Summary, device: &str, series: &Series) -> String {
    let used = MEMORY_KINDS.iter().enumerate().rev().filter(|(kind, _)| peak(&points(series, |all| all[*kind])) > 0.0);
    let stacked = |(kind, name): (usize, &&str)| Track {
        name: name.to_string(),
        style: Style::Area,
        colour: kind,
        points: points(series, |all| all[..=kind].iter().sum()),
    };
    let mut tracks: Vec<_> = used.map(stacked).collect();
    let (held, cap) =
        (tracks.first().map_or(0.0, |top| peak(&top.points)), points(series, |all| all[MEMORY_KINDS.len()]));
    let at_peak = tracks.first().and_then(|top| top.points.iter().position(|(_, bytes)| *bytes == held));
    let cap_at_peak = cap.get(at_peak.unwrap_or(0)).map_or(0.0, |(_, cap)| *cap);
    // A cap far above would flatten everything else, so its line leaves the chart.
    let top = cap.iter().map(|(_, cap)| *cap).filter(|cap| *cap < 4.0 * held).fold(held, f64::max);
    let shown = cap.iter().map(|&(time, cap)| (time, cap.min(2.0 * top)));
    tracks.push(Track { name: "cap".into(), style: Style::Limit, colour: MEMORY_KINDS.len(), points: shown.collect() });
    let heading = format!("<h3>{}: at most {} of {}</h3>", escaped(device), size(held), size(cap_at_peak));
    heading + &chart::render(&tracks, summary.seconds, top, size)
}

fn residency(summary: &Summary) -> String {
    let mut all: Vec<_> = summary.residency.iter().map(|(name, series)| (name, points(series, |all| all[0]))).collect();
    all.sort_by(|left, right| peak(&right.1).total_cmp(&peak(&left.1)));
    let top = all.first().map_or(0.0, |(_, points)| peak(points));
    let track = |(colour, (name, points)): (usize, &(&String, Vec<_>))| Track {
        name: name.to_string(),
        style: Style::Line,
        colour,
        points: points.clone(),
    };
    let charts = all.chunks(MOST_TRACKS).map(|some| some.iter().enumerate().map(track).collect::<Vec<_>>());
    charts.map(|tracks| chart::render(&tracks, summary.seconds, top, size)).collect()
}

/// The share of each stretch of time that a running total of milliseconds grew by.
fn shares(series: &Series, which: usize, shortest: f64) -> Vec<(f64, f64)> {
    let (mut shares, mut totals) = (Vec::new(), points(series, |all| all[which]).into_iter());
    let Some(mut from) = totals.next() else { return shares };
    for (time, total) in totals {
        if time - from.0 >= shortest {
            shares.push((from.0, ((total - from.1) / 10.0 / (time - from.0)).clamp(0.0, 100.0)));
            from = (time, total);
        }
    }
    shares.into_iter().chain([(from.0, 0.0)]).collect()
}

/// The share of the time that each of some running totals took. Each is its index, its name and its colour.
fn chart_of_shares(summary: &Summary, series: &Series, totals: &[(usize, &str, usize)]) -> String {
    let track = |&(which, name, colour): &(usize, &str, usize)| Track {
        name: format!("{name}: {:.0} ms in all", last(series, which)),
        style: Style::Area,
        colour,
        points: shares(series, which, (summary.seconds / 40.0).max(1e-6)),
    };
    chart::render(&Vec::from_iter(totals.iter().map(track)), summary.seconds, 100.0, |share| format!("{share}%"))
}

fn last(series: &Series, which: usize) -> f64 {
    series.0.last().map_or(0.0, |(_, totals)| totals[which])
}

fn transfers(summary: &Summary, model: &str, series: &Series, [busy, stalled]: [&str; 2]) -> String {
    format!("<h3>{}</h3>", escaped(model)) + &chart_of_shares(summary, series, &[(0, busy, 4), (1, stalled, 6)])
}

fn spill(summary: &Summary, name: &str, series: &Series) -> String {
    let on_host =
        Track { name: "on the host".into(), style: Style::Area, colour: 1, points: points(series, |all| all[0]) };
    let top = peak(&on_host.points);
    format!("<h3>{}: {} moved in, {} moved out</h3>", escaped(name), size(last(series, 1)), size(last(series, 2)))
        + &chart::render(&[on_host], summary.seconds, top, size)
        + &chart_of_shares(summary, series, &[(3, "stalled for moves", 6)])
}

fn scopes(summary: &Summary) -> String {
    let mut worst: Vec<_> = summary.scopes.iter().filter(|(_, scope)| scope.breaks + scope.rogues > 0.0).collect();
    worst.sort_by(|(_, left), (_, right)| (right.breaks + right.rogues).total_cmp(&(left.breaks + left.rogues)));
    let rows = worst.iter().take(MOST_ROWS).map(|(path, scope)| {
        format!("<tr><td>{}<td>{}<td>{}<td>{}", escaped(path), scope.visits, scope.breaks, scope.rogues)
    });
    let heading = "<tr><th>Scope<th>Visits<th>Breaks<th>Rogues";
    if worst.is_empty() { String::new() } else { format!("<table>{heading}{}</table>", rows.collect::<String>()) }
}

pub fn render(file: &str, summary: &Summary) -> String {
    let spilled = |which: usize| summary.spill.values().map(|series| last(series, which)).sum::<f64>();
    let totals = [
        ("copied", size(summary.copied_bytes + spilled(1) + spilled(2))),
        ("evicted", size(summary.evicted_bytes)),
        ("faults that mapped", summary.faults.to_string()),
        ("misses", summary.misses.to_string()),
        ("host waiting", format!("{:.0} ms", summary.host_milliseconds[1] + spilled(3))),
        ("requests refused", summary.refusals.to_string()),
    ];
    let totals: String = totals.iter().map(|(what, figure)| format!("<li><b>{figure}</b>{what}</li>")).collect();
    let notes = [
        (!summary.has_end, "The trace has no end: its process was killed, or is still running."),
        (summary.is_abridged, "It has more models or scopes than a page can show, and the later ones are left out."),
    ];
    let notes: String =
        notes.iter().filter(|(applies, _)| *applies).map(|(_, note)| format!("<p class=note>{note}</p>")).collect();
    let memory = summary.memory.iter().map(|(device, series)| memory(summary, device, series)).collect();
    let on_device = ["link busy", "compute waiting for it"];
    let models = summary.streaming.iter().map(|(model, series)| transfers(summary, model, series, on_device));
    let host = Some(&summary.host).filter(|series| !series.0.is_empty());
    let host =
        host.map(|series| transfers(summary, "The host", series, ["queueing copies", "waiting for queued work"]));
    let sections = [
        ("Memory against the cap", or_else(memory, "vramp held none.")),
        ("Each model's residency", or_else(residency(summary), "No weights were paged.")),
        ("Transfers against stalls", or_else(models.chain(host).collect(), "No weights were copied or waited for.")),
        ("Scopes that break or leak rogues most", or_else(scopes(summary), "No scope had a break or a rogue.")),
    ];
    let refusal = summary.last_refusal.iter().map(|why| ("The last refusal", format!("<pre>{}</pre>", escaped(why))));
    let spilled = summary.spill.iter().map(|(name, series)| spill(summary, name, series)).collect::<String>();
    let spilled = (!spilled.is_empty()).then_some(("Spill", spilled));
    let sections: String = spilled
        .into_iter()
        .chain(sections)
        .chain(refusal)
        .map(|(title, body)| format!("<h2>{title}</h2>\n{body}\n"))
        .collect();
    let (file, program, style) = (escaped(file), escaped(&summary.program), include_str!("page.css"));
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<title>vramp: {file}</title>
<style>{style}</style>
<h1>{file} <small>{program}, {:.2} s</small></h1>
{notes}<ul class="totals">{totals}</ul>
{sections}"#,
        summary.seconds
    )
}
