//! What keeps the memory of a graph's allocation node.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// Addresses whose last lease has gone. A destructor cannot reach the simulator, whose lock is held.
static EXPIRED: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// Keeps an allocation node's address for as long as a graph, queued work or the program can use it.
pub struct Lease(pub usize);

impl Drop for Lease {
    fn drop(&mut self) {
        EXPIRED.lock().push(self.0);
    }
}

pub fn take_expired_leases() -> Vec<usize> {
    std::mem::take(&mut *EXPIRED.lock())
}

pub struct GraphMemory {
    pub lease: Weak<Lease>,
    /// Held from a launch until the matching free is submitted.
    pub unfreed: Option<Arc<Lease>>,
    /// The allocation node has run, and the free has not.
    pub backed: bool,
}
