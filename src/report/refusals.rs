//! When the user is told of an out-of-memory.

use std::time::{Duration, Instant};

use crate::os;

/// An allocator that hears "out of memory" often empties its cache and asks again, and then there is nothing to tell.
const TIME_TO_RECOVER: Duration = Duration::from_millis(200);
const TIME_BETWEEN_TELLINGS: Duration = Duration::from_secs(30);

struct Refusal {
    size: usize,
    since: Instant,
    message: String,
}

#[derive(Default)]
pub struct Refusals {
    /// The latest one.
    untold: Option<Refusal>,
    told: Option<Instant>,
}

impl Refusals {
    /// The first is told at once, since a program may abort on it.
    pub fn note(&mut self, size: usize, message: String) {
        if self.told.is_none() {
            self.told = Some(Instant::now());
            return os::tell_user(format_args!("{message}\n  the program may yet free its caches and go on"));
        }
        let since = self.untold.take().map_or_else(Instant::now, |untold| untold.since);
        self.untold = Some(Refusal { size, since, message });
    }

    #[inline]
    pub fn note_success(&mut self, size: usize) {
        if self.untold.is_some() {
            self.forget_if_within(size);
        }
    }

    #[cold]
    fn forget_if_within(&mut self, size: usize) {
        self.untold.take_if(|untold| size >= untold.size);
    }

    pub fn tell(&mut self, is_exiting: bool) {
        let may_tell = self.told.is_none_or(|told| told.elapsed() > TIME_BETWEEN_TELLINGS);
        let is_due = |time: &Instant| is_exiting || (may_tell && time.elapsed() > TIME_TO_RECOVER);
        if let Some(Refusal { message, .. }) = self.untold.take_if(|untold| is_due(&untold.since)) {
            self.told = Some(Instant::now());
            os::tell_user(message);
        }
    }
}
