//! Failures that a caller can see: one closed set of kinds, each with a message that gives the particulars.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    InvalidArgument,
    InvalidHandle,
    NoDriver,
    NoContext,
    Unsupported,
    OutOfMemory,
    OutOfAddresses,
    Driver,
    NotPinned,
    GraphState,
    GraphBreak,
    CallbackFailed,
    InCallback,
    LimitExceeded,
    Timeout,
    Internal,
    File,
    OutOfHostMemory,
    Asleep,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl ErrorKind {
    pub fn because(self, message: impl Into<String>) -> Error {
        Error { kind: self, message: message.into() }
    }
}
