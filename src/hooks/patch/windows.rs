//! Patches in one of the `detour` crate's transactions, which suspends the other threads and moves any in the way.

use detour::{Threads, Transaction};

use super::relays::prepare;
use super::site::{Callers, Site};
use crate::error::Result;

pub fn rewrite(sites: &[Site], _: Callers) -> Result<()> {
    let (patches, mut all) = (prepare(sites)?, Transaction::new());
    patches.iter().for_each(|patch| _ = all.enable(patch.detour));
    // SAFETY: every other thread is suspended meanwhile, and the relays and trampolines are ready.
    unsafe { all.commit(Threads::All) }.map_err(|error| patches[0].site.refusal(error))
}
