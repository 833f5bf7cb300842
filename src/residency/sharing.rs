//! Extents that two processes map.

use std::ops::Range;

use super::extents::{ExtentId, Place};
use super::need::Need;
use super::table::Residency;
use crate::arena::{PageKind, Usage};
use crate::driver::{DriverResult, PageFeatures};
use crate::os::channel::Descriptor;

impl Residency {
    pub fn can_export(&self) -> bool {
        self.plain_features.exportable
    }

    pub fn is_shared(&self, id: ExtentId) -> bool {
        self.extents[id].is_shared
    }

    /// The extent never passes to another holder afterwards, since the other process may keep it mapped.
    pub fn export(&mut self, id: ExtentId) -> DriverResult<Descriptor> {
        let (driver, extent) = (self.arena.driver, &mut self.extents[id]);
        extent.is_shared = true;
        driver.relaxed(|| driver.export_page(extent.handle().unwrap_or_default()))
    }

    /// Maps another process's pages side by side. They stay on that process's books.
    pub fn import(
        &mut self,
        descriptors: &[Descriptor],
        page_size: usize,
    ) -> Result<(Range<usize>, Vec<ExtentId>), Need> {
        let (driver, kind) = (self.arena.driver, PageKind { size: page_size, features: PageFeatures::default() });
        let mut extents = Vec::new();
        let imported = descriptors.iter().try_for_each(|descriptor| {
            let handle = driver.relaxed(|| driver.import_page(descriptor))?;
            extents.push(self.extents.add(kind, Place::Imported(handle)));
            Ok(())
        });
        let mapped = imported.and_then(|()| self.alias(&extents, Usage::Plain));
        mapped.inspect_err(|_| extents.iter().for_each(|id| self.pool_extent(*id))).map(|range| (range, extents))
    }
}
