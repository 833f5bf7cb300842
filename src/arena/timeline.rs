//! Knows when queued work has finished, without ever draining the device.
//!
//! Each stream is a *queue* whose work is counted in epochs. A [`Mark`] names the current epoch and costs no driver
//! call. *Sealing* records an event that ends the epoch, and once that event completes, every mark up to it is done.

use std::collections::VecDeque;
use std::num::NonZeroU32;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::driver::{CaptureStatus, Context, Driver, DriverResult, Event, Stream};
use crate::index::Index;
use crate::sync::ThreadToken;

/// A queue with this many unfinished events is polled, then thinned.
const MOST_CHECKPOINTS: usize = 512;
/// Threads end without notice, so their idle queues are closed whenever this many queues have been opened.
const OPENINGS_PER_CLEAN_UP: usize = 256;

/// What a stream handle means to the calling thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamKey {
    pub context: Context,
    /// Null stands for all the work in the context.
    pub stream: Stream,
    thread: Option<ThreadToken>,
}

/// The key of a queue whose context is gone.
const NO_STREAM: StreamKey = StreamKey { context: Context(0), stream: Stream::NULL, thread: None };

impl StreamKey {
    #[inline(always)]
    pub fn new(context: Context, stream: Stream) -> Self {
        Self { context, stream, thread: (stream == Stream::PER_THREAD).then(ThreadToken::current) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueId(Index);

impl QueueId {
    #[inline(always)]
    pub fn at(index: usize) -> Self {
        Self(Index::new(index))
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        self.0.get()
    }
}

/// A thread at work on a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lane {
    pub thread: ThreadToken,
    pub queue: QueueId,
}

/// Tells one capture from the others on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CaptureId(NonZeroU32);

impl CaptureId {
    /// Stands for all the captures that share their memory.
    pub const EVERY: Self = Self(NonZeroU32::MAX);
}

/// A point in one queue's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    pub queue: QueueId,
    pub epoch: u64,
}

/// The latest mark of each of several queues.
#[derive(Clone, Debug, Default)]
pub struct Marks(SmallVec<[Mark; 1]>);

impl Marks {
    pub fn add(&mut self, mark: Mark) {
        match self.0.iter_mut().find(|held| held.queue == mark.queue) {
            Some(held) => held.epoch = held.epoch.max(mark.epoch),
            None => self.0.push(mark),
        }
    }

    pub fn merge(&mut self, other: &Marks) {
        other.iter().for_each(|mark| self.add(mark));
    }

    pub fn iter(&self) -> impl Iterator<Item = Mark> + '_ {
        self.0.iter().copied()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromIterator<Mark> for Marks {
    fn from_iter<I: IntoIterator<Item = Mark>>(marks: I) -> Self {
        let mut all = Self::default();
        marks.into_iter().for_each(|mark| all.add(mark));
        all
    }
}

/// How near some marks are to done, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    Done,
    Running,
    /// The event also covers work queued after the mark, which may itself be waiting for the caller.
    RunningBehindLaterWork,
    /// No event can be recorded or read now: a capture is under way, or the driver is failing.
    Unknown,
}

struct Checkpoint {
    epoch: u64,
    event: Event,
    late: bool,
}

struct Queue {
    key: StreamKey,
    /// False once the stream is gone. The slot is reused when its work is done, and its epochs carry on.
    open: bool,
    /// Threads that hold its id while they wait with the lock let go.
    waiters: usize,
    epoch: u64,
    done: u64,
    /// Whether the current epoch has been marked, so that an event is owed.
    owed: bool,
    checkpoints: VecDeque<Checkpoint>,
    spare_events: Vec<Event>,
}

impl Queue {
    fn latest_marked(&self) -> u64 {
        self.epoch - u64::from(!self.owed)
    }

    fn finish(&mut self) {
        (self.done, self.epoch, self.owed) = (self.epoch, self.epoch + 1, false);
    }

    fn is_idle(&self) -> bool {
        !self.owed && self.checkpoints.is_empty() && self.waiters == 0
    }
}

pub struct Timeline {
    driver: &'static Driver,
    queues: Vec<Queue>,
    by_key: FxHashMap<StreamKey, QueueId>,
    openings: usize,
    closings: u64,
    /// Contexts that some thread may be destroying, whose streams and events must be left alone meanwhile.
    closing: Vec<Context>,
    open_captures: usize,
    latest_capture: CaptureId,
}

impl Timeline {
    pub fn new(driver: &'static Driver) -> Self {
        let by_key = FxHashMap::default();
        Self {
            driver,
            queues: Vec::new(),
            by_key,
            openings: 0,
            closings: 0,
            closing: Vec::new(),
            open_captures: 0,
            latest_capture: CaptureId(NonZeroU32::MIN),
        }
    }

    /// Changes whenever a queue closes. Until then, a remembered id still belongs to its stream.
    #[inline(always)]
    pub fn closings(&self) -> u64 {
        self.closings
    }

    pub fn find(&self, key: StreamKey) -> Option<QueueId> {
        self.by_key.get(&key).copied()
    }

    pub fn queue(&mut self, key: StreamKey) -> QueueId {
        self.find(key).unwrap_or_else(|| self.open(key))
    }

    pub fn lane(&mut self, key: StreamKey) -> Lane {
        Lane { thread: ThreadToken::current(), queue: self.queue(key) }
    }

    #[inline(always)]
    pub fn key(&self, id: QueueId) -> &StreamKey {
        &self.queues[id.index()].key
    }

    fn open(&mut self, key: StreamKey) -> QueueId {
        self.openings += 1;
        let clean_up = self.openings.is_multiple_of(OPENINGS_PER_CLEAN_UP);
        if clean_up {
            for id in (0..self.queues.len()).map(QueueId::at) {
                let _ = self.poll(id);
                let queue = &mut self.queues[id.index()];
                if queue.open && queue.key.thread.is_some() && queue.is_idle() {
                    queue.open = false;
                    self.closings += 1;
                    self.by_key.remove(&queue.key);
                }
            }
        }
        for index in 0..self.queues.len() {
            if !self.queues[index].open && !self.queues[index].is_idle() {
                self.progress_of(Mark { queue: QueueId::at(index), epoch: self.queues[index].latest_marked() });
            }
        }
        let vacant =
            self.queues.iter().position(|queue| !queue.open && queue.is_idle() && !self.is_closing(queue.key.context));
        let id = QueueId::at(vacant.unwrap_or(self.queues.len()));
        match self.queues.get_mut(id.index()) {
            Some(queue) => {
                if queue.key.context != key.context {
                    queue.spare_events.drain(..).for_each(|event| _ = self.driver.destroy_event(event));
                }
                (queue.key, queue.open) = (key, true);
            }
            None => self.queues.push(Queue {
                key,
                open: true,
                waiters: 0,
                epoch: 1,
                done: 0,
                owed: false,
                checkpoints: VecDeque::new(),
                spare_events: Vec::new(),
            }),
        }
        self.by_key.insert(key, id);
        id
    }

    /// Call before the stream is destroyed, while an event can still be recorded on it.
    pub fn close(&mut self, stream: Stream) {
        if let Some(index) = self.queues.iter().position(|queue| queue.open && queue.key.stream == stream) {
            let _ = self.seal_late(QueueId::at(index));
            self.queues[index].open = false;
            self.closings += 1;
            self.by_key.remove(&self.queues[index].key);
        }
    }

    /// Keeps the id from passing to another stream, until `end_waiting`.
    pub fn begin_waiting(&mut self, id: QueueId) {
        self.queues[id.index()].waiters += 1;
    }

    pub fn end_waiting(&mut self, id: QueueId) {
        self.queues[id.index()].waiters -= 1;
    }

    pub fn is_closing(&self, context: Context) -> bool {
        self.closing.contains(&context)
    }

    /// Call before a call that may destroy the context, and `end_closing` after it.
    pub fn begin_closing(&mut self, context: Context) {
        self.closing.push(context);
    }

    pub fn end_closing(&mut self, context: Context) {
        self.closing.retain(|closing| *closing != context);
    }

    /// The context's work has ended, and its streams and events have gone with it.
    pub(super) fn forget_context(&mut self, context: Context) {
        for queue in self.queues.iter_mut().filter(|queue| queue.key.context == context) {
            (queue.key, queue.open, queue.checkpoints, queue.spare_events) =
                (NO_STREAM, false, VecDeque::new(), Vec::new());
            queue.finish();
        }
        self.by_key.retain(|key, _| key.context != context);
        self.closings += 1;
    }

    /// Marks the work queued so far on a stream that the caller is using and that is not capturing.
    ///
    /// A `prompt` mark gets its event now, so that waiting for it never includes later work.
    #[inline(always)]
    pub fn mark(&mut self, id: QueueId, prompt: bool) -> Mark {
        let mark = self.mark_unsealed(id);
        // Nobody can record the event later on another thread's default stream, or while a capture is open.
        if prompt || self.queues[id.index()].key.thread.is_some() || self.is_capturing() {
            let _ = self.seal(id, Some(self.queues[id.index()].key.stream), false);
        }
        mark
    }

    /// Marks a queue without touching its stream.
    #[inline(always)]
    pub fn mark_unsealed(&mut self, id: QueueId) -> Mark {
        let queue = &mut self.queues[id.index()];
        queue.owed = true;
        Mark { queue: id, epoch: queue.epoch }
    }

    /// Marks all the work queued so far in a context.
    pub fn mark_context(&mut self, context: Context) -> Mark {
        let id = self.queue(StreamKey::new(context, Stream::NULL));
        let mark = self.mark_unsealed(id);
        if !self.is_capturing() && !self.is_closing(context) && self.driver.can_record_context() {
            let _ = self.seal(id, None, false);
        }
        mark
    }

    /// Whether the mark is known to be done. It asks the driver nothing.
    #[inline(always)]
    pub fn is_done(&self, mark: Mark) -> bool {
        mark.epoch <= self.queues[mark.queue.index()].done
    }

    /// Whether new work on `queue` (or on any stream, for `None`) is sure to run after all the marks.
    pub fn all_precede(&self, marks: &Marks, queue: Option<QueueId>) -> bool {
        marks.iter().all(|mark| Some(mark.queue) == queue || self.is_done(mark))
    }

    /// Asks the driver about the marks, recording any events that are owed. It does not block.
    pub fn progress(&mut self, marks: &Marks) -> Progress {
        marks.iter().map(|mark| self.progress_of(mark)).max().unwrap_or(Progress::Done)
    }

    pub fn progress_of(&mut self, mark: Mark) -> Progress {
        if self.is_done(mark) {
            return Progress::Done;
        }
        if self.is_closing(self.key(mark.queue).context) {
            return Progress::Running;
        }
        if mark.epoch == self.queues[mark.queue.index()].epoch {
            let _ = self.seal_late(mark.queue);
        }
        let polled = self.poll(mark.queue);
        let queue = &self.queues[mark.queue.index()];
        match queue.checkpoints.iter().find(|checkpoint| checkpoint.epoch >= mark.epoch) {
            _ if mark.epoch <= queue.done => Progress::Done,
            Some(checkpoint) if polled.is_ok() && checkpoint.late => Progress::RunningBehindLaterWork,
            Some(_) if polled.is_ok() => Progress::Running,
            _ => Progress::Unknown,
        }
    }

    /// Makes a stream that is not capturing wait for a mark. If that cannot be done, the host must wait instead.
    pub fn make_wait(&mut self, stream: Stream, mark: Mark) -> bool {
        if mark.epoch == self.queues[mark.queue.index()].epoch {
            let _ = self.seal_late(mark.queue);
        }
        let queue = &self.queues[mark.queue.index()];
        let covering = queue.checkpoints.partition_point(|checkpoint| checkpoint.epoch < mark.epoch);
        let checkpoint = queue.checkpoints.get(covering).filter(|_| !self.is_closing(queue.key.context));
        self.is_done(mark)
            || checkpoint.is_some_and(|checkpoint| self.driver.stream_wait_event(stream, checkpoint.event).is_ok())
    }

    /// Records the events owed for marks that were made just now.
    pub fn seal_now(&mut self, marks: &Marks) {
        for mark in marks.iter() {
            if mark.epoch == self.queues[mark.queue.index()].epoch {
                let _ = self.seal_from_outside(mark.queue, false);
            }
        }
    }

    fn seal_late(&mut self, id: QueueId) -> DriverResult {
        self.seal_from_outside(id, true)
    }

    /// Records the event owed by a queue that the caller may not be using.
    fn seal_from_outside(&mut self, id: QueueId, late: bool) -> DriverResult {
        if *self.key(id) == NO_STREAM {
            self.queues[id.index()].finish();
        }
        let queue = &self.queues[id.index()];
        // Any stream can join an open capture at any moment, and would swallow the event.
        if !queue.owed || self.is_capturing() || self.is_closing(queue.key.context) {
            return Ok(());
        }
        let reachable = queue.open && queue.key.thread.is_none() && queue.key.stream != Stream::NULL;
        self.seal(id, reachable.then_some(queue.key.stream), late)
    }

    /// Ends the epoch with an event on `stream`, or on the whole context for `None`.
    fn seal(&mut self, id: QueueId, stream: Option<Stream>, late: bool) -> DriverResult {
        if self.queues[id.index()].checkpoints.len() >= MOST_CHECKPOINTS {
            let _ = self.poll(id);
            self.thin(id);
        }
        let (driver, queue) = (self.driver, &mut self.queues[id.index()]);
        let context = queue.key.context;
        driver.within(context, || {
            if stream.is_none() && !driver.can_record_context() {
                driver.relaxed(|| driver.synchronize())?;
                queue.spare_events.extend(queue.checkpoints.drain(..).map(|checkpoint| checkpoint.event));
                queue.done = queue.epoch;
            } else {
                let event = queue.spare_events.pop().map_or_else(|| driver.create_event(), Ok)?;
                match stream {
                    Some(stream) => driver.record_event(event, stream),
                    None => driver.record_context(event, context),
                }
                .inspect_err(|_| queue.spare_events.push(event))?;
                queue.checkpoints.push_back(Checkpoint { epoch: queue.epoch, event, late });
            }
            queue.epoch += 1;
            queue.owed = false;
            Ok(())
        })
    }

    /// Drops every second event of a long queue. Their marks finish with the next one instead.
    fn thin(&mut self, id: QueueId) {
        let Queue { checkpoints, spare_events, .. } = &mut self.queues[id.index()];
        let mut behind = checkpoints.len();
        if behind > MOST_CHECKPOINTS / 2 {
            checkpoints.retain(|checkpoint| {
                behind -= 1;
                let keep = behind.is_multiple_of(2);
                spare_events.extend((!keep).then_some(checkpoint.event));
                keep
            });
        }
    }

    fn poll(&mut self, id: QueueId) -> DriverResult {
        let (driver, queue) = (self.driver, &mut self.queues[id.index()]);
        if queue.checkpoints.is_empty() || self.closing.contains(&queue.key.context) {
            return Ok(());
        }
        // Events complete in order and a query is dear, so try the newest and then bisect.
        let count_complete = || {
            let (mut complete, mut unsure_end) = (0, queue.checkpoints.len());
            let mut probe = unsure_end - 1;
            while complete < unsure_end {
                if driver.event_is_complete(queue.checkpoints[probe].event)? {
                    complete = probe + 1;
                } else {
                    unsure_end = probe;
                }
                probe = complete.midpoint(unsure_end);
            }
            Ok(complete)
        };
        // Always relaxed: a capture on another device forbids the query too.
        let complete = driver.relaxed(count_complete)?;
        for checkpoint in queue.checkpoints.drain(..complete) {
            queue.done = checkpoint.epoch;
            queue.spare_events.push(checkpoint.event);
        }
        Ok(())
    }

    /// Whether any capture is open.
    #[inline(always)]
    pub fn is_capturing(&self) -> bool {
        self.open_captures > 0
    }

    /// The capture state of a stream that the caller is using.
    #[inline(always)]
    pub fn capture_status(&self, stream: Stream) -> CaptureStatus {
        if self.is_capturing() { self.driver.capture_status(stream) } else { CaptureStatus::None }
    }

    /// Differs for every capture that a stream takes part in.
    pub fn latest_capture(&self) -> CaptureId {
        self.latest_capture
    }

    /// Call before a capture begins, which is the last chance to record the events that are owed, and after one ends.
    pub fn set_open_captures(&mut self, count: usize) {
        if count > self.open_captures {
            (0..self.queues.len()).for_each(|index| _ = self.seal_late(QueueId::at(index)));
            self.latest_capture.0 = self.latest_capture.0.checked_add(1).unwrap_or(NonZeroU32::MIN);
        }
        self.open_captures = count;
    }
}
