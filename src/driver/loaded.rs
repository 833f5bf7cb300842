//! One loaded copy of a driver. The other files give it its calls.

use super::table::Table;
use super::{Backend, Quirks, Stream};
use crate::os::Library;

pub struct Driver {
    pub table: Table,
    pub backend: Backend,
    pub library: Library,
}

impl Driver {
    /// Whose calls go the same way for now.
    pub fn duplicate(&self) -> Self {
        Self { table: self.table.duplicate(), ..*self }
    }

    #[inline]
    pub fn is_hip(&self) -> bool {
        self.backend == Backend::Hip
    }

    pub fn quirks(&self) -> Quirks {
        let is_hip = self.is_hip();
        Quirks {
            mapping_is_in_doubt: is_hip,
            may_hold_memory: is_hip && cfg!(target_os = "linux"),
            addresses_wear_out: is_hip && cfg!(windows),
            one_mapping_per_call: is_hip,
            lacks_host_pages: is_hip,
        }
    }

    /// The handle to give the driver. Older HIP knows the legacy stream only as null.
    #[inline]
    pub fn native(&self, stream: Stream) -> Stream {
        if stream == Stream::LEGACY && self.is_hip() { Stream::NULL } else { stream }
    }
}
