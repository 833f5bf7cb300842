//! Taking the memory out from under every address, and putting it back. The caller saves and restores the bytes.

use std::ops::Range;
use std::time::Instant;

use super::pages::Page;
use super::{Arena, Claim, Need, PageId};
use crate::driver::{Code, DriverResult, PageFeatures, twice};

/// A page's bytes: one of its addresses, and where they are saved.
pub struct Saved {
    pub addresses: Range<usize>,
    pub offset: usize,
}

impl Saved {
    /// The offset after the last of them.
    pub fn end_of(pages: &[Self]) -> usize {
        pages.iter().map(|page| page.offset + page.addresses.len()).max().unwrap_or(0)
    }
}

impl Arena {
    #[inline(always)]
    pub fn is_asleep(&self) -> bool {
        self.asleep
    }

    pub fn has_exported_pages(&self) -> bool {
        self.pages.iter().any(|(_, page)| page.shared && page.charge > 0)
    }

    pub fn sleeping_bytes(&self) -> usize {
        self.pages.iter().filter(|(_, page)| page.is_released).map(|(_, page)| page.kind.size).sum()
    }

    /// Gives each mapped page on the device a place among the saved bytes, in the order of their addresses.
    pub fn plan_sleep(&mut self) -> Vec<Saved> {
        self.pages.iter_mut().for_each(|(_, page)| page.saved_at = None);
        let mut end = 0;
        for mapping in self.access.mapped.values() {
            let page = &mut self.pages[mapping.page.0];
            if page.charge > 0 && page.saved_at.is_none() {
                (page.saved_at, end) = (Some(end), end + page.kind.size);
            }
        }
        self.saved()
    }

    /// Leaves out the pages that have been given up since.
    pub fn saved(&self) -> Vec<Saved> {
        let mut seen = rustc_hash::FxHashSet::default();
        let firsts = self.access.mapped.iter().filter(|(_, mapping)| seen.insert(mapping.page.0));
        let saved = firsts.filter_map(|(start, mapping)| {
            Some(Saved { addresses: *start..mapping.end, offset: self.pages[mapping.page.0].saved_at? })
        });
        saved.collect()
    }

    /// Unmaps and releases the pages that have been saved. After a failure it is still asleep, and may be repeated.
    pub fn fall_asleep(&mut self) -> DriverResult {
        let Self { driver, pages, access, ledger, addresses, .. } = self;
        self.asleep = true;
        for (start, mapping) in &mut access.mapped {
            if !mapping.is_dormant && pages[mapping.page.0].saved_at.is_some() {
                twice(|| driver.unmap(*start, mapping.end - start))?;
                mapping.is_dormant = true;
                addresses.note_unmapped(*start);
            }
        }
        for (_, page) in pages.iter_mut().filter(|(_, page)| page.saved_at.is_some() && !page.is_released) {
            twice(|| driver.release_page(page.handle))?;
            page.is_released = true;
            ledger.credit(std::mem::take(&mut page.charge), Instant::now());
        }
        self.renew_addresses();
        self.room();
        Ok(())
    }

    /// Puts fresh pages under the sleeping addresses. After a failure, call `fall_asleep`.
    pub fn restore_pages(&mut self) -> Result<(), Need> {
        let claim = Claim { queue: None, keep_headroom: false, can_wait: false, on_host: false };
        self.release_pool();
        let wanted = self.sleeping_bytes();
        self.make_room(wanted, claim)?;
        for id in self.pages.iter().filter(|(_, page)| page.is_released).map(|(id, _)| id).collect::<Vec<_>>() {
            let kind = self.pages[id].kind;
            let handle = self.driver.create_page(self.device, kind.size, kind.features).map_err(|error| {
                if error.code == Code::OUT_OF_MEMORY { self.lack(wanted, wanted, claim) } else { Need::Driver(error) }
            })?;
            let page = &mut self.pages[id];
            (page.handle, page.charge, page.is_released) = (handle, kind.size, false);
            self.ledger.charge(kind.size, Instant::now());
        }
        let dormant = self.access.mapped.iter().filter(|(_, mapping)| mapping.is_dormant).map(|(start, _)| *start);
        dormant.collect::<Vec<_>>().into_iter().try_for_each(|start| self.revive(start)).map_err(Need::Driver)
    }

    fn revive(&mut self, start: usize) -> DriverResult {
        let Some(&mapping) = self.access.mapped.get(&start) else { return Ok(()) };
        let (driver, size, grants) = (self.driver, mapping.end - start, self.grants(mapping.usage));
        let handle = self.pages[mapping.page.0].handle;
        self.persist(|| driver.map(start, size, handle))?;
        self.access.mapped.entry(start).and_modify(|mapping| mapping.is_dormant = false);
        self.persist(|| driver.set_access(start, size, &grants))
    }

    /// Call once the bytes are back.
    pub fn wake_up(&mut self) {
        self.pages.iter_mut().for_each(|(_, page)| page.saved_at = None);
        self.asleep = false;
    }

    /// Large spilled pages that the device has room for, each with its addresses. Call it only while asleep.
    pub fn spilled_pages_that_fit(&mut self) -> Vec<(PageId, Range<usize>)> {
        let room = self.room().soft.saturating_sub_unsigned(self.sleeping_bytes());
        let count = usize::try_from(room).unwrap_or(0) / self.large_page();
        let is_movable =
            |page: &Page| page.kind.features.on_host && page.kind.size == self.large_page() && page.mappings == 1;
        let movable = self.access.mapped.iter().filter(|(_, mapping)| is_movable(&self.pages[mapping.page.0]));
        movable.map(|(start, mapping)| (mapping.page, *start..mapping.end)).take(count).collect()
    }

    /// Turns a spilled page whose bytes have been saved into a sleeping page of the device.
    pub fn unspill(&mut self, id: PageId, start: usize, saved_at: usize) -> DriverResult {
        let page = &mut self.pages[id.0];
        twice(|| self.driver.unmap(start, page.kind.size))?;
        self.access.mapped.entry(start).and_modify(|mapping| mapping.is_dormant = true);
        self.counts.failed_releases += u64::from(twice(|| self.driver.release_page(page.handle)).is_err());
        (page.kind.features, page.host_charge) = (PageFeatures::default(), None);
        (page.saved_at, page.is_released) = (Some(saved_at), true);
        Ok(())
    }
}
