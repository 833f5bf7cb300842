//! Transfers with a file that the program has open. Nothing of it is mapped, locked or remembered.

use std::ops::Range;
use std::sync::OnceLock;

use super::Transfers;
use super::place::FilePlace;
use super::ring::SLOT_SIZE;
use super::staging::chunks;
use crate::driver::{Context, Stream};
use crate::error::Result;

impl Transfers {
    /// Fills the buffer, with several threads.
    pub fn read(&self, to: &mut [u8], from: &FilePlace) -> Result<()> {
        self.fill(to, |distance, part| from.read(distance, part))
    }

    /// Gives `read` each part of the buffer, with its distance from the start.
    pub(super) fn fill(&self, to: &mut [u8], read: impl Fn(usize, &mut [u8]) -> Result<()> + Sync) -> Result<()> {
        let (read, parts) = (&read, chunks(0..to.len()).zip(to.chunks_mut(SLOT_SIZE)));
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
            // A size that is too large would otherwise be found out with most of the file written.
            if len > SLOT_SIZE {
                self.staging.download(target, from + len - 1..from + len, [|_: &[u8]| Ok(())].into_iter())?;
            }
            let place = &open()?;
            let write = |part: Range<usize>| {
                let sinks = chunks(part.clone()).map(|chunk| move |bytes: &[u8]| place.write(chunk.start, bytes));
                self.staging.download(target, from + part.start..from + part.end, sinks)
            };
            if place.appends { chunks(0..len).try_for_each(write) } else { write(0..len) }
        })
    }
}
