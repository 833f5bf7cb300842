//! Telling a file that vramp wrote from one of the user's.

use std::fs::File;
use std::io::{self, Read};

use crate::size::MIB;

/// More than any statistics file has.
const MOST_EXAMINED: u64 = MIB as u64;

/// A kind of file that vramp writes.
#[derive(Clone, Copy)]
pub struct Kind {
    pub name: &'static str,
    /// It is given the file's first mebibyte.
    pub recognises: fn(&[u8]) -> bool,
}

impl Kind {
    /// An empty file will do too, since it has nothing to lose.
    pub(super) fn require(self, file: &File) -> io::Result<()> {
        let mut start = Vec::new();
        file.take(MOST_EXAMINED).read_to_end(&mut start)?;
        if start.is_empty() || (self.recognises)(&start) {
            return Ok(());
        }
        Err(io::Error::new(io::ErrorKind::AlreadyExists, format!("it exists and is not {}", self.name)))
    }
}
