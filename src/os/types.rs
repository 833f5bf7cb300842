//! The answers that both systems give in the same form.

use std::io;

/// What tells files apart, and the contents and names that one file has had.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileFacts {
    pub identity: (u64, u64),
    pub len: u64,
    pub modified: (i64, i64),
    /// Changes with the file's bytes, names and permissions. Unlike `modified`, no program can set it back.
    pub status: (u64, i64, i64),
}

/// What lies behind some of the program's addresses. Where they differ, the later kind here stands for them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backing {
    Anonymous,
    /// The system counts these pages as available even when they are locked.
    SharedFile,
    /// A private mapping of a file.
    CopyOnWrite,
    /// A private mapping of a file that may not be written.
    SealedCopyOnWrite,
}

/// Why a program did not start.
#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error(transparent)]
    Preloading(io::Error),
    #[error(transparent)]
    Starting(io::Error),
}

/// What the system lets this process use of a device, and what it uses. The second can be the larger.
#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    pub budget: usize,
    pub usage: usize,
}

pub(super) fn not_regular() -> io::Error {
    io::Error::other("it is not a regular file")
}
