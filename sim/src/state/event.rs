//! What an event remembers of its last record.

use super::capture::Ancestry;
use super::id::Id;
use super::queue::{Mark, Moment};

pub struct Event {
    pub context: Id,
    pub record: Record,
    pub is_timed: bool,
    /// Set if it is timed and was last recorded in a stream, outside any capture.
    pub moment: Option<Moment>,
}

#[derive(Clone)]
pub enum Record {
    Never,
    Queued(Vec<Mark>),
    Captured { capture: Id, ancestry: Ancestry },
}
