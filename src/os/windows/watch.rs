//! Windows does not tell a write to a file from a new link or permission, so none is watched.

use std::fs::File;

#[derive(Default)]
pub struct Watcher(());

pub enum Watch {}

impl Watcher {
    pub fn watch(&self, _: &File) -> Option<Watch> {
        None
    }
}

impl Watch {
    pub fn has_seen_no_write(&self, _: &File) -> bool {
        match *self {}
    }
}
