//! One device's books among several processes.
//!
//! Each process keeps a file in a common folder, whose length says how much it holds. It locks that file, so one that
//! nobody has locked is a dead process's, and the next to start removes it. No process ever waits for another, which
//! may be stopped.

use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::path::{Path, PathBuf};

/// What one byte of a file's length stands for. Every charge is a multiple of it.
const UNIT: usize = 512;

pub struct Tenancy {
    folder: PathBuf,
    name: String,
    own: File,
}

fn is_abandoned(file: &File) -> bool {
    file.try_lock_shared().is_ok()
}

impl Tenancy {
    pub fn begin(common: &Path, device: usize) -> io::Result<Self> {
        let (folder, name) = (common.join(device.to_string()), std::process::id().to_string());
        std::fs::create_dir_all(&folder)?;
        for path in std::fs::read_dir(&folder)?.flatten().map(|file| file.path()) {
            if File::open(&path).is_ok_and(|file| is_abandoned(&file)) {
                let _ = std::fs::remove_file(path);
            }
        }
        // It is locked before any other process can see it.
        let draft = common.join(format!("{device}.{name}"));
        let own = File::create(&draft)?;
        own.lock()?;
        std::fs::rename(draft, folder.join(&name))?;
        Ok(Self { folder: folder.canonicalize()?, name, own })
    }

    /// The same in every process that has this device.
    pub fn identity(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::default().hash_one(&self.folder)
    }

    pub fn declare(&self, bytes: usize) {
        let _ = self.own.set_len((bytes / UNIT) as u64);
    }

    pub fn held_by_others(&self) -> usize {
        let held = |path: PathBuf| {
            let file = File::open(path).ok()?;
            let units = usize::try_from(file.metadata().ok()?.len()).ok()?;
            (!is_abandoned(&file)).then_some(units * UNIT)
        };
        let files = std::fs::read_dir(&self.folder).into_iter().flatten().flatten();
        files.filter(|file| file.file_name() != *self.name).filter_map(|file| held(file.path())).sum()
    }
}
