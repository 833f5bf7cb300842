//! Finds out whether mapping really works here, and with which features. Some drivers advertise one and then refuse.

use super::extents::ExtentId;
use super::need::{Claim, Failure, Need};
use super::table::Residency;
use crate::arena::Usage;
use crate::driver::{DriverResult, PageFeatures, twice};
use crate::os;
use crate::timeline::Marks;

/// Older drivers lack calls that vramp makes, for pools, captures and finding functions.
const OLDEST_CUDA: (i32, i32) = (11, 4);
/// In small pages. Some drivers check a call against the sizes of the reservation's other mappings.
const MIXED_SIZES: [usize; 4] = [2, 3, 1, 16];

impl Residency {
    /// Returns the features that plain memory gets, or why mapping cannot be used.
    pub fn try_mapping(&mut self) -> Result<PageFeatures, String> {
        let version = twice(|| self.arena.driver.version()).map_err(|error| error.to_string())?;
        if !self.arena.driver.is_hip() && version < OLDEST_CUDA {
            let ((major, minor), (needed_major, needed_minor)) = (version, OLDEST_CUDA);
            return Err(format!(
                "the driver is for CUDA {major}.{minor}, and vramp needs {needed_major}.{needed_minor}"
            ));
        }
        // One failure can be a passing fault, and giving up is for the life of the process.
        let supported = twice(|| self.arena.driver.supports_mapping(self.arena.device));
        if !supported.map_err(|error| error.to_string())? {
            return Err("the device does not support virtual memory management".into());
        }
        let PageFeatures { exportable, rdma, .. } = self.arena.driver.advertised_features(self.arena.device);
        let mut candidates = vec![(exportable, rdma), (exportable, false), (false, rdma), (false, false)];
        candidates.dedup();
        let mut outcome = Err(String::new());
        for features in
            candidates.into_iter().map(|(exportable, rdma)| PageFeatures { exportable, rdma, on_host: false })
        {
            outcome = outcome.or_else(|_| twice(|| self.map_one_page(features)));
        }
        let features = outcome?;
        if self.arena.driver.quirks().mapping_is_in_doubt {
            twice(|| self.settle_doubts())?;
        }
        Ok(features)
    }

    fn settle_doubts(&mut self) -> Result<(), String> {
        let size = MIXED_SIZES.iter().sum::<usize>() * self.arena.small_page();
        let Ok(whole) = self.take_addresses(size, size) else { return Ok(()) };
        let (free_before, mut end) = (self.free_now(), whole.start);
        let ranges = MIXED_SIZES.map(|pages| {
            end += pages * self.arena.small_page();
            end - pages * self.arena.small_page()..end
        });
        // All are mapped before any is given access, so that such a check fails whatever order it goes in.
        let mapped = self.back(&ranges, Usage::Plain, Claim::default()).map(|pages| {
            self.can_alias = (0..2).any(|_| self.shows_same_bytes(whole.start, &pages[..1]));
            self.unback(whole.start, pages, &Marks::default());
        });
        self.put_addresses(whole);
        self.release_pool();
        self.arena.ledger.forget_peak();
        if let Err(Need::Hopeless(Failure::Driver(error))) = mapped {
            return Err(format!("it cannot map pages of several sizes side by side: {error}"));
        }
        let device = self.arena.device.0;
        if !self.can_alias {
            os::tell_user(format_args!(
                "device {device} cannot show a page at two addresses, so streaming is slower and graphs take more memory"
            ));
        }
        let kept = free_before.zip(self.free_now()).map_or(0, |(before, after)| before.saturating_sub(after));
        if self.arena.driver.quirks().may_hold_memory && kept > size / 2 {
            self.arena.addresses.start_cycling();
            os::tell_user(format_args!(
                "device {device} keeps memory until its addresses are freed, so a model gives it back only as a whole"
            ));
        }
        Ok(())
    }

    fn free_now(&self) -> Option<usize> {
        let ask = || {
            self.arena
                .driver
                .within(self.timeline.any_context().unwrap_or_default(), || self.arena.driver.memory_info())
        };
        twice(ask).ok().map(|info| info.free)
    }

    fn shows_same_bytes(&mut self, address: usize, page: &[ExtentId]) -> bool {
        self.can_alias = true;
        let Ok(second) = self.alias(page, Usage::Plain) else { return false };
        let driver = self.arena.driver;
        let compare = || -> DriverResult<bool> {
            let (stream, written, mut read) = (driver.create_stream()?, *b"one page", [0; 8]);
            let copied = driver.queue_pageable_upload(address, &written, stream);
            let copied = copied.and(driver.download_and_wait(&mut read, second.start, stream));
            twice(|| driver.destroy_stream(stream)).and(copied).map(|()| read == written)
        };
        let is_same = driver.within(self.timeline.any_context().unwrap_or_default(), || driver.relaxed(compare));
        self.retire(second.start, page.into(), &Marks::default());
        self.put_addresses(second);
        is_same == Ok(true)
    }

    fn map_one_page(&mut self, features: PageFeatures) -> Result<PageFeatures, String> {
        self.plain_features = features;
        let result = self.take_addresses(self.arena.small_page(), self.arena.small_page()).and_then(|range| {
            let backed = self.back_evenly(range.clone(), self.arena.small_page(), Usage::Plain, Claim::default());
            let result = backed.map(|pages| self.unback(range.start, pages, &Marks::default()));
            self.put_addresses(range);
            result
        });
        self.release_pool();
        self.arena.ledger.forget_peak();
        match result {
            Ok(()) => Ok(features),
            Err(Need::Hopeless(Failure::Addresses(error) | Failure::Driver(error))) => Err(error.to_string()),
            // A full device says nothing against mapping, but RDMA is known to be advertised falsely.
            Err(_) if features.rdma => Err("the device is too full for a trial".into()),
            Err(_) => Ok(features),
        }
    }
}
