//! Second addresses for scattered pages. They let a large block use whatever pages are free, which keeps a graph's
//! physical memory at its live peak.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use slab::Slab;

use super::plane::Plane;
use crate::arena::{Arena, Need, PageId};

/// How many views of the right length are tried before a new one is mapped.
const PROBES: usize = 64;

/// A slot can be reused, so steps that outlive their view tell by the serial.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ViewId {
    slot: usize,
    serial: u64,
}

pub struct View {
    serial: u64,
    pub addresses: Range<usize>,
    /// The plane's units, one for each page, in the order mapped.
    pub runs: Vec<Range<usize>>,
    pages: Vec<PageId>,
}

#[derive(Default)]
pub struct Views {
    all: Slab<View>,
    by_length: FxHashMap<usize, Vec<ViewId>>,
    made: u64,
    pub bytes: usize,
}

impl Views {
    pub fn count(&self) -> usize {
        self.all.len()
    }

    #[inline]
    pub fn get(&self, id: ViewId) -> Option<&View> {
        self.all.get(id.slot).filter(|view| view.serial == id.serial)
    }

    pub fn find(&self, pages: usize, usable: impl Fn(&View) -> bool) -> Option<ViewId> {
        self.by_length.get(&pages)?.iter().rev().take(PROBES).find(|id| usable(&self.all[id.slot])).copied()
    }

    pub fn map(&mut self, arena: &mut Arena, plane: &Plane, runs: Vec<Range<usize>>) -> Result<ViewId, Need> {
        let pages: Vec<_> = runs.iter().cloned().flatten().filter_map(|position| plane.page(position)).collect();
        let addresses = arena.alias(&pages)?;
        self.made += 1;
        self.bytes += addresses.len();
        let same_length = self.by_length.entry(pages.len()).or_default();
        let id =
            ViewId { slot: self.all.insert(View { serial: self.made, addresses, runs, pages }), serial: self.made };
        same_length.push(id);
        Ok(id)
    }

    /// Drops the views that show a page which has left the plane.
    pub fn drop_broken(&mut self, arena: &mut Arena, plane: &Plane) {
        self.drop_where(arena, plane, |_, view| view.runs.iter().any(|run| plane.count_absent(run) > 0));
    }

    /// Drops the views that no step refers to, unless a live block or a capture may be using them.
    pub fn drop_unused(&mut self, arena: &mut Arena, plane: &Plane, used: &FxHashSet<ViewId>) {
        let may_be_live = |view: &View| view.runs.iter().all(|run| plane.is_taken(run));
        let may_be_captured = |view: &View| view.runs.iter().all(|run| plane.is_captured(run));
        self.drop_where(arena, plane, |id, view| !(used.contains(&id) || may_be_live(view) || may_be_captured(view)));
    }

    fn drop_where(&mut self, arena: &mut Arena, plane: &Plane, doomed: impl Fn(ViewId, &View) -> bool) {
        self.by_length.retain(|_, ids| {
            for id in ids.extract_if(.., |id| doomed(*id, &self.all[id.slot])).collect::<Vec<_>>() {
                let View { addresses, runs, pages, .. } = self.all.remove(id.slot);
                self.bytes -= addresses.len();
                arena.retire(addresses.start, pages, &plane.last_use(&runs));
                arena.put_addresses(addresses);
            }
            !ids.is_empty()
        });
    }
}
