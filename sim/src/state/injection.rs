//! Counts driver calls, and fails the ones a test asked for.

use std::collections::BTreeMap;

use crate::error::{Error, Result, UNKNOWN};

pub struct Injection {
    pub code: Error,
    /// The value of `calls` at the first call to fail.
    pub first_failure: Option<usize>,
    pub consecutive_failures: usize,
    pub calls: usize,
    pub injected: usize,
    pub entry_points: BTreeMap<&'static str, EntryPointCounts>,
}

#[derive(Default)]
pub struct EntryPointCounts {
    pub calls: usize,
    pub failures_left: usize,
}

impl Default for Injection {
    fn default() -> Self {
        Self {
            code: UNKNOWN,
            first_failure: None,
            consecutive_failures: 1,
            calls: 0,
            injected: 0,
            entry_points: BTreeMap::new(),
        }
    }
}

impl Injection {
    pub fn admit(&mut self, name: &'static str) -> Result {
        self.calls += 1;
        let counts = self.entry_points.entry(name).or_default();
        counts.calls += 1;

        let by_name = counts.failures_left > 0;
        if by_name && counts.failures_left != usize::MAX {
            counts.failures_left -= 1;
        }
        let since_first = self.first_failure.and_then(|first| self.calls.checked_sub(first));
        if by_name || since_first.is_some_and(|calls| calls < self.consecutive_failures) {
            self.injected += 1;
            return Err(self.code);
        }
        Ok(())
    }
}
