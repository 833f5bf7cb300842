//! What one check found.

use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// vramp works, but less well.
    Warning,
    Failed,
    Skipped,
}

#[derive(Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub device: Option<i32>,
    pub verdict: Verdict,
    pub detail: String,
    pub advice: Option<&'static str>,
}
