//! The user's other programs that take turns. One that has failed to answer is left out until it speaks again.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;

use crate::control::{Answer, Bid, Exchange, Request, Standing};
use crate::os::doors::{self, Address};

/// A neighbour does only a short step for each bid, so one that takes longer is stopped or has hung.
const PATIENCE: Duration = Duration::from_secs(3);

type Bidding = Exchange<Option<Standing>>;

/// A bid that is under way.
pub struct Asked(Address, Bidding);

#[derive(Default)]
pub struct Neighbours {
    /// Each with the exchange in which it is stuck. One with none does not take turns, or is this program.
    left_out: Mutex<BTreeMap<Address, Option<Bidding>>>,
}

impl Neighbours {
    /// It does not wait for the answer.
    pub fn bid(&self, address: &Address, bid: Bid) -> Option<Asked> {
        let (process, connection) = doors::knock(address)?;
        if process == std::process::id() {
            self.left_out.lock().insert(address.clone(), None);
            return None;
        }
        Some(Asked(address.clone(), Bidding::begin(connection, Request::Bid(bid)).ok()?))
    }

    pub fn hear(&self, Asked(address, bidding): Asked) -> Option<Standing> {
        let stuck = match bidding.answer(PATIENCE) {
            Answer::Given(Ok(Some(standing))) => return Some(standing),
            Answer::Given(Err(_)) | Answer::Broken(_) => return None,
            Answer::Given(Ok(None)) => None,
            Answer::Silent | Answer::Late => Some(bidding),
        };
        self.left_out.lock().insert(address, stuck);
        None
    }

    /// Asks them all at once, and gives the answers of those that take turns.
    pub fn ask_all(&self, bid: Bid) -> Vec<(Address, Standing)> {
        let (mut found, mut left_out) = (doors::list().unwrap_or_default(), self.left_out.lock());
        left_out.retain(|address, stuck| found.contains(address) && stuck.as_ref().is_none_or(Exchange::is_stuck));
        found.retain(|address| !left_out.contains_key(address));
        drop(left_out);
        let asked: Vec<_> = found.iter().filter_map(|address| self.bid(address, bid)).collect();
        asked.into_iter().filter_map(|asked| Some((asked.0.clone(), self.hear(asked)?))).collect()
    }
}
