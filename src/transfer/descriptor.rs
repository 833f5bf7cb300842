//! Transfers with a file that the program has open. Nothing of it is mapped, locked or remembered.

use std::fs::File;
use std::path::PathBuf;
use std::sync::OnceLock;

use super::Transfers;
use super::file::file_error;
use super::staging::chunks;
use crate::driver::{Context, Stream};
use crate::error::{Error, Result};
use crate::os;

/// A place in a file.
pub struct FilePlace {
    file: File,
    offset: u64,
    name: Box<dyn Fn() -> PathBuf + Sync>,
}

impl FilePlace {
    pub(super) fn new(file: File, offset: u64, path: PathBuf) -> Self {
        Self { file, offset, name: Box::new(move || path.clone()) }
    }

    pub fn of_descriptor(descriptor: i64, offset: u64) -> Result<Self> {
        let name = Box::new(move || os::file::name_of(descriptor));
        let file = os::file::duplicate(descriptor).map_err(|error| file_error(&name(), offset, error))?;
        Ok(Self { file, offset, name })
    }

    fn at(&self, distance: usize) -> u64 {
        self.offset.saturating_add(distance as u64)
    }

    fn failure(&self, distance: usize, reason: String) -> Error {
        file_error(&(self.name)(), self.at(distance), reason)
    }

    fn read(&self, distance: usize, buffer: &mut [u8]) -> Result<()> {
        let outcome = os::file::read_at(&self.file, buffer, self.at(distance));
        outcome.map_err(|error| match (error.kind(), self.file.metadata()) {
            (std::io::ErrorKind::UnexpectedEof, Ok(metadata)) => {
                self.failure(distance, format!("{} bytes are wanted, but it ends at {}", buffer.len(), metadata.len()))
            }
            _ => self.failure(distance, format!("cannot read {} bytes: {error}", buffer.len())),
        })
    }

    pub fn write(&self, distance: usize, bytes: &[u8]) -> Result<()> {
        let outcome = os::file::write_at(&self.file, bytes, self.at(distance));
        outcome.map_err(|error| self.failure(distance, format!("cannot write {} bytes: {error}", bytes.len())))
    }
}

impl Transfers {
    /// Fills the buffer, with several threads.
    pub fn read(&self, to: &mut [u8], from: &FilePlace) -> Result<()> {
        self.fill(to, |distance, part| from.read(distance, part))
    }

    /// Gives `read` each part of the buffer, with its distance from the start.
    pub(super) fn fill(&self, to: &mut [u8], read: impl Fn(usize, &mut [u8]) -> Result<()> + Sync) -> Result<()> {
        let (read, parts) = (&read, chunks(0..to.len()).zip(to.chunks_mut(super::SLOT_SIZE)));
        self.share_out(parts.map(|(chunk, part)| move || read(chunk.start, part)))
    }

    /// Runs every job, and gives the first failure.
    pub(super) fn share_out<Job>(&self, jobs: impl ExactSizeIterator<Item = Job>) -> Result<()>
    where
        Job: FnOnce() -> Result<()> + Send,
    {
        let failure = OnceLock::new();
        let run = |job: Job| job().unwrap_or_else(|error| _ = failure.set(error));
        match (jobs.len() > 1).then(|| self.staging.workers.pool()).flatten() {
            Some(pool) => pool.in_place_scope(|scope| jobs.for_each(|job| scope.spawn(move |_| run(job)))),
            None => jobs.for_each(run),
        }
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Returns when the bytes have been read and their copies queued.
    pub fn upload_from(&self, context: Context, stream: Stream, to: usize, from: &FilePlace, len: usize) -> Result<()> {
        let read = |distance, buffer: &mut [u8]| from.read(distance, buffer);
        self.on_stream(context, stream, to, len, |target| self.staging.upload(target, to, &read, 0..len))
    }

    /// Copies after the stream's earlier work, and returns when the bytes are written. The file is opened only once
    /// the other arguments have passed.
    pub fn download_to(
        &self,
        context: Context,
        stream: Stream,
        open: impl FnOnce() -> Result<FilePlace>,
        from: usize,
        len: usize,
    ) -> Result<()> {
        self.on_stream(context, stream, from, len, |target| {
            let place = &open()?;
            let sinks = chunks(0..len).map(|chunk| move |bytes: &[u8]| place.write(chunk.start, bytes));
            self.staging.download(target, from..from + len, sinks)
        })
    }
}
