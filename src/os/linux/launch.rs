//! Starts a program with libraries loaded ahead of its own.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::os::{ASAN_MAY_FOLLOW, CUDA_STEM, HIP_STEM, LaunchError};

const PRELOAD_VARIABLE: &str = "LD_PRELOAD";
const IMPORT_VARIABLE: &str = "PYTHONPATH";
const ASAN_VARIABLE: &str = "ASAN_OPTIONS";
const SEPARATORS: &[u8] = b" :";

/// The names under which the folder of scripts holds its Python.
pub const PYTHON_NAMES: &[&str] = &["python3"];
pub const USUAL_PYTHON: &str = "python3";

/// Becomes `command`, so that its status and signals need no passing on, and returns only on failure. It and its
/// descendants load these absolute paths, beside whatever is preloaded already.
pub fn become_program(command: &mut Command, libraries: &[PathBuf]) -> LaunchError {
    let preloaded = if libraries.is_empty() { Ok(()) } else { preload(command, libraries) };
    preloaded.map_or_else(LaunchError::Preloading, |()| LaunchError::Starting(command.exec()))
}

/// The program's path, if it gains privileges as it starts. The system preloads nothing into such a one.
pub fn privileged(command: &Command) -> Option<PathBuf> {
    which::which(command.get_program()).ok().filter(|program| gains_privileges(program))
}

fn gains_privileges(program: &Path) -> bool {
    let has_capabilities = || rustix::fs::getxattr(program, "security.capability", &mut [0; 64]).is_ok();
    fs::metadata(program).is_ok_and(|file| file.mode() & (libc::S_ISUID | libc::S_ISGID) != 0)
        || (!rustix::process::getuid().is_root() && has_capabilities())
}

/// A path from which the library answers to `name`. Its SONAME sees to that.
pub fn under_name(library: &Path, _name: &str) -> io::Result<PathBuf> {
    Ok(library.into())
}

/// Preloading it is enough, so its path need not be passed on.
pub fn make_importable<'a>(_: &mut Command, _library: &'a Path) -> io::Result<Option<&'a Path>> {
    Ok(None)
}

fn inherited_preloads() -> Vec<PathBuf> {
    let list = std::env::var_os(PRELOAD_VARIABLE).unwrap_or_default();
    let entries = list.as_bytes().split(|byte| SEPARATORS.contains(byte)).filter(|entry| !entry.is_empty());
    entries.map(|entry| OsStr::from_bytes(entry).into()).collect()
}

pub fn is_preloaded(library: &Path) -> bool {
    inherited_preloads().iter().any(|entry| entry.as_os_str() == library.as_os_str())
}

fn preload(command: &mut Command, libraries: &[PathBuf]) -> io::Result<()> {
    let ours = libraries.iter().map(|library| loadable_path(library)).collect::<io::Result<Vec<_>>>()?;
    let ours: Vec<&[u8]> = ours.iter().map(|path| path.as_os_str().as_bytes()).collect();
    let inherited = inherited_preloads();
    let others = inherited.iter().map(|path| path.as_os_str().as_bytes());
    // vramp replaces no library's symbols, so it need be ahead only of another copy of itself, or of the driver.
    let (rivals, first): (Vec<_>, Vec<_>) = others.filter(|other| !ours.contains(other)).partition(|other| {
        let name = other.rsplit(|byte| *byte == b'/').next().unwrap_or(other);
        ["libvramp", CUDA_STEM, HIP_STEM].iter().any(|stem| name.starts_with(stem.as_bytes()))
    });
    let all = [first, ours, rivals].concat();
    // A program that links AddressSanitizer would refuse to start behind any preload. Later options override this one.
    let mut options = OsString::from_vec([ASAN_MAY_FOLLOW.to_bytes(), b":"].concat());
    options.extend(std::env::var_os(ASAN_VARIABLE));
    command.env(ASAN_VARIABLE, options);
    command.env(PRELOAD_VARIABLE, OsString::from_vec(all.join(&b':')));
    Ok(())
}

/// Puts an absolute folder first on the import path of `command` and its descendants, should they be Python.
pub fn import_first(command: &mut Command, folder: &Path) -> io::Result<()> {
    let mut path = if folder.as_os_str().as_bytes().contains(&b':') { loadable_path(folder)? } else { folder.into() };
    if let Some(inherited) = std::env::var_os(IMPORT_VARIABLE).filter(|inherited| !inherited.is_empty()) {
        path.as_mut_os_string().extend([":".as_ref(), inherited.as_os_str()]);
    }
    command.env(IMPORT_VARIABLE, path);
    Ok(())
}

/// The loader splits its list at spaces and colons, expands `$LIB` and the like, and has no escapes.
fn survives_loader(path: &Path) -> bool {
    !path.as_os_str().as_bytes().iter().any(|byte| SEPARATORS.contains(byte) || *byte == b'$')
}

/// The library's own path, or else a link to it. The link stays, since descendants load it too.
fn loadable_path(library: &Path) -> io::Result<PathBuf> {
    if survives_loader(library) {
        return Ok(library.into());
    }
    let mut hasher = DefaultHasher::new();
    library.hash(&mut hasher);
    let link = private_folder().map_err(no_link)?.join(format!("{:016x}.so", hasher.finish()));
    match symlink(library, &link) {
        Err(_) if fs::read_link(&link).is_ok_and(|target| target == library) => Ok(link),
        Err(error) => Err(no_link(about(&link, error))),
        Ok(()) => Ok(link),
    }
}

/// A folder that only this user can change: whoever can replace a link there can run code in the program.
pub fn private_folder() -> io::Result<PathBuf> {
    // SAFETY: the call takes no arguments and cannot fail.
    let user = unsafe { libc::geteuid() };
    let parent = Some(std::env::temp_dir()).filter(|folder| folder.is_absolute() && survives_loader(folder));
    let folder = parent.unwrap_or("/tmp".into()).join(format!("vramp-{user}"));
    let found = match DirBuilder::new().mode(0o700).create(&folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => fs::symlink_metadata(&folder),
    };
    let found = found.map_err(|error| about(&folder, error))?;
    if !found.is_dir() || found.uid() != user || found.mode() & 0o022 != 0 {
        return Err(about(&folder, io::Error::other("it is not a private folder; remove it, or set TMPDIR")));
    }
    Ok(folder)
}

fn about(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

fn no_link(error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("a list of paths cannot hold this one, and no link can be made at {error}"))
}
