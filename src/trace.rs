//! A trace file in Chrome's JSON format, with one event on each line. `docs/reference/traces.md` lists the events.
//!
//! The format allows the closing bracket to be missing, so whatever has been written can be read.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::os;
use crate::output::{self, Kind, Sink};
use crate::size::{Bytes, GIB, KIB};
use crate::sync::ThreadToken;

/// The name of the first event.
pub const FORMAT: &str = "vramp-trace";
/// Raised when an event changes its meaning or goes. New events and arguments do not raise it.
pub const VERSION: u64 = 1;

pub const TRACE_FILE: Kind = Kind {
    name: "a trace",
    recognises: |start| {
        start.starts_with(b"[\n")
            && String::from_utf8_lossy(start).lines().nth(1).is_some_and(|first| first.contains(FORMAT))
    },
};

const MOST_BUFFERED: usize = 64 * KIB;
const LONGEST_BUFFERED: Duration = Duration::from_millis(100);
const LARGEST_FILE: usize = 4 * GIB;

struct Output {
    /// `None` once it is closed, full or has failed.
    file: Option<Sink>,
    buffer: Vec<u8>,
    written: usize,
    flushed: Instant,
}

pub struct Trace {
    path: PathBuf,
    process: u32,
    start: Instant,
    output: Mutex<Output>,
}

impl Trace {
    /// No file is ever overwritten: if the name is taken, as by another process, this one's id goes into it.
    pub fn create(pattern: &Path) -> io::Result<Self> {
        let (start, process, thread) = (Instant::now(), std::process::id(), ThreadToken::current().number());
        let first =
            json!({"ph": "M", "name": FORMAT, "args": {"version": VERSION}, "ts": 0.0, "pid": process, "tid": thread});
        let (file, path) =
            Sink::begin(&output::for_this_process(pattern), TRACE_FILE, format!("[\n{first},\n").as_bytes())?;
        let output = Mutex::new(Output { file: Some(file), buffer: Vec::new(), written: 0, flushed: start });
        let trace = Self { path, process, start, output };
        let program =
            std::env::current_exe().ok().and_then(|path| Some(path.file_name()?.to_string_lossy().into_owned()));
        trace.add(json!({"ph": "M", "name": "process_name", "args": {"name": program}}), start);
        trace.flush();
        Ok(trace)
    }

    /// Something that began at `start`, on this thread, and has just ended.
    pub fn span(&self, kind: &str, name: &str, start: Instant, arguments: Value) {
        let length = microseconds(start.elapsed());
        self.add(json!({"ph": "X", "cat": kind, "name": name, "dur": length, "args": arguments}), start);
    }

    pub fn instant(&self, kind: &str, name: &str, arguments: Value) {
        self.add(json!({"ph": "i", "s": "t", "cat": kind, "name": name, "args": arguments}), Instant::now());
    }

    /// Figures that hold until the next event of this name. Each becomes a track.
    pub fn counter(&self, kind: &str, name: &str, figures: Value) {
        self.add(json!({"ph": "C", "cat": kind, "name": name, "args": figures}), Instant::now());
    }

    fn add(&self, mut event: Value, time: Instant) {
        event["ts"] = microseconds(time.saturating_duration_since(self.start)).into();
        (event["pid"], event["tid"]) = (self.process.into(), ThreadToken::current().number().into());
        let mut output = self.output.lock();
        let _ = writeln!(output.buffer, "{event},");
        if output.buffer.len() > MOST_BUFFERED || output.flushed.elapsed() > LONGEST_BUFFERED {
            self.write(&mut output);
        }
    }

    pub fn flush(&self) {
        self.write(&mut self.output.lock());
    }

    /// Later events are dropped.
    pub fn close(&self) {
        let (mut output, time) = (self.output.lock(), microseconds(self.start.elapsed()));
        let _ = writeln!(
            output.buffer,
            "{}\n]",
            json!({"ph": "i", "s": "p", "name": "exit", "ts": time, "pid": self.process})
        );
        self.write(&mut output);
        output.file = None;
    }

    fn write(&self, Output { file, buffer, written, flushed }: &mut Output) {
        *written += buffer.len();
        let outcome = match file {
            Some(_) if *written > LARGEST_FILE => {
                Err(io::Error::other(format!("it has reached {}", Bytes(LARGEST_FILE))))
            }
            Some(file) if !buffer.is_empty() => file.write(buffer),
            _ => Ok(()),
        };
        if let Err(error) = outcome {
            *file = None;
            os::tell_user(format_args!("the trace in {} ends here: {error}", self.path.display()));
        }
        buffer.clear();
        *flushed = Instant::now();
    }
}

fn microseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}
