//! A CUDA graph capture that is open. Most ways of waiting would destroy it.

use crate::driver::StreamKey;

#[derive(Clone, Copy, PartialEq)]
pub struct OpenCapture {
    /// The stream that it began on, or any of its streams if it began before vramp was loaded.
    pub key: StreamKey,
    pub is_adopted: bool,
}
