//! An open file, and the checks that it is still the one that was opened.

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::driver::HostRange;
use crate::error::{Error, ErrorKind, Result};
use crate::os::watch::{Watch, Watcher};
use crate::os::{FileFacts, file};

pub fn file_error(path: &Path, offset: impl Display, reason: impl Display) -> Error {
    ErrorKind::File.because(format!("{}, at offset {offset}: {reason}", path.display()))
}

/// Tells apart files, and the contents that one file has had.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Version(FileFacts);

impl Version {
    pub fn len(self) -> usize {
        usize::try_from(self.0.len).unwrap_or(usize::MAX)
    }

    /// Opening anything but a regular file could block, so this comes first.
    pub fn at(path: &Path) -> io::Result<Self> {
        file::facts_at(path).map(Self)
    }
}

pub struct OpenFile {
    pub path: PathBuf,
    pub version: Version,
    file: File,
    watch: Option<Watch>,
    mapping: OnceLock<Option<HostRange>>,
}

impl OpenFile {
    pub fn open(path: &Path, watcher: &Watcher) -> io::Result<Self> {
        let file = file::open(path)?;
        let watch = watcher.watch(&file);
        // The program may change its directory.
        Ok(Self {
            path: std::path::absolute(path)?,
            version: Version(file::facts_of(&file)?),
            file,
            watch,
            mapping: OnceLock::new(),
        })
    }

    pub fn len(&self) -> usize {
        self.version.len()
    }

    /// `None` if the file system cannot map it. It is made only for locking, since on Windows it keeps others from
    /// rewriting the file.
    pub fn mapping(&self) -> Option<&HostRange> {
        let map = || HostRange::of_file(&self.file, self.len());
        self.mapping
            .get_or_init(|| map().inspect_err(|error| tracing::debug!(path = ?self.path, %error, "cannot map")).ok())
            .as_ref()
    }

    /// Costs one system call unless the file's names have changed. `offset` is for the message.
    pub fn check(&self, offset: usize, needs_name: bool) -> Result<()> {
        let now = file::facts_of(&self.file).map_err(|error| file_error(&self.path, offset, error))?;
        let Version(then) = self.version;
        if now.len < then.len {
            let reason = format!("the file was cut short from {} to {} bytes after it was opened", then.len, now.len);
            return Err(file_error(&self.path, offset, reason));
        }
        if (now.len, now.modified) != (then.len, then.modified) {
            return Err(file_error(&self.path, offset, "the file was changed after it was opened"));
        }
        if now.status == then.status {
            return Ok(());
        }
        // `cp -p` sets the date back.
        let is_unwritten = self.watch.as_ref().is_some_and(|watch| watch.has_seen_no_write(&self.file));
        if needs_name || !is_unwritten {
            self.check_path(offset)?;
        }
        if is_unwritten {
            return Ok(());
        }
        Err(file_error(
            &self.path,
            offset,
            "the file was changed after it was opened, or its links or permissions were",
        ))
    }

    pub fn check_path(&self, offset: usize) -> Result<()> {
        let reason = match file::facts_at(&self.path) {
            Ok(facts) if facts.identity == self.version.0.identity => return Ok(()),
            Ok(_) => "the file was replaced after it was opened".to_owned(),
            Err(error) => format!("the file was moved or deleted after it was opened: {error}"),
        };
        Err(file_error(&self.path, offset, reason))
    }

    /// `piece` is the unit in which these bytes may have been populated.
    pub fn forget_cached(&self, offsets: Range<usize>, piece: Range<usize>) {
        if let Some(Some(mapping)) = self.mapping.get() {
            let _ = mapping.slice(piece).depopulate();
        }
        file::forget_cached(&self.file, offsets);
    }

    /// Goes on after short and interrupted reads, and uses no file position.
    pub fn read(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        file::read_at(&self.file, buffer, offset as u64).or_else(|error| {
            self.check(offset, false)?;
            Err(file_error(&self.path, offset, format_args!("cannot read {} bytes: {error}", buffer.len())))
        })
    }
}
