//! An open file, and the checks that it is still the one that was opened.

use std::fmt::Display;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::driver::HostRange;
use crate::error::{Error, ErrorKind, Result};

pub fn file_error(path: &Path, offset: impl Display, reason: impl Display) -> Error {
    ErrorKind::File.because(format!("{}, at offset {offset}: {reason}", path.display()))
}

/// Tells apart files, and the contents that one file has had.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Version {
    identity: (u64, u64),
    len: u64,
    modified: (i64, i64),
}

impl Version {
    pub fn of(metadata: &Metadata) -> Self {
        let modified = (metadata.mtime(), metadata.mtime_nsec());
        Self { identity: (metadata.dev(), metadata.ino()), len: metadata.len(), modified }
    }

    pub fn len(self) -> usize {
        usize::try_from(self.len).unwrap_or(usize::MAX)
    }

    /// Opening anything but a regular file could block, so this comes first.
    pub fn at(path: &Path) -> io::Result<Self> {
        let metadata = fs::metadata(path)?;
        if metadata.is_file() { Ok(Self::of(&metadata)) } else { Err(io::Error::other("it is not a regular file")) }
    }
}

/// Changes when a file is renamed, replaced or deleted.
fn naming(metadata: &Metadata) -> (u64, i64, i64) {
    (metadata.nlink(), metadata.ctime(), metadata.ctime_nsec())
}

pub struct OpenFile {
    pub path: PathBuf,
    pub version: Version,
    naming: (u64, i64, i64),
    file: File,
}

impl OpenFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        // The program may change its directory.
        Ok(Self { path: std::path::absolute(path)?, version: Version::of(&metadata), naming: naming(&metadata), file })
    }

    pub fn len(&self) -> usize {
        self.version.len()
    }

    pub fn map(&self) -> io::Result<HostRange> {
        HostRange::of_file(&self.file, self.len())
    }

    /// Costs one system call unless the file's names have changed. `offset` is for the message.
    pub fn check(&self, offset: usize) -> Result<()> {
        let metadata = self.file.metadata().map_err(|error| file_error(&self.path, offset, error))?;
        let (now, then) = (Version::of(&metadata), self.version);
        if now.len < then.len {
            let reason = format!("the file was cut short from {} to {} bytes after it was opened", then.len, now.len);
            return Err(file_error(&self.path, offset, reason));
        }
        if now != then {
            return Err(file_error(&self.path, offset, "the file was changed after it was opened"));
        }
        if naming(&metadata) == self.naming { Ok(()) } else { self.check_path(offset) }
    }

    pub fn check_path(&self, offset: usize) -> Result<()> {
        let reason = match fs::metadata(&self.path) {
            Ok(metadata) if Version::of(&metadata).identity == self.version.identity => return Ok(()),
            Ok(_) => "the file was replaced after it was opened".to_owned(),
            Err(error) => format!("the file was moved or deleted after it was opened: {error}"),
        };
        Err(file_error(&self.path, offset, reason))
    }

    pub fn forget_cached(&self, offsets: std::ops::Range<usize>) {
        crate::os::host_memory::forget_cached(&self.file, offsets);
    }

    /// Goes on after short and interrupted reads, and uses no file position.
    pub fn read(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(buffer, offset as u64).or_else(|error| {
            self.check(offset)?;
            Err(file_error(&self.path, offset, format_args!("cannot read {} bytes: {error}", buffer.len())))
        })
    }
}
