//! Second addresses for scattered pages. They let a large block use whatever pages are free, which keeps a graph's
//! physical memory at its live peak.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use slab::Slab;

use super::plane::Plane;
use crate::arena::Usage;
use crate::residency::{ExtentId, Need, Residency};

/// How many views of the right length are tried before a new one is mapped.
const PROBES: usize = 64;

pub struct View {
    pub addresses: Range<usize>,
    /// The plane's units, one for each page, in the order mapped.
    pub runs: Vec<Range<usize>>,
    pages: Vec<ExtentId>,
}

#[derive(Default)]
pub struct Views {
    all: Slab<View>,
    by_length: FxHashMap<usize, Vec<usize>>,
    pub bytes: usize,
}

impl Views {
    pub fn count(&self) -> usize {
        self.all.len()
    }

    /// A slot can be reused, so a step that may have outlived its view must compare the addresses.
    pub fn get(&self, slot: usize) -> Option<&View> {
        self.all.get(slot)
    }

    pub fn find(&self, pages: usize, usable: impl Fn(&View) -> bool) -> Option<usize> {
        self.by_length.get(&pages)?.iter().rev().take(PROBES).find(|id| usable(&self.all[**id])).copied()
    }

    pub fn map(&mut self, residency: &mut Residency, plane: &Plane, runs: Vec<Range<usize>>) -> Result<usize, Need> {
        let pages: Vec<_> = runs.iter().cloned().flatten().filter_map(|position| plane.page(position)).collect();
        let addresses = residency.alias(&pages, Usage::Pooled)?;
        self.bytes += addresses.len();
        let same_length = self.by_length.entry(pages.len()).or_default();
        let id = self.all.insert(View { addresses, runs, pages });
        same_length.push(id);
        Ok(id)
    }

    /// Drops the views that show a page which has left the plane.
    pub fn drop_broken(&mut self, residency: &mut Residency, plane: &Plane) {
        self.drop_where(residency, plane, |view| view.runs.iter().any(|run| plane.count_absent(run) > 0));
    }

    /// Drops the views whose addresses are not `used` by a step, unless a live block or a capture may be using them.
    pub fn drop_unused(&mut self, residency: &mut Residency, plane: &Plane, used: &FxHashSet<usize>) {
        let may_be_live = |view: &View| view.runs.iter().all(|run| plane.is_taken(run));
        let may_be_captured = |view: &View| view.runs.iter().all(|run| plane.is_captured(run));
        self.drop_where(residency, plane, |view| {
            !(used.contains(&view.addresses.start) || may_be_live(view) || may_be_captured(view))
        });
    }

    fn drop_where(&mut self, residency: &mut Residency, plane: &Plane, doomed: impl Fn(&View) -> bool) {
        self.by_length.retain(|_, ids| {
            for id in ids.extract_if(.., |id| doomed(&self.all[*id])).collect::<Vec<_>>() {
                let View { addresses, runs, pages, .. } = self.all.remove(id);
                self.bytes -= addresses.len();
                residency.retire(addresses.start, pages, &plane.last_use(&runs));
                residency.put_addresses(addresses);
            }
            !ids.is_empty()
        });
    }
}
