//! The user's other programs that take turns. One that has failed to answer is left out until it speaks again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use parking_lot::Mutex;

use crate::control::{Answer, Bid, Exchange, Request, Standing};
use crate::os::doors::{self, Address};

/// A neighbour does only a short step for each bid, so one that takes longer is stopped or has hung.
const PATIENCE: Duration = Duration::from_secs(3);

type Bidding = Exchange<Option<Standing>>;

#[derive(Default)]
pub struct Neighbours {
    /// Each with the exchange in which it is stuck. One with none does not take turns, or is this program.
    left_out: Mutex<BTreeMap<Address, Option<Bidding>>>,
}

impl Neighbours {
    /// Those that could be neighbours now.
    pub fn find(&self) -> BTreeSet<Address> {
        let (mut found, mut left_out) = (doors::list().unwrap_or_default(), self.left_out.lock());
        left_out.retain(|address, stuck| found.contains(address) && stuck.as_ref().is_none_or(Exchange::is_stuck));
        found.retain(|address| !left_out.contains_key(address));
        found
    }

    /// Asks them all at once, and gives the answers of those that take turns.
    pub fn ask(&self, addresses: impl IntoIterator<Item = Address>, bid: Bid) -> Vec<(Address, Standing)> {
        let leave_out = |address, stuck| self.left_out.lock().insert(address, stuck).and(None);
        let begin = |address: Address| {
            let (process, connection) = doors::knock(&address)?;
            if process == std::process::id() {
                return leave_out(address, None).and(None);
            }
            Some((address, Bidding::begin(connection, Request::Bid(bid)).ok()?))
        };
        let conclude = |(address, bidding): (Address, Bidding)| match bidding.answer(PATIENCE) {
            Answer::Given(Ok(Some(standing))) => Some((address, standing)),
            Answer::Given(Ok(None)) => leave_out(address, None),
            Answer::Silent | Answer::Late => leave_out(address, Some(bidding)),
            Answer::Given(Err(_)) | Answer::Broken(_) => None,
        };
        let begun: Vec<_> = addresses.into_iter().filter_map(begin).collect();
        begun.into_iter().filter_map(conclude).collect()
    }
}
