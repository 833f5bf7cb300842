//! CUDA or HIP, and what may not be assumed of each.

use std::fmt::Display;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Cuda,
    Hip,
}

impl Display for Backend {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(if *self == Self::Hip { "HIP" } else { "CUDA" })
    }
}

/// What may not be assumed of a back end.
#[derive(Clone, Copy)]
pub struct Quirks {
    /// It may not show one page at two addresses, or pages of several sizes in one reservation. Only a trial tells.
    pub mapping_is_in_doubt: bool,
    /// It may keep a released page's memory until the reservation is freed. Only a trial tells.
    pub may_hold_memory: bool,
    /// Reserving fails once addresses have come and gone too often, so none are ever given back.
    pub addresses_wear_out: bool,
    /// One call unmaps, or grants access to, only one mapping.
    pub one_mapping_per_call: bool,
    pub lacks_host_pages: bool,
}
