//! Brings pages to the device for good, before something that does not pass the gate is given them.

use std::ops::Range;

use super::clients::Clients;
use super::extents::{ExtentId, Mobility};
use super::lock::Locked;
use super::table::Residency;
use crate::arena::Usage;
use crate::driver::{MemoryHandle, PageFeatures};
use crate::forecast::{self, Batch};
use crate::timeline::Marks;

impl Residency {
    /// It leaves fixed pages as they are.
    fn set_mobility(&mut self, range: Range<usize>, mobility: Mobility) {
        for (_, page) in self.paging.within(range) {
            let extent = &mut self.extents[page.extent];
            extent.mobility = extent.mobility.map(|now| if now == Mobility::Fixed { now } else { mobility });
        }
    }

    fn away(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        self.paging.within(range).filter(|(_, page)| self.is_on_host(page)).map(|(start, page)| start..page.end)
    }
}

impl<C: Clients> Locked<'_, C> {
    /// Brings the pages under a range to the device, and says whether they are all there. If so, or if it `insists`,
    /// they never move again.
    pub fn fix(&mut self, range: Range<usize>, insists: bool) -> bool {
        let table = &mut self.residency;
        // No pass has been taken, which is what mends otherwise.
        let _else_nothing_moves = table.mend();
        table.set_mobility(range.clone(), Mobility::Arriving);
        let is_awake = self.rouse().is_ok();
        let table = &mut self.residency;
        let incoming: Vec<_> = table.away(range.clone()).filter(|page| table.can_come(page.start)).collect();
        if !incoming.is_empty() && table.is_free_to_move() {
            let bytes: usize = incoming.iter().map(ExactSizeIterator::len).sum();
            let lacking = bytes.saturating_add_signed(-table.room().soft);
            let outgoing = forecast::needed_latest(&table.candidates(), table.paging.now, lacking);
            self.move_pages_if(Batch { incoming: incoming.iter().map(|page| page.start).collect(), outgoing }, |_| {
                true
            });
        }
        let are_there = is_awake && self.residency.away(range.clone()).next().is_none();
        self.residency.set_mobility(range, if are_there || insists { Mobility::Fixed } else { Mobility::Free });
        are_there
    }

    /// Likewise for one extent, which need not be mapped. It gives the driver's handle, which is then final.
    pub fn fix_extent(&mut self, id: ExtentId, features: PageFeatures) -> Option<MemoryHandle> {
        self.rouse().ok()?;
        let table = &mut self.residency;
        // An earlier try may have left its alias, and a page with two mappings stays.
        table.release_pool();
        let mapped =
            table.paging.pages.iter().find(|(_, page)| page.extent == id).map(|(start, page)| *start..page.end);
        match mapped {
            _ if table.extents[id].host_bytes() == 0 => {}
            Some(range) => _ = self.fix(range, false),
            None => {
                let range = table.alias(&[id], Usage::Fixed).ok()?;
                table.add_movable(range.clone(), id, features);
                self.fix(range.clone(), false);
                self.residency.retire(range.start, vec![id], &Marks::default());
                self.residency.put_addresses(range);
            }
        }
        let extent = Some(&mut self.residency.extents[id]).filter(|extent| extent.host_bytes() == 0)?;
        extent.mobility = Some(Mobility::Fixed);
        extent.handle()
    }
}
