//! `vramp report`: one page, with no script and nothing to fetch.

mod chart;
mod page;
mod summary;

use std::fs::File;
use std::io::BufReader;
use std::path::PathBuf;

use vramp::os::file::facts_at;
use vramp::output::{self, Kind};

use crate::failure::{Outcome, Status};
use summary::Summary;

const PAGE: Kind = Kind {
    name: "a page that `vramp report` made",
    recognises: |start| {
        start.starts_with(b"<!doctype html>") && String::from_utf8_lossy(start).contains("\n<title>vramp: ")
    },
};

#[derive(clap::Args)]
pub struct Options {
    /// A file that `vramp run --trace` wrote
    trace: PathBuf,
    /// The page to write
    #[arg(short, long, value_name = "FILE.html")]
    output: PathBuf,
}

pub fn run(Options { trace, output }: Options) -> Outcome {
    let about_trace = |why: String| Status::Failed.because(format!("{}: {why}", trace.display()));
    if output.as_os_str() == "-" {
        return Err(Status::BadInput.because("-o: write /dev/stdout for standard output, or ./- for a file"));
    }
    let facts = facts_at(&trace).map_err(|error| about_trace(error.to_string()))?;
    if facts_at(&output).is_ok_and(|existing| existing.identity == facts.identity) {
        return Err(Status::BadInput.because("the page would replace the trace; give -o another name"));
    }
    output::check(&output, PAGE)
        .map_err(|error| Status::BadInput.because(format!("-o: {}: {error}", output.display())))?;
    let file = File::open(&trace).map_err(|error| about_trace(error.to_string()))?;
    let summary = Summary::read(BufReader::new(file)).map_err(about_trace)?;
    let page = page::render(&trace.file_name().unwrap_or_default().to_string_lossy(), &summary);
    output::write_whole(&output, PAGE, page.as_bytes())
        .map_err(|error| Status::Failed.because(format!("cannot write {}: {error}", output.display())))
}
