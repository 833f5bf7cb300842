//! Measures, with the device's own clock, how long the link was busy and how long compute waited for it.

use std::collections::VecDeque;
use std::time::Duration;

use crate::driver::{Context, Driver, DriverResult, Event, Stream};

/// Past this many unread spans, new ones go unmeasured.
const MOST_SPANS: usize = 1 << 14;
const BYTES_REMEMBERED: f64 = 1e9;

struct Span {
    start: Event,
    end: Event,
    /// The bytes of a copy, or the step that waited.
    subject: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Readings {
    pub link_busy: Duration,
    /// The copies fade with age, since the first ones also wait for their sources to be locked.
    pub recent_bytes: f64,
    pub recent_seconds: f64,
    pub compute_wait: Duration,
}

pub struct Meter {
    driver: &'static Driver,
    context: Context,
    spare: Vec<Event>,
    copies: VecDeque<Span>,
    waits: VecDeque<Span>,
    /// The latest wait that was read. Compute ran from its end to the start of the next.
    last_wait: Option<Span>,
}

impl Meter {
    pub fn new(driver: &'static Driver, context: Context) -> Self {
        Self { driver, context, spare: Vec::new(), copies: VecDeque::new(), waits: VecDeque::new(), last_wait: None }
    }

    /// Notes when the stream gets this far. A failure only loses a measurement.
    pub fn stamp(&mut self, stream: Stream) -> Option<Event> {
        let driver = self.driver;
        let create = || driver.within(self.context, || driver.create_timed_event()).ok();
        let event = self.spare.pop().or_else(|| (self.copies.len() + self.waits.len() < MOST_SPANS).then(create)?)?;
        driver.record_event(event, stream).inspect_err(|_| self.spare.push(event)).ok().map(|()| event)
    }

    fn close(&mut self, start: Option<Event>, stream: Stream, subject: usize) -> Option<Span> {
        let (start, end) = (start?, self.stamp(stream));
        self.spare.extend(end.is_none().then_some(start));
        Some(Span { start, end: end?, subject })
    }

    pub fn note_copy(&mut self, start: Option<Event>, stream: Stream, bytes: usize) {
        let span = self.close(start, stream, bytes);
        self.copies.extend(span);
    }

    pub fn note_wait(&mut self, start: Option<Event>, stream: Stream, step: usize) {
        let span = self.close(start, stream, step);
        self.waits.extend(span);
    }

    /// Adds up the spans that have ended. `computed` gets the time from one step that waited to the next.
    pub fn read(&mut self, readings: &mut Readings, mut computed: impl FnMut(usize, usize, f64)) {
        if self.copies.is_empty() && self.waits.is_empty() {
            return;
        }
        let driver = self.driver;
        let between = |start, end| driver.elapsed_seconds(start, end).ok().map(|seconds| seconds.max(0.0));
        let length =
            |span: &Span| between(span.start, span.end).and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let read_all = || -> DriverResult {
            while let Some((time, span)) =
                self.copies.front().and_then(length).and_then(|time| Some((time, self.copies.pop_front()?)))
            {
                readings.link_busy += time;
                let fading = (-(span.subject as f64) / BYTES_REMEMBERED).exp();
                readings.recent_bytes = readings.recent_bytes * fading + span.subject as f64;
                readings.recent_seconds = readings.recent_seconds * fading + time.as_secs_f64();
                self.spare.extend([span.start, span.end]);
            }
            while let Some((time, span)) =
                self.waits.front().and_then(length).and_then(|time| Some((time, self.waits.pop_front()?)))
            {
                readings.compute_wait += time;
                let (start, step) = (span.start, span.subject);
                if let Some(earlier) = self.last_wait.replace(span) {
                    between(earlier.end, start)
                        .into_iter()
                        .for_each(|seconds| computed(earlier.subject, step, seconds));
                    self.spare.extend([earlier.start, earlier.end]);
                }
            }
            Ok(())
        };
        let _ = driver.within(self.context, || driver.relaxed(read_all));
    }

    /// Not for a meter whose context has gone.
    pub fn destroy(self) {
        let spans = self.copies.iter().chain(&self.waits).chain(&self.last_wait);
        spans
            .flat_map(|span| [span.start, span.end])
            .chain(self.spare)
            .for_each(|event| _ = self.driver.destroy_event(event));
    }
}
