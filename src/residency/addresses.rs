//! Taking addresses, some of which may still await the work of their last holder.

use std::ops::Range;

use super::need::{Failure, Need};
use super::table::Residency;

impl Residency {
    /// Takes unmapped addresses: `most` bytes if it can, else fewer, and at least `least`.
    pub fn take_addresses(&mut self, least: usize, most: usize) -> Result<Range<usize>, Need> {
        if !self.lingering.is_empty() {
            self.sweep();
        }
        let mut size = most;
        loop {
            let addresses = &mut self.arena.addresses;
            size = size.min(least.saturating_add(addresses.most_to_spare()));
            match addresses.take(size).map_or_else(|| addresses.extend(size), Ok) {
                Ok(range) => return Ok(range),
                Err(_) if size > least => size = (size / 4).next_multiple_of(self.arena.small_page()).max(least),
                Err(_) if !self.lingering.is_empty() => return Err(Need::Completion(self.retired_marks())),
                Err(error) => return Err(Need::Hopeless(Failure::Addresses(error))),
            }
        }
    }

    /// Takes addresses for `size` bytes, rounded up to a page.
    pub fn reserve(&mut self, size: usize) -> Result<Range<usize>, Need> {
        let span = size.next_multiple_of(self.arena.small_page());
        self.take_addresses(span, span)
    }
}
