//! The unit of page-locking: a stretch of a file, or one range of memory.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use smallvec::SmallVec;

use super::file::OpenFile;
use super::locker::{Locked, Locker};
use super::locks::{Demand, Kind, Registration};
use crate::driver::{HostBytes, HostRange};
use crate::host_budget::HostCharge;
use crate::sync::RwLock;

#[derive(Clone)]
pub enum Content {
    /// The program's.
    Memory(HostBytes),
    /// vramp's own copy. It has no charge if the host budget was full.
    Own(HostBytes, Option<Arc<HostCharge>>),
    File(Arc<OpenFile>),
}

impl Content {
    pub fn len(&self) -> usize {
        match self {
            Self::Memory(bytes) | Self::Own(bytes, _) => bytes.as_slice().len(),
            Self::File(file) => file.len(),
        }
    }
}

enum State {
    Untried,
    /// It is tried again once something has been unlocked, or if it has become more important.
    Refused {
        releases: usize,
        repeated: bool,
    },
    Locked(Locked),
}

struct Span {
    offsets: Range<usize>,
    state: State,
}

impl Span {
    fn locked(&self) -> Option<&Locked> {
        match &self.state {
            State::Locked(locked) if locked.registration.is_live() => Some(locked),
            _ => None,
        }
    }
}

/// How some bytes travel.
pub enum Route {
    /// With what keeps the bytes locked until the copy is queued, unless the program does.
    Direct(HostRange, Option<Arc<Registration>>),
    Staged,
}

/// All offsets count from the start of the file or of the memory, not of the piece.
pub struct Piece {
    locker: Arc<Locker>,
    pub offsets: Range<usize>,
    content: Content,
    /// They cover the piece in order, until it is closed.
    spans: RwLock<Vec<Span>>,
    staged_bytes: AtomicUsize,
}

impl Piece {
    pub fn new(locker: &Arc<Locker>, offsets: Range<usize>, content: Content) -> Arc<Self> {
        let spans = RwLock::new(vec![Span { offsets: offsets.clone(), state: State::Untried }]);
        Arc::new(Self { locker: locker.clone(), offsets, content, spans, staged_bytes: AtomicUsize::new(0) })
    }

    pub fn note_staged(&self, bytes: usize) {
        self.staged_bytes.fetch_add(bytes, Ordering::Relaxed);
    }

    /// A model that fits is read once, and should not keep its file locked for that.
    pub fn is_file_on_first_reading(&self) -> bool {
        matches!(self.content, Content::File(_)) && self.staged_bytes.load(Ordering::Relaxed) < self.offsets.len()
    }

    fn within(&self, offsets: &Range<usize>) -> Range<usize> {
        offsets.start - self.offsets.start..offsets.end - self.offsets.start
    }

    fn locked_by_program(&self, offsets: &Range<usize>) -> Option<HostRange> {
        let Content::Memory(bytes) = &self.content else { return None };
        let range = bytes.range().slice(self.within(offsets));
        self.locker.locks.is_locked_by_program(&range.addresses()).then_some(range)
    }

    fn is_worth_trying(&self, span: &Span, demand: Demand) -> bool {
        let may_succeed = match span.state {
            State::Refused { releases, repeated } => {
                releases != self.locker.locks.releases() || (demand.repeated && !repeated)
            }
            _ => span.locked().is_none(),
        };
        may_succeed && self.locked_by_program(&span.offsets).is_none()
    }

    /// Brings a file's pages into the cache. A failure is met again by whoever locks them.
    pub fn populate(&self) {
        if let Content::File(file) = &self.content {
            let _ = file.mapping().map(|mapping| mapping.slice(self.offsets.clone()).populate());
        }
    }

    /// False while another thread is locking it.
    pub fn needs_locking(&self, demand: Demand) -> bool {
        self.spans.try_read().is_some_and(|spans| spans.iter().any(|span| self.is_worth_trying(span, demand)))
    }

    /// Locks what it can, or waits for the thread that is doing so.
    pub fn lock(&self, demand: Demand) {
        if !self.spans.read().iter().any(|span| self.is_worth_trying(span, demand)) {
            return;
        }
        let mut spans = self.spans.write();
        for span in std::mem::take(&mut *spans) {
            if self.is_worth_trying(&span, demand) {
                // A registration that died with its context still counts against the limit until it is dropped.
                drop(span.state);
                spans.extend(self.lock_span(span.offsets, demand));
            } else {
                spans.push(span);
            }
        }
    }

    fn lock_span(&self, offsets: Range<usize>, demand: Demand) -> impl Iterator<Item = Span> {
        let releases = self.locker.locks.releases();
        let parts = match &self.content {
            Content::Memory(bytes) => self.locker.lock_memory(&bytes.slice(self.within(&offsets)), demand),
            Content::Own(bytes, charge) => {
                let kind = if charge.is_some() { Kind::Booked } else { Kind::Own };
                self.locker.lock_whole(bytes.range().clone(), kind, demand)
            }
            Content::File(file) => match file.mapping() {
                Some(mapping) => self.locker.lock_whole(mapping.slice(offsets.clone()), Kind::File, demand),
                None => vec![(offsets.len(), None)],
            },
        };
        parts.into_iter().scan(offsets.start, move |at, (len, locked)| {
            *at += len;
            let state = locked.map_or(State::Refused { releases, repeated: demand.repeated }, State::Locked);
            Some(Span { offsets: *at - len..*at, state })
        })
    }

    /// Splits the wanted bytes that lie in this piece at the edges of its registrations.
    pub fn routes(&self, wanted: &Range<usize>, demand: Demand) -> SmallVec<[(Range<usize>, Route); 3]> {
        let route = |(span, part): (&Span, Range<usize>)| {
            let direct = span.locked().map(|Locked { bytes, registration }| {
                registration.note_use(demand.context);
                let bytes = bytes.slice(part.start - span.offsets.start..part.end - span.offsets.start);
                Route::Direct(bytes, Some(registration.clone()))
            });
            let by_program = || self.locked_by_program(&part).map(|bytes| Route::Direct(bytes, None));
            let route = direct.or_else(by_program).unwrap_or(Route::Staged);
            (part, route)
        };
        overlaps(&self.spans.read(), wanted).map(route).collect()
    }

    /// It never waits.
    pub fn is_locked(&self, wanted: &Range<usize>) -> bool {
        self.spans.try_read().is_some_and(|spans| {
            overlaps(&spans, wanted)
                .all(|(span, part)| span.locked().is_some() || self.locked_by_program(&part).is_some())
        })
    }

    /// Gives up its locks, which waits for the whole device. It is tried again at its next use.
    pub fn unlock(&self) {
        let take =
            |span: &mut Span| span.locked().is_some().then(|| std::mem::replace(&mut span.state, State::Untried));
        let locked: Vec<_> = self.spans.write().iter_mut().filter_map(take).collect();
        drop(locked);
    }

    /// Unlocks it on this thread. A background thread that still holds the piece will find nothing to touch.
    pub fn close(&self) {
        let spans = std::mem::take(&mut *self.spans.write());
        drop(spans);
    }
}

fn overlaps<'a>(spans: &'a [Span], wanted: &Range<usize>) -> impl Iterator<Item = (&'a Span, Range<usize>)> {
    let parts = spans.iter().map(|span| (span, span.offsets.start.max(wanted.start)..span.offsets.end.min(wanted.end)));
    parts.filter(|(_, part)| !part.is_empty())
}
