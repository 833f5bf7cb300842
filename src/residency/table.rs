//! One device's extents, and the room that is left.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::extents::{ExtentId, Extents};
use super::host_store::HostStore;
use super::movable::Paging;
use super::owners::Owners;
use crate::arena::{Arena, Mappings, PageKind, Room};
use crate::driver::{Context, MemoryHandle, PageFeatures, Pool};
use crate::gate::Gate;
use crate::timeline::{Marks, Timeline};
use crate::trace::Trace;
use crate::transfer::SavedPages;
use crate::turns::Seat;

/// Adjacent mappings that their holder has given up. They stay in place until `last_use` is done, or, if the driver
/// refused to remove them, until it agrees.
pub(super) struct Retired {
    pub size: usize,
    pub extents: Vec<ExtentId>,
    pub last_use: Marks,
}

/// Extents that nobody holds. They pass to the next holder, or go back to the driver once their work has ended.
#[derive(Default)]
pub(super) struct Unheld {
    pub by_kind: BTreeMap<PageKind, Vec<ExtentId>>,
    /// Host pages that requests under way have made for themselves, in bytes.
    pub spoken_for: usize,
}

/// The memory that the driver provides, and that counts toward the cap all the same.
#[derive(Default)]
pub(super) struct Provided {
    pub bytes: usize,
    pub pools: Vec<Pool>,
    pub frees: Marks,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Depth {
    #[default]
    Awake,
    Napping,
    Asleep,
}

#[derive(Default)]
pub(super) struct Sleep {
    pub depth: Depth,
    /// Some thread is copying with the lock let go, so nothing may be unmapped.
    pub is_copying: bool,
    /// It is kept after a wake, so that the next sleep need not lock host memory again.
    pub store: Option<SavedPages>,
}

/// What taking turns with other programs needs. Without a seat, the rest stays as it is.
#[derive(Default)]
pub(super) struct Lending {
    pub seat: Option<Arc<Seat>>,
    /// The gate's count at the last look, and the work that had been queued by then.
    pub passes: usize,
    pub work: Option<Marks>,
    /// It has given way since its last turn. This is how much of that was weights.
    pub owed: Option<usize>,
    /// The work that must end before it can give way, and when the last of that was queued.
    pub draining: Option<(Marks, Instant)>,
    /// How often such work has been taken for hung, and has then ended.
    pub misjudgements: u32,
    pub is_taken_for_hung: bool,
    pub is_asking: bool,
    pub next_try: Option<Instant>,
}

pub struct Residency {
    pub arena: Arena,
    pub timeline: Timeline,
    pub mappings: Mappings<ExtentId>,
    pub owners: Owners,
    pub paging: Paging,
    pub trace: Option<&'static Trace>,
    /// Whether a page can be at two addresses at once.
    pub can_alias: bool,
    pub(super) extents: Extents,
    pub(super) pool: Unheld,
    /// By address.
    pub(super) retired: BTreeMap<usize, Retired>,
    /// Addresses given back while something was still mapped in them.
    pub(super) lingering: Vec<Range<usize>>,
    pub(super) provided: Provided,
    pub(super) host: Arc<HostStore>,
    pub(super) sleep: Sleep,
    pub(super) lending: Lending,
    /// What the trial found to work for the pages of plain memory.
    pub(super) plain_features: PageFeatures,
    /// The free of a block of this size or more gets an exact event. It is zero while memory is short.
    pub(super) exact_from: usize,
    /// Reclaim did not cure "not ready", and nothing has been mapped since. More would be in vain.
    pub(super) mapping_is_stuck: bool,
    /// Waiting requests from which other threads keep taking what they free.
    pub(super) starving: usize,
}

impl Residency {
    pub fn new(arena: Arena, context: Context, host: Arc<HostStore>, gate: Arc<Gate>) -> Self {
        Self {
            timeline: Timeline::new(arena.driver, context),
            mappings: Mappings::new(arena.driver, arena.device),
            arena,
            owners: Owners::default(),
            paging: Paging::new(gate),
            trace: None,
            can_alias: true,
            extents: Extents::default(),
            pool: Unheld::default(),
            retired: BTreeMap::new(),
            lingering: Vec::new(),
            provided: Provided::default(),
            host,
            sleep: Sleep::default(),
            lending: Lending::default(),
            plain_features: PageFeatures::default(),
            exact_from: usize::MAX,
            mapping_is_stuck: false,
            starving: 0,
        }
    }

    /// The most that vramp could ever hold.
    #[inline]
    pub fn budget(&self) -> usize {
        self.arena.ledger.budget()
    }

    #[inline]
    pub fn is_asleep(&self) -> bool {
        self.sleep.depth == Depth::Asleep
    }

    pub fn is_napping(&self) -> bool {
        self.sleep.depth == Depth::Napping
    }

    pub fn is_awake(&self) -> bool {
        self.sleep.depth == Depth::Awake
    }

    /// Whether freed memory is likely to be wanted elsewhere soon, so that frees should get exact events.
    #[inline]
    pub fn is_short(&self) -> bool {
        self.exact_from == 0
    }

    /// Whether the free of a block should get an exact event, which costs several times as much as the free itself.
    /// Another stream may want a large block however much room there is.
    #[inline(always)]
    pub fn wants_exact_mark(&self, size: usize) -> bool {
        size >= self.exact_from
    }

    /// The room left, after a fresh look at the driver's figure.
    pub fn room(&mut self) -> Room {
        if let Some(context) = self.timeline.lasting_context() {
            self.arena.observe(context);
        }
        let room = self.arena.ledger.room();
        self.exact_from = if room.soft < (self.budget() / 4).cast_signed() { 0 } else { self.budget().div_ceil(64) };
        room
    }

    /// It changes whenever the extent moves.
    pub fn handle_of(&self, id: ExtentId) -> MemoryHandle {
        self.extents[id].handle().unwrap_or_default()
    }

    pub fn sleeping_bytes(&self) -> usize {
        if self.is_awake() {
            return 0;
        }
        self.extents.iter().filter(|extent| extent.handle().is_none()).map(|extent| extent.kind.size).sum()
    }
}
