//! Weights that are read in place: on the device if they are wholly resident, and otherwise across the link.

use super::Model;
use super::catalog::Stale;
use crate::error::{ErrorKind, Result};

impl Model {
    /// `None` makes the weight stream again.
    pub fn set_share(&mut self, id: usize, share: Option<f64>) -> Result<()> {
        let weight = &mut self.catalog.weights[id];
        if share.is_some() && !weight.source.is_own_copy() {
            let why = format!("weight {id} cannot be read in place, since vramp has no copy of its source");
            return Err(ErrorKind::Unsupported.because(why));
        }
        let before = weight.may_be_resident_in_place();
        weight.share = share;
        if weight.may_be_resident_in_place() != before {
            self.planning.weights_changed();
        }
        Ok(())
    }

    pub fn is_planned_whole(&self, id: usize) -> bool {
        self.catalog.pages_of(id).all(|page| self.paging.is_wanted_resident(page))
    }

    /// Whether its own address has all its bytes, or will once its queued copy has run.
    pub fn is_loaded(&self, id: usize) -> bool {
        self.catalog.weights[id].stale == Stale::None
    }

    pub fn resident_bytes_of(&self, id: usize) -> usize {
        let (range, page_size) = (self.catalog.weights[id].range(), self.catalog.page_size);
        let resident = self.catalog.pages_of(id).filter(|page| self.paging.is_resident(*page));
        resident.map(|page| range.end.min((page + 1) * page_size) - range.start.max(page * page_size)).sum()
    }
}
