//! Output that grows while the program runs.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::Kind;
use super::place::{Place, with_infix};
use super::whole::Turn;
use crate::os::{self, file::facts_of};

pub struct Sink {
    /// `None` once the program has closed the descriptor.
    file: Option<File>,
    identity: (u64, u64),
}

impl Sink {
    /// Opens one and writes `start`. Where a file already has something in it, the name gets the process's id.
    pub fn begin(path: &Path, kind: Kind, start: &[u8]) -> io::Result<(Self, PathBuf)> {
        let stream = match Place::of(path)? {
            Place::Standard(stream) => stream,
            Place::Stream => os::output::open_stream(path)?,
            Place::File(target) | Place::Vacant(target) => return Self::begin_file(&target, kind, start),
        };
        os::output::write_through(&stream, start)?;
        Ok((Self::new(stream)?, path.into()))
    }

    fn begin_file(target: &Path, kind: Kind, start: &[u8]) -> io::Result<(Self, PathBuf)> {
        let (process, mut name, mut attempt) = (std::process::id(), target.to_owned(), 0);
        let file = loop {
            if let Some(file) = claim(&name, start)? {
                break file;
            }
            attempt += 1;
            // In a container, every run may have the same id.
            name = with_infix(target, &if attempt == 1 { process.to_string() } else { format!("{process}-{attempt}") });
        };
        if attempt > 0
            && let Err(error) = File::open(target).and_then(|taken| kind.require(&taken))
        {
            os::tell_user(format_args!("{} is written in place of {}: {error}", name.display(), target.display()));
        }
        Ok((Self::new(file)?, name))
    }

    fn new(file: File) -> io::Result<Self> {
        Ok(Self { identity: facts_of(&file)?.identity, file: Some(file) })
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.forget_if_closed();
        let file = self.file.as_ref().ok_or_else(|| io::Error::other("the program has closed its descriptor"))?;
        os::output::write_through(file, bytes)
    }

    /// A program that closes all its descriptors may since have got the same number for a file of its own.
    fn forget_if_closed(&mut self) {
        let is_lost = |file: &mut File| !facts_of(file).is_ok_and(|facts| facts.identity == self.identity);
        std::mem::forget(self.file.take_if(is_lost));
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        self.forget_if_closed();
    }
}

/// Whoever first writes to a new or empty file has it.
fn claim(path: &Path, start: &[u8]) -> io::Result<Option<File>> {
    if fs::metadata(path).is_ok_and(|found| !found.is_file() || found.len() > 0) {
        return Ok(None);
    }
    let file = File::options().read(true).append(true).create(true).open(path)?;
    let turn = Turn::wait_for(&file);
    if file.metadata()?.len() > 0 {
        return Ok(None);
    }
    os::output::without_signals(|| (&file).write_all(start)).inspect_err(|_| _ = file.set_len(0))?;
    drop(turn);
    Ok(Some(file))
}
