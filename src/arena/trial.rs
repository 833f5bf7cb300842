//! Finds out whether mapping really works here, and with which features. Some drivers advertise one and then refuse.

use super::{Arena, Claim, Marks, Need, Usage};
use crate::driver::{PageFeatures, twice};

impl Arena {
    /// Returns the features that plain memory gets, or why mapping cannot be used.
    pub fn try_mapping(&mut self) -> Result<PageFeatures, String> {
        // One failure can be a passing fault, and giving up is for the life of the process.
        let supported = twice(|| self.driver.supports_mapping(self.device));
        if !supported.map_err(|error| error.to_string())? {
            return Err("the device does not support virtual memory management".into());
        }
        let PageFeatures { exportable, rdma, .. } = self.driver.advertised_features(self.device);
        let mut candidates = vec![(exportable, rdma), (exportable, false), (false, rdma), (false, false)];
        candidates.dedup();
        let mut outcome = Err(String::new());
        for features in
            candidates.into_iter().map(|(exportable, rdma)| PageFeatures { exportable, rdma, on_host: false })
        {
            outcome = outcome.or_else(|_| twice(|| self.map_one_page(features)));
        }
        outcome
    }

    fn map_one_page(&mut self, features: PageFeatures) -> Result<PageFeatures, String> {
        self.plain_features = features;
        let claim = Claim { queue: None, keep_headroom: false, can_wait: false, on_host: false };
        let result = self.take_addresses(self.small_page, self.small_page).and_then(|range| {
            let backed = self.back_evenly(range.clone(), self.small_page, Usage::Plain, claim);
            let result = backed.map(|pages| self.unback(range.start, pages, &Marks::default()));
            self.put_addresses(range);
            result
        });
        self.release_pool();
        self.ledger.forget_peak();
        match result {
            Ok(()) => Ok(features),
            Err(Need::Addresses(error) | Need::Driver(error)) => Err(error.to_string()),
            // A full device says nothing against mapping, but RDMA is known to be advertised falsely.
            Err(_) if features.rdma => Err("the device is too full for a trial".into()),
            Err(_) => Ok(features),
        }
    }
}
