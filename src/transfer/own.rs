//! Copies that vramp keeps for itself, so that nothing the program does later can change them.

use super::locks::Demand;
use super::piece::{Content, Route};
use super::{Source, Transfers};
use crate::driver::{Context, HostBytes, PointerAttribute};
use crate::error::{ErrorKind, Result};
use crate::size::Bytes;

impl Transfers {
    /// A copy of memory stands in for what the program then frees, so only a file's is refused past the host budget.
    pub fn copy_of(&self, source: &Source) -> Result<Source> {
        let charge = match self.charge_before_files(source.len()) {
            Err(shortage) if source.is_file() => return Err(shortage.into()),
            charge => charge.ok(),
        };
        let refusal = |error| {
            ErrorKind::OutOfHostMemory.because(format!("the system refuses {} more: {error}", Bytes(source.len())))
        };
        let (bytes, filled) = HostBytes::filled(source.len(), |to| self.read_source(source, to)).map_err(refusal)?;
        filled.map(|()| Source::of_memory(&self.locker, Content::Own(bytes, charge.map(Into::into))))
    }

    /// Locks a copy, and gives the address at which kernels can read it for as long as it and the context live.
    pub fn address_on_device(&self, context: Context, copy: &Source) -> Option<usize> {
        let ([piece], true) = (copy.pieces(), copy.is_own_copy()) else { return None };
        let demand = Demand { context, repeated: true };
        piece.lock(demand);
        let [(_, Route::Direct(bytes, _))] = &piece.routes(&copy.offsets, demand)[..] else { return None };
        let ask = || self.driver.pointer_attribute(bytes.addresses().start, PointerAttribute::DEVICE_POINTER);
        self.driver.within(context, ask).ok().filter(|address| *address != 0)
    }

    /// Fills a buffer of the source's length, with several threads.
    pub fn read_source(&self, source: &Source, to: &mut [u8]) -> Result<()> {
        self.fill(to, |distance, part| source.read(source.offsets.start + distance, part))?;
        source.verify()
    }
}
