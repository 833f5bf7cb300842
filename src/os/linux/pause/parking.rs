//! Where the other threads wait. A parked thread is inside a signal handler, so it uses only atomics and system calls.

use std::io;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};

use libc::ucontext_t;

use super::tasks::{SystemCall, Task};
use super::{processor, restart, signal};

/// Should the work wait for a parked thread after all, as inside an interposed `open`, going on beats hanging. It is
/// counted in naps, so that a suspended process does not use it up.
const MOST_NAPS: usize = 30;
const NAP: libc::timespec = libc::timespec { tv_sec: 1, tv_nsec: 0 };

/// It is never freed, since a thread may answer at any later time.
static SHARED: OnceLock<Shared> = OnceLock::new();

struct Shared {
    places: Box<[Place]>,
    keep_clear: Box<[Range<usize>]>,
    /// A futex that is 1 once the threads may go on.
    released: AtomicU32,
}

#[derive(Default)]
struct Place {
    progress: AtomicU8,
    /// What the thread was sleeping in when it was called.
    sleeping_in: OnceLock<SystemCall>,
}

#[derive(Clone, Copy)]
pub enum Progress {
    Free,
    Called,
    Parked,
}

impl Place {
    fn set(&self, progress: Progress) {
        self.progress.store(progress as u8, Ordering::Release);
    }
}

/// Lets the threads go when dropped.
pub struct Lot(&'static Shared);

impl Lot {
    pub fn open(places: usize, keep_clear: &[Range<usize>]) -> io::Result<Self> {
        let places = std::iter::repeat_with(Place::default).take(places).collect();
        let mut fresh = Some(Shared { places, keep_clear: keep_clear.into(), released: AtomicU32::new(0) });
        let shared = SHARED.get_or_init(|| fresh.take().expect("it is taken only here"));
        if fresh.is_some() {
            return Err(io::Error::other("they were paused once already"));
        }
        signal::listen(answer).map(|()| Self(shared))
    }

    pub fn progress(&self, place: usize) -> Progress {
        let progress = self.0.places[place].progress.load(Ordering::Acquire);
        [Progress::Free, Progress::Called, Progress::Parked][usize::from(progress)]
    }

    pub fn call(&self, index: usize, task: Task) -> io::Result<()> {
        let place = &self.0.places[index];
        if let Some(call) = task.sleeping_in() {
            let _ = place.sleeping_in.set(call);
        }
        place.set(Progress::Called);
        signal::send(task, index).or_else(|error| {
            place.set(Progress::Free);
            // The thread has just ended, or the queue of signals is full for now.
            if matches!(error.raw_os_error(), Some(libc::ESRCH | libc::EAGAIN)) { Ok(()) } else { Err(error) }
        })
    }
}

impl Drop for Lot {
    fn drop(&mut self) {
        self.0.released.store(1, Ordering::Release);
        let wake = libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG;
        // SAFETY: the word is never freed.
        unsafe { libc::syscall(libc::SYS_futex, self.0.released.as_ptr(), wake, i32::MAX) };
    }
}

/// What a thread does when it is called.
fn answer(index: usize, context: &mut ucontext_t) {
    let Some((shared, place)) = SHARED.get().and_then(|shared| Some((shared, shared.places.get(index)?))) else {
        return;
    };
    let position = usize::try_from(processor::position(context)).unwrap_or(0);
    if shared.keep_clear.iter().any(|range| range.contains(&position)) {
        // It is called again after it has moved on.
        return place.set(Progress::Free);
    }
    place.set(Progress::Parked);
    for _ in (0..MOST_NAPS).take_while(|_| shared.released.load(Ordering::Acquire) == 0) {
        let wait = libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG;
        // SAFETY: the word is never freed, and the kernel only reads the timeout.
        unsafe { libc::syscall(libc::SYS_futex, shared.released.as_ptr(), wait, 0, &NAP) };
    }
    restart::hide_interruption(context, place.sleeping_in.get());
}
