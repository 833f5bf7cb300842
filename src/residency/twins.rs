//! Gives each page that is to leave the device a host page to go to.

use rustc_hash::{FxHashMap, FxHashSet};

use super::clients::Clients;
use super::extents::ExtentId;
use super::lock::Locked;
use super::mapping::host_kind;
use super::table::Residency;

/// By size, the addresses of the pages that are staying and have twins.
type Lenders = FxHashMap<usize, Vec<usize>>;

impl Residency {
    /// Gives the page's size if so.
    fn lacks_twin(&self, start: usize) -> Option<usize> {
        let page = self.paging.pages.get(&start).filter(|page| page.twin.is_none() && !self.is_on_host(page));
        page.map(|page| page.end - start)
    }

    fn lenders(&self, leaving: &[usize]) -> Lenders {
        let (leaving, mut lenders) = (FxHashSet::from_iter(leaving), Lenders::default());
        for (start, page) in
            self.paging.pages.iter().filter(|(start, page)| page.twin.is_some() && !leaving.contains(start))
        {
            lenders.entry(page.end - start).or_default().push(*start);
        }
        lenders
    }

    /// The list may be out of date.
    fn borrow_twin(&mut self, size: usize, lenders: &mut Lenders) -> Option<ExtentId> {
        let take = |start| self.paging.pages.get_mut(&start).filter(|page| page.end - start == size)?.take_twin();
        let alike = lenders.get_mut(&size)?;
        std::iter::from_fn(|| alike.pop()).find_map(take)
    }
}

impl<C: Clients> Locked<'_, C> {
    /// Some may get none, if host memory is short.
    pub(super) fn give_twins(&mut self, leaving: &[usize]) {
        let mut lenders = None;
        for &start in leaving {
            let Some(size) = self.residency.lacks_twin(start) else { continue };
            let (new, table) = (self.new_twin(size), &mut self.residency);
            let borrow = || {
                let lenders = lenders.get_or_insert_with(|| table.lenders(leaving));
                table.borrow_twin(size, lenders)
            };
            let Some(twin) = new.or_else(borrow) else { continue };
            if table.lacks_twin(start) == Some(size) && table.window_of(twin).is_ok() {
                table.paging.pages.entry(start).and_modify(|page| page.twin = Some(twin));
            } else {
                table.pool_extent(twin);
            }
        }
    }

    pub(super) fn new_twin(&mut self, size: usize) -> Option<ExtentId> {
        let (table, kind) = (&mut self.residency, host_kind(size));
        if let Some(idle) = table.take_idle(kind) {
            return Some(idle);
        }
        let (host, device) = (table.host.clone(), table.arena.device);
        if host.budget.room() < size {
            table.release_pool_keeping(0);
        }
        // A refusal would have the watching thread drop every twin.
        let place = (host.budget.room() >= size).then(|| self.unlocked(|| host.make_page(device, kind).ok()))??;
        Some(self.residency.extents.add(kind, place))
    }
}
