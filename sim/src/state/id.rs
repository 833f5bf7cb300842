//! Names for objects and threads.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Names an object for the life of the process, and doubles as its opaque handle.
pub type Id = usize;

/// Ids rise, and look like aligned pointers that no special handle equals.
pub fn new_id() -> Id {
    static NEXT: AtomicUsize = AtomicUsize::new(0x5100_0000_0000);
    NEXT.fetch_add(16, Ordering::Relaxed)
}

pub fn thread_id() -> Id {
    thread_local!(static ID: Cell<Id> = const { Cell::new(0) });
    if ID.get() == 0 {
        ID.set(new_id());
    }
    ID.get()
}
