//! The host's side of a test: its memory, its files, and the figures that vramp reads of it.

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

/// vramp reads the figures again once they are older than a tenth of a second.
const UNTIL_READ_AGAIN: Duration = Duration::from_millis(110);

/// Leaks where a leak checker can still reach it.
pub fn for_ever<T>(items: Vec<T>) -> &'static [T] {
    static KEPT: parking_lot::Mutex<Vec<usize>> = parking_lot::Mutex::new(Vec::new());
    let items = items.leak();
    KEPT.lock().push(items.as_ptr().addr());
    items
}

/// A name that is free, and is free again after the test.
pub struct TemporaryFile(PathBuf);

impl TemporaryFile {
    pub fn new() -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("weights-{}-{}.bin", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        Self(std::env::temp_dir().join(name))
    }
}

impl Deref for TemporaryFile {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl AsRef<Path> for TemporaryFile {
    fn as_ref(&self) -> &Path {
        self
    }
}

impl Drop for TemporaryFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0).or_else(|_| fs::remove_dir_all(&self.0));
    }
}

/// The tree that `Machine::with_host` has vramp read. Its swap is always plentiful.
pub struct Host;

impl Host {
    pub(super) const VARIABLE: &str = "VRAMP_TEST_ROOT";

    pub fn set_available(available: usize, cache: usize) {
        let [free, available] = [available - cache, available].map(|bytes| bytes / 1024);
        Self::write(
            "proc/meminfo",
            &format!("MemFree: {free} kB\nMemAvailable: {available} kB\nSwapFree: 999999999 kB\n"),
        );
        std::thread::sleep(UNTIL_READ_AGAIN);
    }

    /// The limit is on the parent of the process's group.
    pub fn set_container_limit(bytes: usize) {
        Self::write("proc/self/cgroup", "0::/pod/job\n");
        Self::write("sys/fs/cgroup/pod/job/memory.max", "max\n");
        Self::write("sys/fs/cgroup/pod/memory.max", &format!("{bytes}\n"));
        std::thread::sleep(UNTIL_READ_AGAIN);
    }

    fn write(name: &str, text: &str) {
        let path =
            Path::new(&std::env::var_os(Self::VARIABLE).expect("the test needs `Machine::with_host`")).join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
    }
}
