//! Copies that vramp keeps for itself, so that nothing the program does later can change them.

use super::piece::Content;
use super::{Source, Transfers};
use crate::driver::HostBytes;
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

    /// Fills a buffer of the source's length, with several threads.
    pub fn read_source(&self, source: &Source, to: &mut [u8]) -> Result<()> {
        self.fill(to, |distance, part| source.read(source.offsets.start + distance, part))?;
        source.verify()
    }
}
