//! The blocks that other processes may open, each by a secret that is good for as long as the block lives.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::os::tell_user;

const SLOWEST_IMPORTER: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Exports {
    secrets: FxHashMap<usize, u128>,
    reception: Reception,
}

/// What has become of the handles given out. A process without vramp cannot open one, nor tell that it has tried.
#[derive(Default)]
enum Reception {
    #[default]
    NoneGiven,
    NoneOpenedSince(Instant),
    /// One was opened, or the user has been told.
    Settled,
}

impl Exports {
    /// Gives the block's secret, which is `fresh` unless it has one.
    pub fn offer(&mut self, address: usize, fresh: u128, explains: bool) -> u128 {
        if explains && matches!(self.reception, Reception::NoneGiven) {
            self.reception = Reception::NoneOpenedSince(Instant::now());
        }
        *self.secrets.entry(address).or_insert(fresh)
    }

    /// Says whether an importer has the right secret.
    pub fn admit(&mut self, address: usize, secret: u128) -> bool {
        let is_right = self.secrets.get(&address) == Some(&secret);
        if is_right {
            self.reception = Reception::Settled;
        }
        is_right
    }

    /// Makes the handle of a freed allocation useless.
    pub fn withdraw(&mut self, address: usize) {
        if !self.secrets.is_empty() && self.secrets.remove(&address).is_some() {
            self.tell_of_unopened(true);
        }
    }

    /// Until it `is_over`, an importer may only be slow to start.
    pub fn tell_of_unopened(&mut self, is_over: bool) {
        if matches!(self.reception, Reception::NoneOpenedSince(since) if is_over || since.elapsed() > SLOWEST_IMPORTER)
        {
            self.reception = Reception::Settled;
            tell_user(
                "no process has opened the memory that this one shared. One that runs without vramp cannot: \
                 start it with `vramp run` too, or start this one with --mode count",
            );
        }
    }
}
