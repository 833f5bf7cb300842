//! The size of the host's pages, and how much memory the process could have.

use std::fs;
use std::path::Path;

pub fn page_size() -> usize {
    // SAFETY: the call takes no pointers.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap_or(4096)
}

/// What is free or reclaimable now, within the limit of the process's container.
pub fn available() -> Option<usize> {
    let report = fs::read_to_string("/proc/meminfo").ok()?;
    let figure = report.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    let kibibytes: usize = figure.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes.saturating_mul(1024).min(control_group_limit().unwrap_or(usize::MAX)))
}

fn control_group_limit() -> Option<usize> {
    let root = Path::new("/sys/fs/cgroup");
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let group = Path::new(groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or(""));
    let version_2 = group.ancestors().map(|group| root.join(group).join("memory.max"));
    let files = version_2.chain([root.join("memory/memory.limit_in_bytes")]);
    files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}
