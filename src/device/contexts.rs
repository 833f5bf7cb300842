//! What is known of the program's contexts.

use std::sync::atomic::{AtomicU64, Ordering};

use rustc_hash::FxHashMap;

use crate::driver::{Context, Ordinal};
use crate::sync::{Mutex, RwLock};

#[derive(Default)]
pub struct KnownContexts {
    /// For each one that has been used: its device, and the context that owns what is allocated in it.
    used: RwLock<FxHashMap<Context, (usize, Context)>>,
    created: Mutex<Vec<(Context, Ordinal)>>,
    /// A bit for each device whose primary context vramp saw start, and so knows all about.
    primaries_seen: AtomicU64,
}

fn bit_of(device: Ordinal) -> u64 {
    1u64.checked_shl(device.0.cast_unsigned()).unwrap_or(0)
}

impl KnownContexts {
    pub fn find(&self, context: Context) -> Option<(usize, Context)> {
        self.used.read().get(&context).copied()
    }

    pub(super) fn note_used(&self, context: Context, device: usize, owner: Context) {
        self.used.write().insert(context, (device, owner));
    }

    pub fn note_created(&self, context: Context, device: Ordinal) {
        self.created.lock().push((context, device));
    }

    pub(super) fn created_on(&self, device: Ordinal) -> Vec<Context> {
        self.created.lock().iter().filter(|(_, on)| *on == device).map(|(context, _)| *context).collect()
    }

    pub fn forget(&self, context: Context) {
        self.used.write().remove(&context);
        self.created.lock().retain(|(created, _)| *created != context);
    }

    pub fn note_primary_start(&self, device: Ordinal) {
        self.primaries_seen.fetch_or(bit_of(device), Ordering::Relaxed);
    }

    pub fn saw_primary_start(&self, device: Ordinal) -> bool {
        self.primaries_seen.load(Ordering::Relaxed) & bit_of(device) != 0
    }
}
