//! Waiting for a whole context where the driver cannot record one.
//!
//! That wait cannot be cut short, so a thread of its own makes it. To the rest it looks like an event.

use std::sync::{Arc, OnceLock};

use crate::driver::{Context, Driver};
use crate::os;

/// Counts the threads that are synchronising a context, which would destroy a capture that began just then.
#[derive(Clone, Default)]
pub struct Synchronisers(Arc<()>);

impl Synchronisers {
    pub fn are_any(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

pub(super) struct Drain {
    /// The last one that it covers.
    pub epoch: u64,
    succeeded: Arc<OnceLock<bool>>,
}

impl Drain {
    pub fn start(driver: &'static Driver, context: Context, epoch: u64, synchronisers: &Synchronisers) -> Self {
        let succeeded = Arc::<OnceLock<bool>>::default();
        let (outcome, counted) = (succeeded.clone(), synchronisers.clone());
        let drain = move || {
            let drained = driver.within(context, || driver.relaxed(|| driver.synchronize()));
            drop(counted);
            outcome.get_or_init(|| drained.is_ok());
        };
        if os::spawn_background("vramp-drain", drain).is_err() {
            succeeded.get_or_init(|| false);
        }
        Self { epoch, succeeded }
    }

    /// Whether it succeeded, once it has ended.
    pub fn outcome(&self) -> Option<bool> {
        self.succeeded.get().copied()
    }
}
