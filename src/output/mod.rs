//! The files that vramp writes where a user says. None costs the user a file, a link, or the program's own output.
//!
//! A link is followed, and a pipe, a device or a standard stream is written through. A file of another kind is left alone.

mod kind;
mod place;
mod sink;
mod whole;

use std::fs::{self, File};
use std::io::{self};
use std::path::{Path, PathBuf};

pub use kind::Kind;
pub use sink::Sink;
pub use whole::write_whole;

use crate::os::file::facts_at;
use place::{Place, with_infix};

/// Replaces `%p` with the process's id.
pub fn for_this_process(pattern: &Path) -> PathBuf {
    pattern.to_str().map_or(pattern.into(), |text| text.replace("%p", &std::process::id().to_string()).into())
}

/// Says now what would go wrong later. It opens no pipe, since closing that would end its reader.
pub fn check(path: &Path, kind: Kind) -> io::Result<()> {
    match Place::of(path)? {
        Place::Standard(_) | Place::Stream => Ok(()),
        Place::File(target) => kind.require(&File::options().read(true).write(true).open(target)?),
        Place::Vacant(target) => whole::draft_beside(&target).map(drop),
    }
}

/// Whether both names lead to one ordinary file, or will once it is made.
pub fn are_one_file(first: &Path, second: &Path) -> bool {
    match (Place::of(first), Place::of(second)) {
        (Ok(Place::Vacant(first)), Ok(Place::Vacant(second))) => first == second,
        (Ok(Place::File(first)), Ok(Place::File(second))) => {
            facts_at(&first).is_ok_and(|first| facts_at(&second).is_ok_and(|second| first.identity == second.identity))
        }
        _ => false,
    }
}

/// If the name leads to a file with something in it, that is renamed, as from `run.json` to `run.old-1.json`.
pub fn set_aside(path: &Path) -> io::Result<()> {
    match Place::of(path)? {
        Place::File(target) if fs::metadata(&target)?.len() > 0 => {
            let mut names = (1..).map(|count| with_infix(&target, &format!("old-{count}")));
            let free = names.find(|name| name.symlink_metadata().is_err()).expect("there is no end to the numbers");
            fs::rename(&target, free)
        }
        _ => Ok(()),
    }
}
