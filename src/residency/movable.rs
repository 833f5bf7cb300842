//! The record of the program's pages that can move between the device and the host while it runs.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::digest::{Digest, Digester};
use super::extents::ExtentId;
use crate::driver::{Context, PageFeatures, Stream};
use crate::forecast::{Habits, Pace, Starts, Tick};
use crate::gate::Gate;
use crate::timeline::{Mark, Marks};

/// One mapping of an extent that can spill.
pub struct Movable {
    pub end: usize,
    pub habits: Habits,
    pub starts: Starts,
    /// The addresses to which the program gave access in one call, which an allocator does for one array.
    pub opened_with: Range<usize>,
    pub(super) extent: ExtentId,
    /// Of its page on the device.
    pub(super) features: PageFeatures,
    /// While it is on the device: the host page that it came from, or that it will go to.
    pub(super) twin: Option<ExtentId>,
    /// Of the twin's bytes.
    pub(super) digest: Option<Digest>,
}

/// What moving needs in one of the program's contexts. It dies with that context.
#[derive(Clone, Copy)]
pub(super) struct Tools {
    pub context: Context,
    pub inward: Stream,
    pub outward: Stream,
    pub digester: Option<Digester>,
}

/// What is left of a wait for the device that ran out.
pub(super) struct Setback {
    pub unfinished: Marks,
    pub pause_ends: Instant,
    /// For the next wait, in seconds.
    pub patience: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MoveCounts {
    pub batches: u64,
    pub bytes_in: usize,
    pub bytes_out: usize,
    /// The time that moving took, without the wait for the program's own work.
    pub stalled: Duration,
}

pub struct Paging {
    pub gate: Arc<Gate>,
    /// Whether what does not fit gets host pages.
    pub is_on: bool,
    /// Whether the user knows that memory has spilled.
    pub has_told: bool,
    pub now: Tick,
    pub counts: MoveCounts,
    pub pace: Pace,
    /// By address.
    pub(super) pages: BTreeMap<usize, Movable>,
    /// The bytes of the program's extents that are on the host.
    pub(super) spilled: usize,
    /// The addresses that a move has left without a page. There are none between moves, unless the driver is failing.
    pub(super) torn: Vec<usize>,
    pub(super) digest_code: Option<Arc<[u8]>>,
    pub(super) tools: Option<Tools>,
    /// The tools' streams could not be waited for, so a move's copies may still be running.
    pub(super) is_unfinished: bool,
    /// Points in the queued work, oldest first. They show whether the device is getting on.
    pub(super) milestones: VecDeque<Mark>,
    pub(super) setback: Option<Setback>,
}

impl Paging {
    pub(super) fn new(gate: Arc<Gate>) -> Self {
        Self {
            gate,
            is_on: false,
            has_told: false,
            now: 0,
            counts: MoveCounts::default(),
            pace: Pace::default(),
            pages: BTreeMap::new(),
            spilled: 0,
            torn: Vec::new(),
            digest_code: None,
            tools: None,
            is_unfinished: false,
            milestones: VecDeque::new(),
            setback: None,
        }
    }

    /// Free pages of the heaps count too.
    pub fn spilled(&self) -> usize {
        self.spilled
    }

    pub(super) fn set_spilled(&mut self, bytes: usize) {
        if (std::mem::replace(&mut self.spilled, bytes) == 0) != (bytes == 0) {
            self.gate.note_memory_away(bytes > 0);
        }
    }

    /// The page around an address, after its start.
    pub fn around(&mut self, address: usize) -> Option<(usize, &mut Movable)> {
        let (start, page) = self.pages.range_mut(..=address).next_back()?;
        (address < page.end).then_some((*start, page))
    }

    /// The pages that overlap a range, each after its start.
    pub fn within(&self, range: Range<usize>) -> impl Iterator<Item = (usize, &Movable)> {
        let first = self.pages.range(..=range.start).next_back().filter(|(_, page)| range.start < page.end);
        let pages = self.pages.range(first.map_or(range.start, |(start, _)| *start)..);
        pages.map(|(start, page)| (*start, page)).take_while(move |(start, _)| *start < range.end)
    }

    /// Lets what is known of the past count for less.
    pub fn cool(&mut self, last_review: Tick) {
        self.pages.values_mut().for_each(|page| page.habits.cool(last_review));
        self.pace.fade();
    }

    pub fn forget_context(&mut self, context: Context) {
        self.tools.take_if(|tools| tools.context == context);
    }
}
