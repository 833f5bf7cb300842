//! What the planner answers.

use super::lists;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// No weight touches the page.
    Unused,
    Resident,
    /// Aliased onto this slot of the ring.
    Ring(usize),
}

impl Placement {
    pub fn slot(self) -> Option<usize> {
        match self {
            Self::Ring(slot) => Some(slot),
            Self::Unused | Self::Resident => None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Estimate {
    pub least_budget: usize,
    pub resident_bytes: usize,
    pub ring_bytes: usize,
    /// Copied in each pass.
    pub streamed_bytes: usize,
    /// Host memory that the sources occupy. Files cost none.
    pub host_bytes: usize,
    /// File bytes that are read again in each pass.
    pub page_cache_bytes: usize,
    /// Those of them that will not stay in RAM. The planner leaves this to its caller.
    pub storage_bytes: usize,
    /// One pass in steady state.
    pub seconds: f64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// By page, up to the last one used.
    pub pages: Vec<Placement>,
    pub ring_pages: usize,
    /// Exclusive step indexes, ascending; the last is the order's length. A segment may have nothing to load.
    pub segment_ends: Vec<usize>,
    /// What `with_whole_weights` had no room for.
    pub pages_left_out: usize,
    pub estimate: Estimate,
}

impl Plan {
    pub fn resident_pages(&self) -> usize {
        self.pages.iter().filter(|&&placement| placement == Placement::Resident).count()
    }

    pub fn used_pages(&self) -> usize {
        self.pages.iter().filter(|&&placement| placement != Placement::Unused).count()
    }

    /// Whether a larger budget would keep more on the device.
    pub fn is_partial(&self) -> bool {
        self.ring_pages + self.pages_left_out > 0
    }

    /// The steps of each segment.
    pub fn segments(&self) -> impl Iterator<Item = std::ops::Range<usize>> {
        lists::ranges(&self.segment_ends)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TooSmall {
    /// The smallest budget that would work, activations included.
    pub least_budget: usize,
}
