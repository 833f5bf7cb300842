//! Whether the best choice is worth changing to.

use std::ops::Range;

use super::choice;
use super::input::{Shortage, TimedStep, When, buffer_bytes};
use super::profile::Profile;

/// A change uploads many weights again, so it must promise both of these.
const LEAST_SPEED_UP: f64 = 1.05;
const LEAST_SECONDS_SAVED: f64 = 1e-3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// The ranges to leave without memory, in ascending order.
    pub holes: Vec<Range<usize>>,
    pub when: When,
}

/// `None` if no change would be clearly faster than this pass.
pub fn spread(pass: &[TimedStep], shortage: Shortage) -> Option<Change> {
    if shortage.bytes == 0 {
        return (buffer_bytes(pass) > 0).then_some(Change { holes: Vec::new(), when: When::Now });
    }
    let profile = Profile::of(pass)?;
    let present = profile.present_seconds();
    [When::Now, When::NextTurn].into_iter().find_map(|when| {
        let (seconds, holes) = choice::best(&profile, shortage, when)?;
        tracing::debug!(?when, present, seconds, link = 1.0 / profile.seconds_per_byte, "predicted");
        (seconds * LEAST_SPEED_UP < present && seconds + LEAST_SECONDS_SAVED < present)
            .then_some(Change { holes, when })
    })
}
