//! Tells a write to a file from a new link or permission, which leave the same trace in its times.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

/// ext4, XFS, Btrfs, F2FS, ZFS, tmpfs and overlayfs. On others a write may come from another machine, unseen.
const LOCAL_FILE_SYSTEMS: [u32; 7] =
    [0xEF53, 0x5846_5342, 0x9123_683E, 0xF2F5_2010, 0x2FC1_2FC1, 0x0102_1994, 0x794C_7630];

#[derive(Default)]
pub struct Watcher(OnceLock<Option<Arc<OwnedFd>>>);

/// The kernel ends it at the first write, so no event is ever read.
pub struct Watch {
    queue: Arc<OwnedFd>,
    number: i32,
}

fn watch_number(queue: &OwnedFd, file: &File) -> Option<i32> {
    // A write through a mapping raises no event of its own, but its opener closes the file.
    let events = WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE | WatchFlags::ONESHOT;
    inotify::add_watch(queue, format!("/proc/self/fd/{}", file.as_raw_fd()), events).ok()
}

impl Watcher {
    /// `None` if writes to the file cannot all be seen.
    pub fn watch(&self, file: &File) -> Option<Watch> {
        let kind = rustix::fs::fstatfs(file).ok()?.f_type;
        LOCAL_FILE_SYSTEMS.iter().find(|local| i64::from(**local) == kind)?;
        let queue = self.0.get_or_init(|| inotify::init(CreateFlags::CLOEXEC).ok().map(Arc::new)).clone()?;
        Some(Watch { number: watch_number(&queue, file)?, queue })
    }
}

impl Watch {
    /// Asking again gives the same number only if the watch still stands.
    pub fn has_seen_no_write(&self, file: &File) -> bool {
        watch_number(&self.queue, file) == Some(self.number)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = inotify::remove_watch(&self.queue, self.number);
    }
}
