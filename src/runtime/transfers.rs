//! Plain transfers, as a program uses them.

use std::path::Path;

use super::Runtime;
use crate::driver::{Context, HostBytes, Stream};
use crate::error::{Error, ErrorKind, Result};
use crate::os;
use crate::settings::{MAX_LOCKED, Settings};
use crate::transfer::{FilePlace, Transfers};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileHandle(pub u64);

/// A limit on what is locked in place, within the host budget.
pub(super) fn lock_limit() -> usize {
    let chosen = Settings::with_only(&MAX_LOCKED).ok().and_then(|settings| settings.max_locked);
    chosen.map_or(usize::MAX, |size| size.of(os::host_memory::Reading::now().room().min(1 << 60)))
}

fn not_a_file() -> Error {
    ErrorKind::InvalidHandle.because("the handle is not an open file")
}

impl Runtime {
    pub fn transfers(&self) -> &Transfers {
        &self.transfers
    }

    /// Sets the context's device up too, since only then is the end of the context noticed.
    fn context_for_transfer(&self, stream: Stream, address: usize) -> Result<Context> {
        let context = self.key_of(stream.or(Stream::LEGACY)).map(|key| key.context).or_else(|error| {
            let of_owner = || self.lock_owner(address)?.arena.any_context();
            (error.kind == ErrorKind::NoContext).then(of_owner).flatten().ok_or(error)
        })?;
        self.device_of(context).map(|_| context)
    }

    pub fn upload(&self, to: usize, from: HostBytes, stream: Stream) -> Result<()> {
        self.transfers.upload(self.context_for_transfer(stream, to)?, stream, to, &self.transfers.memory(from), false)
    }

    pub fn download(&self, to: &mut [u8], from: usize, stream: Stream) -> Result<()> {
        self.transfers.download(self.context_for_transfer(stream, from)?, stream, to, from)
    }

    pub fn download_to_file(&self, path: &Path, offset: u64, from: usize, size: usize, stream: Stream) -> Result<()> {
        self.transfers.download_to_file(self.context_for_transfer(stream, from)?, stream, (path, offset), from, size)
    }

    pub fn upload_from(&self, to: usize, from: &FilePlace, size: usize, stream: Stream) -> Result<()> {
        self.transfers.upload_from(self.context_for_transfer(stream, to)?, stream, to, from, size)
    }

    pub fn download_to(&self, descriptor: i64, offset: u64, from: usize, size: usize, stream: Stream) -> Result<()> {
        let open = || FilePlace::to_write(descriptor, offset, size);
        self.transfers.download_to(self.context_for_transfer(stream, from)?, stream, open, from, size)
    }

    pub fn compare(&self, address: usize, expected: &[u8], stream: Stream) -> Result<bool> {
        self.transfers.compare(self.context_for_transfer(stream, address)?, stream, address, expected)
    }

    /// Also gives the file's size.
    pub fn open_file(&self, path: &Path) -> Result<(FileHandle, usize)> {
        let source = self.transfers.whole_file(path)?;
        let (handle, size) = (self.new_host_handle(), source.len());
        self.files.lock().insert(handle, source);
        Ok((FileHandle(handle), size))
    }

    pub fn upload_file(&self, file: FileHandle, offset: u64, size: usize, to: usize, stream: Stream) -> Result<()> {
        let source = self.files.lock().get(&file.0).ok_or_else(not_a_file)?.checked_slice(offset, size)?;
        self.transfers.upload(self.context_for_transfer(stream, to)?, stream, to, &source, false)
    }

    pub fn verify_file(&self, file: FileHandle) -> Result<()> {
        let source = self.files.lock().get(&file.0).cloned().ok_or_else(not_a_file)?;
        source.verify()
    }

    pub fn close_file(&self, file: FileHandle) -> Result<()> {
        // Dropping it may wait for the device, so the table is let go first.
        let source = self.files.lock().remove(&file.0);
        source.map(drop).ok_or_else(not_a_file)
    }
}
