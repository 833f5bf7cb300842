//! The figures of the host's memory, and how they follow from Linux's `proc` and `sys` trees.

use std::fs;
use std::iter::successors;
use std::path::Path;

/// The host's memory now. Swap never counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reading {
    /// What is free or reclaimable on the machine.
    pub available: usize,
    /// The part of that which is cache.
    pub cache: usize,
    /// What the tightest control group or job above the process has left, with its cache counted as free.
    pub in_container: usize,
}

impl Reading {
    pub(super) fn under(root: &Path) -> Self {
        let report = fs::read_to_string(root.join("proc/meminfo")).unwrap_or_default();
        let [available, free] =
            ["MemAvailable:", "MemFree:"].map(|name| Some(field(&report, name)?.saturating_mul(1024)));
        let groups = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
        let rooms = groups.lines().flat_map(|line| rooms_up_from(&root.join("sys/fs/cgroup"), line));
        Self {
            available: available.unwrap_or(usize::MAX),
            cache: available.zip(free).map_or(0, |(available, free)| available.saturating_sub(free)),
            in_container: rooms.min().unwrap_or(usize::MAX),
        }
    }

    pub fn room(self) -> usize {
        self.available.min(self.in_container)
    }
}

fn field(report: &str, name: &str) -> Option<usize> {
    report
        .lines()
        .map(str::split_whitespace)
        .find_map(|mut words| (words.next()? == name).then(|| words.next()?.parse().ok())?)
}

/// For one line of `/proc/self/cgroup`. A container's mount may begin part of the way down the path.
fn rooms_up_from(mount: &Path, line: &str) -> Vec<usize> {
    let mut parts = line.splitn(3, ':').skip(1);
    // Over `memory.high` a group is throttled, for good if its pages are locked.
    let (mount, limits, usage, prefix) = match parts.next() {
        Some("") => (mount.to_owned(), &["memory.max", "memory.high"][..], "memory.current", ""),
        Some(controllers) if controllers.split(',').any(|name| name == "memory") => {
            (mount.join("memory"), &["memory.limit_in_bytes"][..], "memory.usage_in_bytes", "total_")
        }
        _ => return Vec::new(),
    };
    let room = |group: &Path| {
        let read = |name: &str| fs::read_to_string(mount.join(group).join(name)).unwrap_or_default();
        let statistics = read("memory.stat");
        let own = limits.iter().filter_map(|name| read(name).trim().parse().ok());
        let limit = own.chain(field(&statistics, "hierarchical_memory_limit")).min()?;
        let cache =
            ["active_file", "inactive_file"].map(|list| field(&statistics, &format!("{prefix}{list}")).unwrap_or(0));
        let used = read(usage).trim().parse::<usize>().unwrap_or(0);
        Some(limit.saturating_sub(used.saturating_sub(cache[0]).saturating_sub(cache[1])))
    };
    let mut tails = successors(parts.next(), |path| Some(path.split_once('/')?.1)).skip(1);
    let group = tails.find(|tail| mount.join(tail).is_dir()).unwrap_or("");
    Path::new(group).ancestors().filter_map(room).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::size::GIB;

    /// On a 754 GiB machine with swap. Each group that is named has a limit of 32 GiB, and uses 10 with 4 of cache.
    fn room(version: u32, limited: &[&str]) -> usize {
        let root = std::env::temp_dir().join(format!("vramp-cgroup-{}-{version}", std::process::id()));
        let write = |path: String, text: String| {
            fs::create_dir_all(root.join(&path).parent().unwrap())
                .and_then(|()| fs::write(root.join(path), text))
                .unwrap();
        };
        write("proc/meminfo".into(), format!("MemFree: 1 kB\nMemAvailable: {} kB\nSwapFree: 99999999 kB\n", 700 << 20));
        write(
            "proc/self/cgroup".into(),
            ["3:cpu:/x\n2:blkio,memory:/pod/job\n0::/\n", "0::/pod/job\n"][version as usize - 1].into(),
        );
        for group in ["", "pod", "pod/job"] {
            let limit = |none: &str| if limited.contains(&group) { (32 * GIB).to_string() } else { none.into() };
            let (folder, files, prefix) = match version {
                1 => (
                    "memory/",
                    [("limit_in_bytes", limit("9223372036854771712")), ("usage_in_bytes", (10 * GIB).to_string())],
                    "total_",
                ),
                _ => ("", [("max", limit("max")), ("current", (10 * GIB).to_string())], ""),
            };
            let statistics =
                ("stat", format!("anon 5\n{prefix}inactive_file {}\n{prefix}active_file {GIB}\n", 3 * GIB));
            for (name, text) in files.into_iter().chain([statistics]) {
                write(format!("sys/fs/cgroup/{folder}{group}/memory.{name}"), text + "\n");
            }
        }
        let room = Reading::under(&root).room();
        fs::remove_dir_all(root).unwrap();
        room
    }

    #[test]
    fn a_throttle_an_unseen_parent_and_a_group_below_the_mount_each_limit() {
        let cases = [
            ("0::/job", "job/memory.high", "4096"),
            ("2:memory:/pod/box", "memory/memory.stat", "hierarchical_memory_limit 4096"),
            ("2:memory:/docker/box/job", "memory/job/memory.limit_in_bytes", "4096"),
        ];
        for (line, file, text) in cases {
            let mount = std::env::temp_dir().join(format!("vramp-cgroup-{}", std::process::id()));
            let file = mount.join(file);
            fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(file, text)).unwrap();
            let rooms = rooms_up_from(&mount, line);
            fs::remove_dir_all(mount).unwrap();
            assert_eq!(rooms, [4096], "{line}");
        }
    }

    #[test]
    fn the_tightest_limit_up_the_tree_applies_with_cache_as_free_and_no_swap() {
        for version in [1, 2] {
            let rooms = [&["pod/job"][..], &["pod"], &[""], &[]].map(|limited| room(version, limited));
            assert_eq!(rooms, [26 * GIB, 26 * GIB, 26 * GIB, 700 * GIB]);
        }
    }
}
