//! Output that is written in one go. A file has all of one writer's, or else stays as it was.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, Seek, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use tempfile::NamedTempFile;

use super::Kind;
use super::place::Place;
use crate::os::output::{self as system, without_signals};

/// Another vramp keeps the lock for one write. Whoever keeps it this long is something else, and is not waited for.
const LONGEST_WAIT_FOR_TURN: Duration = Duration::from_secs(5);
const TIME_BETWEEN_TRIES: Duration = Duration::from_millis(1);

/// Keeps other processes' vramp from a file, where the file system has locks.
pub(super) struct Turn<'a>(&'a File);

impl<'a> Turn<'a> {
    pub fn wait_for(file: &'a File) -> Self {
        let start = Instant::now();
        let is_taken = || system::try_lock(file).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        while is_taken() && start.elapsed() < LONGEST_WAIT_FOR_TURN {
            std::thread::sleep(TIME_BETWEEN_TRIES);
        }
        Self(file)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        system::unlock(self.0);
    }
}

/// It replaces only an empty file, or an earlier one of this kind.
pub fn write_whole(path: &Path, kind: Kind, content: &[u8]) -> io::Result<()> {
    let stream = match Place::of(path)? {
        Place::Standard(stream) => stream,
        Place::Stream => system::open_stream(path)?,
        Place::Vacant(target) => return swap_in(&target, content, None),
        Place::File(target) => return replace(&target, kind, content),
    };
    let _turn = Turn::wait_for(&stream);
    system::write_through(&stream, content)
}

fn replace(target: &Path, kind: Kind, content: &[u8]) -> io::Result<()> {
    let file = File::options().read(true).write(true).open(target)?;
    let _turn = Turn::wait_for(&file);
    kind.require(&file)?;
    let found = file.metadata()?;
    // Whoever made an empty file may be holding it open, to read from it afterwards.
    if found.len() > 0 && system::can_be_swapped(&found) {
        // A file that is mounted by itself, or in a folder that cannot be changed, can still be written.
        let is_fixed = |error: &io::Error| {
            matches!(
                error.kind(),
                ErrorKind::ResourceBusy | ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem
            )
        };
        match swap_in(target, content, Some(found.permissions())) {
            Err(error) if is_fixed(&error) => {}
            outcome => return outcome,
        }
    }
    without_signals(|| overwrite(&file, found.len(), content))
}

/// It is removed unless it is given a name.
pub(super) fn draft_beside(target: &Path) -> io::Result<NamedTempFile> {
    let prefix = format!(".vramp-{}-", std::process::id());
    tempfile::Builder::new().prefix(&prefix).make_in(target.parent().unwrap_or(target), |name| File::create_new(name))
}

fn swap_in(target: &Path, content: &[u8], permissions: Option<Permissions>) -> io::Result<()> {
    let draft = draft_beside(target)?;
    // Some file systems have no permissions to set.
    let _ = permissions.map(|permissions| draft.as_file().set_permissions(permissions));
    // Over a network, a full disk may show only once the bytes are sent.
    without_signals(|| draft.as_file().write_all(content).and_then(|()| draft.as_file().sync_data()))?;
    Ok(draft.persist(target).map(drop)?)
}

/// Spaces may follow JSON and HTML. They claim the room before an old byte is lost, and cover the old content's tail.
fn overwrite(mut file: &File, old_len: u64, content: &[u8]) -> io::Result<()> {
    let (old, mut padded) = (usize::try_from(old_len).map_err(io::Error::other)?, content.to_vec());
    padded.resize(old.max(content.len()), b' ');
    file.seek(io::SeekFrom::End(0))?;
    file.write_all(&vec![b' '; padded.len() - old]).inspect_err(|_| _ = file.set_len(old_len))?;
    file.rewind()?;
    file.write_all(&padded)?;
    file.set_len(content.len() as u64)
}
