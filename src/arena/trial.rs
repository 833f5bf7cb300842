//! Finds out whether mapping really works here. Some drivers advertise it and then refuse.

use super::{Arena, Claim, Marks, Need};

/// One failure can be a passing fault, and giving up is for the life of the process.
const TRIES: usize = 2;

impl Arena {
    /// Returns why mapping cannot be used, if it cannot.
    pub fn try_mapping(&mut self) -> Result<(), String> {
        (1..TRIES).fold(self.map_one_page(), |result, _| result.or_else(|_| self.map_one_page()))
    }

    fn map_one_page(&mut self) -> Result<(), String> {
        if !self.driver.supports_mapping(self.device).map_err(|error| error.to_string())? {
            return Err("the device does not support virtual memory management".into());
        }
        let claim = Claim { queue: None, keep_headroom: false, can_wait: false };
        let result = self.take_addresses(self.small_page, self.small_page).and_then(|range| {
            let backed = self.back_evenly(range.clone(), self.small_page, claim);
            let result = backed.map(|pages| self.unback(range.start, pages, &Marks::default()));
            self.put_addresses(range);
            result
        });
        self.release_pool();
        self.ledger.forget_peak();
        match result {
            // A full device says nothing against mapping.
            Ok(()) | Err(Need::Memory(_) | Need::Completion(_) | Need::Readiness(_)) => Ok(()),
            Err(Need::Addresses(error) | Need::Driver(error)) => Err(error.to_string()),
        }
    }
}
