//! Limits on what a program may ask for.

use crate::error::{ErrorKind, Result};
use crate::size::{Bytes, GIB};

const LONGEST_NAME: usize = 256;
/// For regions and scratch buffers. No driver has more addresses than this to give.
const LARGEST_RESERVATION: usize = 64 * 1024 * GIB;

pub(super) fn check_reservation(size: usize) -> Result<()> {
    match size {
        0 => Err(ErrorKind::InvalidArgument.because("a size of zero cannot be reserved")),
        1..=LARGEST_RESERVATION => Ok(()),
        _ => Err(ErrorKind::LimitExceeded.because(format!(
            "{} is over the limit of {}",
            Bytes(size),
            Bytes(LARGEST_RESERVATION)
        ))),
    }
}

/// An empty name is none.
pub(super) fn checked_name(name: &str) -> Result<Option<Box<str>>> {
    if name.len() > LONGEST_NAME {
        return Err(ErrorKind::LimitExceeded.because(format!("a name has {LONGEST_NAME} bytes at most")));
    }
    Ok(Some(name).filter(|name| !name.is_empty()).map(Box::from))
}
