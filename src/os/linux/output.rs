//! Writing to whatever a user names, without hanging the host or raising a signal in it.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::{Errno, FdFlags, fcntl_getfd};

/// A reader that takes nothing for this long may be waiting for the program to end.
const LONGEST_STALL: Duration = Duration::from_secs(10);

/// A copy of standard output or error, which shares its position, if the name leads to one.
pub fn standard_stream_at(path: &Path) -> io::Result<Option<File>> {
    let Ok(named) = fs::metadata(path) else { return Ok(None) };
    let (output, error) = (io::stdout(), io::stderr());
    // One that would close on exec is a file of the program's, which took the number of a closed stream.
    let mut inherited = [output.as_fd(), error.as_fd()]
        .into_iter()
        .filter(|stream| fcntl_getfd(stream).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC)));
    let is_named = |found: rustix::fs::Stat| (found.st_dev, found.st_ino) == (named.dev(), named.ino());
    // Closing a copy would end the process's locks on the file, so only the one that is named is copied.
    let stream = inherited.find(|stream| rustix::fs::fstat(stream).is_ok_and(is_named));
    stream.inspect(|_| flush_c_output());
    stream.map(|stream| stream.try_clone_to_owned().map(File::from)).transpose()
}

/// What the program has printed comes first, so that none of its lines is cut in two.
fn flush_c_output() {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
        fn ftrylockfile(stream: *mut libc::FILE) -> libc::c_int;
        fn funlockfile(stream: *mut libc::FILE);
    }
    // SAFETY: the C library's standard stream is never freed, and is flushed only if no other thread is using it.
    unsafe {
        if ftrylockfile(stdout) == 0 {
            libc::fflush(stdout);
            funlockfile(stdout);
        }
    }
}

/// A disk is a device too, but writing through it would destroy what it holds.
pub fn is_stream(found: &Metadata) -> bool {
    found.file_type().is_fifo() || found.file_type().is_char_device()
}

/// It does not wait for a pipe to get a reader.
pub fn open_stream(path: &Path) -> io::Result<File> {
    let opened = File::options().write(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path);
    let is_pipe = || fs::metadata(path).is_ok_and(|found| found.file_type().is_fifo());
    opened.map_err(|error| match error.raw_os_error() {
        Some(libc::ENXIO) if is_pipe() => io::Error::other("the pipe has no reader"),
        _ => error,
    })
}

/// In a child, the `/dev/fd/63` of a shell's `>(...)` may be some other file. So it becomes this process's descriptor.
pub fn name_for_children(path: &Path) -> PathBuf {
    let descriptors = PathBuf::from(format!("/proc/{}/fd", std::process::id()));
    let is_descriptor =
        path.parent().is_some_and(|folder| fs::canonicalize(folder).is_ok_and(|real| real == descriptors));
    match path.file_name() {
        Some(number) if is_descriptor && number != "1" && number != "2" => descriptors.join(number),
        _ => path.into(),
    }
}

/// Whether a new file under its name would be as good: it has no other name, and no other owner.
pub fn can_be_swapped(found: &Metadata) -> bool {
    found.nlink() == 1 && found.uid() == rustix::process::geteuid().as_raw()
}

/// Unlike `flock`, this kind of lock tells apart processes that have inherited one descriptor.
pub fn try_lock(file: &File) -> io::Result<()> {
    Ok(fcntl_lock(file, FlockOperation::NonBlockingLockExclusive)?)
}

pub fn unlock(file: &File) {
    let _ = fcntl_lock(file, FlockOperation::NonBlockingUnlock);
}

/// Lines go out whole where they can, so that other writers' come only between them.
pub fn write_through(mut file: &File, mut bytes: &[u8]) -> io::Result<()> {
    if file.metadata()?.is_file() {
        return without_signals(|| file.write_all(bytes));
    }
    let mut progressed = Instant::now();
    while !bytes.is_empty() {
        // A pipe with any room takes this much at once. A standard stream is shared, so it cannot be made non-blocking.
        let most = &bytes[..bytes.len().min(libc::PIPE_BUF)];
        let lines = most.iter().rposition(|byte| *byte == b'\n').map_or(most, |last| &most[..=last]);
        match wait_for_room(file, progressed).and_then(|()| without_signals(|| file.write(lines))) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(written) => (bytes, progressed) = (&bytes[written..], Instant::now()),
            Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn wait_for_room(file: &File, since: Instant) -> io::Result<()> {
    let stalled = || io::Error::other(format!("its reader has taken nothing for {} s", LONGEST_STALL.as_secs()));
    let left = LONGEST_STALL.checked_sub(since.elapsed()).and_then(|left| Timespec::try_from(left).ok());
    match poll(&mut [PollFd::new(file, PollFlags::OUT)], Some(&left.ok_or_else(stalled)?))? {
        0 => Err(stalled()),
        _ => Ok(()),
    }
}

/// A write to a broken pipe, or past `ulimit -f`, raises a signal that ends most programs. Here it only fails.
pub fn without_signals<T>(write: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let signal_set = |signals: &[i32]| {
        // SAFETY: a set is plain data, and the calls write only to it.
        unsafe {
            let mut set = std::mem::zeroed();
            libc::sigemptyset(&mut set);
            signals.iter().for_each(|signal| _ = libc::sigaddset(&mut set, *signal));
            set
        }
    };
    let (mut callers, mut pending) = (signal_set(&[]), signal_set(&[]));
    // SAFETY: the sets are live locals, and the caller's mask comes back below.
    unsafe {
        libc::pthread_sigmask(libc::SIG_BLOCK, &signal_set(&[libc::SIGPIPE, libc::SIGXFSZ]), &mut callers);
        libc::sigpending(&mut pending);
    }
    let outcome = write();
    let raised = match outcome.as_ref().err().and_then(Errno::from_io_error) {
        Some(Errno::PIPE) => Some(libc::SIGPIPE),
        Some(Errno::FBIG) => Some(libc::SIGXFSZ),
        _ => None,
    };
    // SAFETY: the sets and the time are live locals, and the wait's other output may be null.
    unsafe {
        // One that was pending before is the program's own.
        if let Some(signal) = raised.filter(|signal| libc::sigismember(&pending, *signal) == 0) {
            libc::sigtimedwait(&signal_set(&[signal]), std::ptr::null_mut(), &libc::timespec { tv_sec: 0, tv_nsec: 0 });
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &callers, std::ptr::null_mut());
    }
    outcome
}
