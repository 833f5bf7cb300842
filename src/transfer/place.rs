//! A range of an open file. Its bytes go in order at their offsets, or it is refused before the file changes.

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use memmap2::MmapMut;

use super::file::{Version, file_error};
use super::ring::SLOT_SIZE;
use super::staging::chunks;
use crate::error::{Error, Result};
use crate::os;

pub struct FilePlace {
    file: Box<dyn Deref<Target = File> + Sync>,
    offset: u64,
    name: Box<dyn Fn() -> PathBuf + Sync>,
    alignment: usize,
    /// The system ignores the offsets of writes, so they must come one after another.
    pub(super) appends: bool,
}

impl FilePlace {
    pub fn to_read(descriptor: i64, offset: u64, len: usize) -> Result<Self> {
        let place = Self::of_descriptor(descriptor, offset)?;
        place.check_reading(len).map_err(|error| place.failure(0, error))?;
        Ok(place)
    }

    pub fn to_write(descriptor: i64, offset: u64, len: usize) -> Result<Self> {
        Self::of_descriptor(descriptor, offset)?.ready_to_write(len)
    }

    /// It creates the file if it must.
    pub(super) fn to_write_at(path: &Path, offset: u64, len: usize) -> Result<Self> {
        let open = || {
            path.exists().then(|| Version::at(path)).transpose()?;
            File::options().write(true).create(true).truncate(false).open(path).map(Box::new)
        };
        let name = path.to_owned();
        Self::new(open(), offset, move || name.clone())?.ready_to_write(len)
    }

    fn of_descriptor(descriptor: i64, offset: u64) -> Result<Self> {
        Self::new(os::file::borrow(descriptor), offset, move || os::file::name_of(descriptor))
    }

    fn new(
        file: io::Result<impl Deref<Target = File> + Sync + 'static>,
        offset: u64,
        name: impl Fn() -> PathBuf + Sync + 'static,
    ) -> Result<Self> {
        let examined = file.and_then(|file| Ok((os::file::alignment(&file)?, os::file::appends(&file)?, file)));
        let (alignment, appends, file) = examined.map_err(|error| file_error(&name(), offset, error))?;
        Ok(Self { file: Box::new(file), offset, name: Box::new(name), alignment, appends })
    }

    fn ready_to_write(self, len: usize) -> Result<Self> {
        self.check_writing(len).map_err(|error| self.failure(0, format_args!("cannot write {len} bytes: {error}")))?;
        Ok(self)
    }

    fn check_reading(&self, len: usize) -> io::Result<()> {
        let (is_readable, _) = os::file::rights(&self.file)?;
        require(is_readable || len == 0, "it is not open for reading")?;
        self.check_alignment(len)
    }

    fn check_writing(&self, len: usize) -> io::Result<()> {
        if len == 0 {
            return Ok(());
        }
        let (_, is_writable) = os::file::rights(&self.file)?;
        require(is_writable, "it is not open for writing")?;
        require(i64::try_from(self.at(len)).is_ok(), "no file is that long")?;
        self.check_alignment(len)?;
        if self.appends {
            let end = self.file.metadata()?.len();
            require(
                end == self.offset,
                format_args!("it is open for appending, so the offset must be its end, {end}"),
            )?;
        }
        os::file::make_room(&self.file, self.offset..self.at(len))
    }

    fn check_alignment(&self, len: usize) -> io::Result<()> {
        let unit = self.alignment;
        require(
            len == 0 || (self.offset.is_multiple_of(unit as u64) && len.is_multiple_of(unit)),
            format_args!("it is open with O_DIRECT, so the offset and the size must be multiples of {unit}"),
        )
    }

    fn at(&self, distance: usize) -> u64 {
        self.offset.saturating_add(distance as u64)
    }

    fn failure(&self, distance: usize, reason: impl Display) -> Error {
        file_error(&(self.name)(), self.at(distance), reason)
    }

    /// Memory for the bytes to pass through, if the file cannot take them where they lie.
    fn detour_for(&self, bytes: &[u8]) -> io::Result<Option<MmapMut>> {
        let is_aligned = bytes.as_ptr().addr().is_multiple_of(self.alignment);
        (!is_aligned).then(|| MmapMut::map_anon(bytes.len())).transpose()
    }

    /// Fills at most a slot's worth.
    pub(super) fn read(&self, distance: usize, buffer: &mut [u8]) -> Result<()> {
        let read = |buffer: &mut [u8]| os::file::read_at(&self.file, buffer, self.at(distance));
        let outcome = self.detour_for(buffer).and_then(|detour| match detour {
            Some(mut detour) => read(&mut detour).map(|()| buffer.copy_from_slice(&detour)),
            None => read(buffer),
        });
        let (wanted, end) = (buffer.len(), self.at(buffer.len().saturating_add(distance)));
        outcome.map_err(|error| match self.file.metadata() {
            Ok(file) if file.is_file() && file.len() < end => {
                self.failure(distance, format_args!("{wanted} bytes are wanted, but it ends at {}", file.len()))
            }
            _ => self.failure(distance, format_args!("cannot read {wanted} bytes: {error}")),
        })
    }

    pub fn write(&self, distance: usize, bytes: &[u8]) -> Result<()> {
        chunks(distance..distance + bytes.len()).zip(bytes.chunks(SLOT_SIZE)).try_for_each(|(chunk, part)| {
            let failure = |error| self.failure(chunk.start, format_args!("cannot write {} bytes: {error}", part.len()));
            self.write_part(self.at(chunk.start), part).map_err(failure)
        })
    }

    fn write_part(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut detour = self.detour_for(bytes)?;
        detour.iter_mut().for_each(|detour| detour.copy_from_slice(bytes));
        os::file::write_at(&self.file, detour.as_deref().unwrap_or(bytes), offset)?;
        let is_in_place = !self.appends || self.file.metadata()?.len() == offset + bytes.len() as u64;
        require(is_in_place, "it is open for appending, and something else has changed its length meanwhile")
    }
}

fn require(holds: bool, otherwise: impl Display) -> io::Result<()> {
    if holds { Ok(()) } else { Err(io::Error::other(otherwise.to_string())) }
}
