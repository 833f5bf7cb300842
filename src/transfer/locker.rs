//! Decides how a range of a file or of memory becomes page-locked spans.

use std::ops::Range;
use std::sync::{Arc, Weak};

use super::locks::{Demand, Kind, Locks, Registration};
use crate::driver::{AppendOnlyBuffer, HostBytes, HostRange};
use crate::os::Backing;
use crate::os::memory::{backing, page_size};
use crate::size::{KIB, MIB};
use crate::sync::Mutex;

/// Up to here, one locked copy of the whole costs less than a registration and two ends.
const LARGEST_COPIED_WHOLE: usize = 32 * KIB;
const SHELF_SIZE: usize = MIB;

/// Page-locked bytes that one copy can send.
#[derive(Clone)]
pub struct Locked {
    pub bytes: HostRange,
    pub registration: Arc<Registration>,
}

/// Consecutive parts of a range: the length of each, and its locked bytes unless that was refused.
pub type Parts = Vec<(usize, Option<Locked>)>;

/// Holds locked copies of small things. It is unlocked when the last of them goes.
struct Shelf {
    buffer: AppendOnlyBuffer,
    registration: Weak<Registration>,
}

pub struct Locker {
    pub locks: Arc<Locks>,
    /// Held while the program's memory is locked, so that sources that overlap see each other's registrations.
    shelf: Mutex<Option<Shelf>>,
}

impl Locker {
    pub fn new(locks: Locks) -> Self {
        Self { locks: Arc::new(locks), shelf: Mutex::default() }
    }

    /// For a mapping that vramp made, whose pages hold nothing else.
    pub fn lock_whole(&self, mapped: HostRange, kind: Kind, demand: Demand) -> Parts {
        vec![(mapped.addresses().len(), self.lock_in_place(mapped, kind, demand))]
    }

    /// Locks the whole pages in place. The ends share their pages with other data, whose copies would fail if they
    /// crossed the edge of a registration, so they are sent from locked copies instead.
    pub fn lock_memory(&self, bytes: &HostBytes, demand: Demand) -> Parts {
        let Range { start, end } = bytes.range().addresses();
        let pages = start.next_multiple_of(page_size())..end - end % page_size();
        let pages = if end - start <= LARGEST_COPIED_WHOLE || pages.is_empty() { end..end } else { pages };
        let mut shelf = self.shelf.lock();
        let mut parts = Parts::new();
        let mut at = start;
        while at < end {
            let part = |until: usize| bytes.slice(at - start..until - start);
            let (until, locked) = if pages.contains(&at) {
                self.lock_leading_pages(&part(pages.end), demand)
            } else {
                let until = if at < pages.start { pages.start } else { end };
                (until, self.shelve(&mut shelf, part(until).as_slice(), demand))
            };
            parts.push((until - at, locked));
            at = until;
        }
        parts
    }

    /// Goes as far as one registration can, and gives the address at which it stopped.
    fn lock_leading_pages(&self, pages: &HostBytes, demand: Demand) -> (usize, Option<Locked>) {
        let Range { start, end } = pages.range().addresses();
        match self.locks.first_listed(&(start..end)) {
            Some((listed, registration)) if listed.start <= start => {
                let until = listed.end.min(end);
                let bytes = pages.range().slice(0..until - start);
                // Sharing one that reaches further would keep pages locked after the program has freed them, and
                // copies from new memory at those addresses would read the old pages.
                let shared = (listed == (start..until)).then(|| registration.upgrade()).flatten();
                (until, shared.map(|registration| Locked { bytes, registration }))
            }
            next => {
                let until = next.map_or(end, |(listed, _)| listed.start);
                let pages = pages.slice(0..until - start);
                let locked = match backing(&(start..until)) {
                    Backing::SealedCopyOnWrite => self.lock_copy(pages.as_slice(), demand),
                    backing => self.lock_in_place(pages.range().clone(), Kind::Program(backing), demand),
                };
                (until, locked)
            }
        }
    }

    fn lock_copy(&self, bytes: &[u8], demand: Demand) -> Option<Locked> {
        let copy = || HostBytes::filled(bytes.len(), |to| to.copy_from_slice(bytes)).ok();
        let (copy, ()) = self.locks.has_room(bytes.len(), demand).then(copy)??;
        self.lock_in_place(copy.range().clone(), Kind::Own, demand)
    }

    fn lock_in_place(&self, bytes: HostRange, kind: Kind, demand: Demand) -> Option<Locked> {
        self.locks.register(&bytes, kind, demand).map(|registration| Locked { bytes, registration })
    }

    fn shelve(&self, shelf: &mut Option<Shelf>, bytes: &[u8], demand: Demand) -> Option<Locked> {
        if let Some(Shelf { buffer, registration }) = shelf
            && buffer.room() >= bytes.len()
            && let Some(registration) = registration.upgrade().filter(|registration| registration.is_live())
        {
            return Some(Locked { bytes: buffer.append(bytes), registration });
        }
        let mut buffer = AppendOnlyBuffer::new(SHELF_SIZE).ok()?;
        let registration = self.locks.register(buffer.range(), Kind::Own, demand)?;
        let bytes = buffer.append(bytes);
        *shelf = Some(Shelf { buffer, registration: Arc::downgrade(&registration) });
        Some(Locked { bytes, registration })
    }
}
