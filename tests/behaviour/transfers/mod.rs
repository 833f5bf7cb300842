//! Bytes reach the device whole by every path, and a bad file is an error.
#![allow(unsafe_code)]

mod copying;
mod files;
mod locking;

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use vramp::driver::{Context, HostBytes};
use vramp::error::Result;
use vramp::os::file::write_at;
use vramp::os::memory::page_size;
use vramp::transfer::Source;

use crate::support::*;

const FILE_PIECE: usize = 64 * MIB;

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::fill(&mut bytes);
    bytes
}

/// A file that is empty up to `offset`, and holds `bytes` from there.
struct Sample {
    path: TemporaryFile,
    offset: usize,
    bytes: Vec<u8>,
}

impl Sample {
    fn new(offset: usize, len: usize) -> Self {
        let sample = Self { path: TemporaryFile::new(), offset, bytes: noise(len) };
        let file = File::create(&sample.path).unwrap();
        write_at(&file, &sample.bytes, offset as u64).unwrap();
        // A change within one tick of the file system's clock would not show.
        file.set_modified(SystemTime::now() - Duration::from_secs(60)).unwrap();
        sample
    }

    fn across_two_pieces() -> Self {
        Self::new(FILE_PIECE - 3 * MIB - 5, 8 * MIB)
    }

    fn source(&self, gpu: &Gpu) -> Source {
        gpu.copies.transfers().file(&self.path, self.offset as u64, self.bytes.len()).unwrap()
    }

    fn writer(&self) -> File {
        File::options().write(true).open(&self.path).unwrap()
    }

    #[cfg(target_os = "linux")]
    fn descriptors_and_mappings(&self) -> [usize; 2] {
        let links = fs::read_dir("/proc/self/fd").unwrap().filter_map(|link| fs::read_link(link.ok()?.path()).ok());
        let mappings = fs::read_to_string("/proc/self/maps").unwrap();
        let name = self.path.file_name().unwrap().to_str().unwrap();
        [links.filter(|target| target.ends_with(name)).count(), mappings.matches(name).count()]
    }

    #[track_caller]
    fn assert_blamed<T>(&self, outcome: Result<T>, offset: usize, reason: &str) {
        let error = outcome.err().unwrap();
        let place = format!("{}, at offset {offset}", self.path.display());
        assert!(error.kind == ErrorKind::File && error.message.contains(&place), "{error}");
        assert!(error.message.contains(reason), "{error}");
    }
}

fn host_bytes(bytes: &'static [u8]) -> HostBytes {
    // SAFETY: the bytes are shared and last for ever.
    unsafe { HostBytes::new(bytes.as_ptr(), bytes.len()) }
}

/// Starts 100 bytes before the edge of a page, as memory from malloc might.
fn unaligned_noise(len: usize) -> &'static [u8] {
    let bytes = for_ever(noise(len + 2 * page_size()));
    &bytes[bytes.as_ptr().align_offset(page_size()) + page_size() - 100..][..len]
}

impl Gpu {
    fn context(&self) -> Context {
        self.cuda.current_context().unwrap()
    }

    fn memory(&self, bytes: &'static [u8]) -> Source {
        self.copies.transfers().memory(host_bytes(bytes))
    }

    fn try_send(&self, source: &Source, stream: Stream, repeated: bool) -> Result<usize> {
        let address = self.cuda.alloc(source.len().max(1)).unwrap();
        self.copies.transfers().upload(self.context(), stream, address, source, repeated).map(|()| address)
    }

    #[track_caller]
    fn assert_holds(&self, address: usize, expected: &[u8], stream: Stream) {
        let mut found = vec![0; expected.len()];
        self.cuda.finish(stream).unwrap();
        self.cuda.download(address, &mut found).unwrap();
        assert!(found == expected, "byte {:?} differs", found.iter().zip(expected).position(|(a, b)| a != b));
    }

    #[track_caller]
    fn assert_arrives(&self, source: &Source, expected: &[u8], repeated: bool) {
        self.assert_holds(self.try_send(source, self.stream, repeated).unwrap(), expected, self.stream);
    }
}
