//! Writing to what a user names. Here that must be an ordinary file, since a write to a pipe could wait for ever.

use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::windows::io::AsHandle;
use std::path::{Path, PathBuf};

use super::file::{facts_at, facts_of};
use crate::os::types::not_regular;

/// A file that standard output or error is redirected to is refused: a lock on it would fail the program's own writes.
pub fn standard_stream_at(path: &Path) -> io::Result<Option<File>> {
    let Ok(named) = facts_at(path) else { return Ok(None) };
    let copies = [io::stdout().as_handle().try_clone_to_owned(), io::stderr().as_handle().try_clone_to_owned()];
    let mut streams = copies.into_iter().flatten().map(File::from);
    if streams.any(|stream| facts_of(&stream).is_ok_and(|facts| facts.identity == named.identity)) {
        return Err(io::Error::other("the program's own output goes there"));
    }
    Ok(None)
}

pub fn is_stream(_: &Metadata) -> bool {
    false
}

pub fn open_stream(_: &Path) -> io::Result<File> {
    Err(not_regular())
}

pub fn name_for_children(path: &Path) -> PathBuf {
    path.into()
}

/// A file that any program has open may not be replaced, so it is always written in place.
pub fn can_be_swapped(_: &Metadata) -> bool {
    false
}

pub fn try_lock(file: &File) -> io::Result<()> {
    Ok(file.try_lock()?)
}

pub fn unlock(file: &File) {
    let _ = file.unlock();
}

pub fn write_through(mut file: &File, bytes: &[u8]) -> io::Result<()> {
    file.write_all(bytes)
}

/// No write raises a signal here.
pub fn without_signals<T>(write: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    write()
}
