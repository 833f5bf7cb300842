//! What a name leads to.

use std::fs::{self, File};
use std::io;
use std::iter::successors;
use std::path::{Path, PathBuf};

use crate::os;

/// As many as Linux follows.
const MOST_LINKS: usize = 40;

pub(super) enum Place {
    /// The process's standard output or error, by any name. Opening it anew would write over what is there.
    Standard(File),
    /// A pipe or a device.
    Stream,
    /// An ordinary file, with the links that lead to it followed.
    File(PathBuf),
    /// Where a new file would be, with the links followed.
    Vacant(PathBuf),
}

impl Place {
    pub fn of(path: &Path) -> io::Result<Self> {
        if let Some(stream) = os::output::standard_stream_at(path)? {
            return Ok(Self::Standard(stream));
        }
        match fs::metadata(path) {
            // A file that only a descriptor leads to has no other name.
            Ok(found) if found.is_file() => Ok(Self::File(fs::canonicalize(path).unwrap_or(path.into()))),
            Ok(found) if found.is_dir() => Err(io::Error::other("it is a folder; name a file")),
            Ok(found) if os::output::is_stream(&found) => Ok(Self::Stream),
            Ok(_) => Err(io::Error::other("it is not a file, a pipe or a terminal")),
            Err(error) if error.kind() == io::ErrorKind::NotFound => end_of_links(path).map(Self::Vacant),
            Err(error) => Err(error),
        }
    }
}

fn end_of_links(path: &Path) -> io::Result<PathBuf> {
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let end = successors(Some(std::path::absolute(path)?), follow).take(MOST_LINKS).last().unwrap_or_default();
    let no_folder = |folder: &Path| io::Error::other(format!("there is no folder {}", folder.display()));
    let (folder, name) = end.parent().zip(end.file_name()).ok_or_else(|| no_folder(&end))?;
    Ok(fs::canonicalize(folder).map_err(|_| no_folder(folder))?.join(name))
}

/// `run.json` becomes `run.INFIX.json`.
pub(super) fn with_infix(path: &Path, infix: &str) -> PathBuf {
    path.with_extension(path.extension().map_or(infix.into(), |kept| format!("{infix}.{}", kept.display())))
}
