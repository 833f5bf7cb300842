//! What a context holds.

use std::collections::{BTreeMap, BTreeSet};

use super::id::Id;

pub struct Context {
    pub device: usize,
    /// Unlike the handle, this changes when a primary context is reset.
    pub unique_id: Id,
    pub legacy_queue: Id,
    pub per_thread_queues: BTreeMap<Id, Id>,
    pub busy_queues: BTreeSet<Id>,
    /// The contexts whose allocations this one may touch.
    pub peers: BTreeSet<Id>,
    /// Set for a green context.
    pub primary: Option<Id>,
    pub flags: u32,
}
