//! Cuts a region's faults into passes and steps, and times a pass with events on the default stream.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::driver::{Code, Context, Driver, DriverResult, Event, Stream};
use crate::plan::spread::TimedStep;

/// Faults that go on for this long with no pass ending are forgotten.
const MOST_FAULTS: usize = 1 << 13;

#[derive(Default)]
struct Pass {
    /// For the start of each range, what `bytes` was at its first fault.
    firsts: FxHashMap<usize, usize>,
    /// Counts each range once.
    bytes: usize,
    faults: usize,
    has_missed: bool,
    /// It is empty unless the pass is timed.
    steps: Vec<TimedStep>,
    /// Two for each step that has begun to compute.
    stamps: Vec<Event>,
    /// A stamp was lost, or weights were uploaded, so its times say little of the next one's.
    is_spoilt: bool,
}

pub struct Passes {
    driver: &'static Driver,
    /// The events' own.
    context: Option<Context>,
    spare: Vec<Event>,
    current: Pass,
    /// It has ended, but the device may not have got that far.
    timed: Option<Pass>,
    last_bytes: usize,
    pub is_timing: bool,
}

impl Passes {
    pub fn new(driver: &'static Driver) -> Self {
        let (spare, current) = (Vec::new(), Pass::default());
        Self { driver, context: None, spare, current, timed: None, last_bytes: 0, is_timing: false }
    }

    /// A pass ends when a range comes round again with most of the weights used in between. Says if it had a miss.
    pub fn end_at(&mut self, range: &Range<usize>) -> Option<bool> {
        if self.current.faults >= MOST_FAULTS {
            self.last_bytes = 0;
            self.restart();
        }
        let pass = &self.current;
        let (bytes, has_missed) = (pass.bytes - pass.firsts.get(&range.start)?, pass.has_missed);
        if bytes < pass.bytes.max(self.last_bytes) / 8 * 7 {
            return None;
        }
        let is_whole = bytes == pass.bytes && pass.stamps.len() == 2 * pass.steps.len();
        if self.is_timing && is_whole && !pass.is_spoilt && self.timed.is_none() {
            self.timed = Some(std::mem::take(&mut self.current));
        }
        self.last_bytes = bytes;
        self.drop_current();
        Some(has_missed)
    }

    /// `context` is `None` if no event may be recorded now. Says whether it waits to hear of an allocation.
    pub fn note_fault(&mut self, range: &Range<usize>, missed: bool, context: Option<Context>) -> bool {
        let pass = &mut self.current;
        pass.firsts.entry(range.start).or_insert_with(|| {
            pass.bytes += range.len();
            pass.bytes - range.len()
        });
        (pass.faults, pass.has_missed) = (pass.faults + 1, pass.has_missed || missed);
        pass.is_spoilt |= !self.is_timing || context.is_none_or(|it| *self.context.get_or_insert(it) != it);
        if pass.is_spoilt {
            return false;
        }
        if pass.stamps.len().is_multiple_of(2) {
            pass.steps.push(TimedStep::default());
            self.stamp();
        }
        if let Some(step) = self.current.steps.last_mut() {
            if missed { &mut step.misses } else { &mut step.hits }.push(range.clone());
        }
        true
    }

    /// An operation allocates its result after its stream has been told to wait for the copies, and before its kernel.
    pub fn note_allocation(&mut self) {
        if !self.current.is_spoilt && !self.current.stamps.len().is_multiple_of(2) {
            self.stamp();
        }
    }

    fn stamp(&mut self) {
        let Self { driver, spare, current, .. } = self;
        let record = || -> DriverResult {
            let event = spare.pop().map_or_else(|| driver.create_timed_event(), Ok)?;
            current.stamps.push(event);
            driver.record_event(event, Stream::LEGACY)
        };
        let is_recorded = self.context.is_some_and(|context| driver.within(context, record).is_ok());
        current.is_spoilt |= !is_recorded;
    }

    pub fn note_upload(&mut self) {
        self.current.is_spoilt = true;
    }

    /// The latest steady pass with its times, once the device has finished it.
    pub fn take_timed(&mut self) -> Option<Vec<TimedStep>> {
        let (driver, Pass { steps, stamps, .. }) = (self.driver, self.timed.as_mut()?);
        let read = || {
            steps.iter_mut().zip(stamps.chunks(2)).rev().try_for_each(|(step, pair)| {
                step.began = driver.elapsed_seconds(stamps[0], pair[1])?;
                driver.elapsed_seconds(stamps[0], pair[0]).map(|seconds| step.reached = seconds)
            })
        };
        let outcome = driver.within(self.context?, || driver.relaxed(read));
        let pass = self.timed.take_if(|_| !outcome.is_err_and(|error| error.code == Code::NOT_READY))?;
        self.spare.extend(pass.stamps);
        outcome.ok().map(|()| pass.steps)
    }

    fn drop_current(&mut self) {
        self.spare.extend(std::mem::take(&mut self.current).stamps);
    }

    /// The next fault begins a pass.
    pub fn restart(&mut self) {
        self.drop_current();
        self.spare.extend(self.timed.take().into_iter().flat_map(|pass| pass.stamps));
    }

    /// The events have died with it.
    pub fn forget_context(&mut self, context: Context) {
        if self.context == Some(context) {
            *self = Self::new(self.driver);
        }
    }

    pub fn destroy(mut self) {
        self.restart();
        self.spare.iter().for_each(|event| _ = self.driver.destroy_event(*event));
    }
}
