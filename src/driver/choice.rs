//! Which driver the process gets.

use std::fmt::Display;
use std::path::PathBuf;

use super::table::{Table, call};
use super::{Code, Driver};
use crate::error::{ErrorKind, Result};
use crate::os::{self, CUDA_LIBRARY, HIP_LIBRARIES, Library};

pub const DRIVER_VARIABLE: &str = "VRAMP_DRIVER";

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

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Choice {
    Any,
    Only(Backend),
    Path(PathBuf),
}

fn open_hip() -> Result<Library, libloading::Error> {
    let (newest, older) = HIP_LIBRARIES.split_first().expect("there are names");
    loaded_hip()
        .map_or_else(|| Library::open(newest), Ok)
        .or_else(|error| older.iter().find_map(|name| Library::open(name).ok()).ok_or(error))
}

fn loaded_hip() -> Option<Library> {
    os::loaded::named(&[os::HIP_STEM]).into_iter().find_map(Library::already_loaded)
}

impl Choice {
    pub fn from_environment() -> Self {
        match std::env::var_os(DRIVER_VARIABLE).filter(|chosen| !chosen.is_empty()) {
            None => Self::Any,
            Some(name) if name == "cuda" => Self::Only(Backend::Cuda),
            Some(name) if name == "hip" => Self::Only(Backend::Hip),
            Some(path) => Self::Path(std::path::absolute(&path).unwrap_or(path.into())),
        }
    }

    pub fn allows(&self, backend: Backend) -> bool {
        !matches!(self, Self::Only(only) if *only != backend)
    }

    /// Loads the driver without initialising it.
    pub fn open(&self) -> Result<Driver> {
        let opened = match self {
            Self::Only(Backend::Cuda) => Library::open(CUDA_LIBRARY),
            Self::Only(Backend::Hip) => open_hip(),
            Self::Path(path) => Library::open(path),
            Self::Any => Library::already_loaded(CUDA_LIBRARY).or_else(loaded_hip).map_or_else(
                || Library::open(CUDA_LIBRARY).or_else(|error| open_hip().or(Err(error))),
                Ok,
            ),
        };
        opened.map_err(|error| error.to_string()).and_then(Driver::of).map_err(|why| {
            ErrorKind::NoDriver.because(match self {
                Self::Any => format!("neither the CUDA driver nor HIP can be loaded: {why}"),
                Self::Only(backend) => format!("{DRIVER_VARIABLE} names {backend}, which cannot be used: {why}"),
                Self::Path(path) => format!("{DRIVER_VARIABLE}={} cannot be used: {why}", path.display()),
            })
        })
    }
}

impl Driver {
    pub fn of(library: Library) -> Result<Self, String> {
        let with = |library, backend| Self { table: Table::resolve(library, backend), backend, library };
        match ["hipMalloc", "hipGetDevicePropertiesR0600", "cuInit"].map(|name| library.address_of(name).is_some()) {
            [true, true, _] => Ok(with(library, Backend::Hip)),
            [true, false, _] => Err("HIP before version 6 lays out its structs differently".into()),
            [false, _, false] => Err("it is neither a CUDA driver nor a HIP runtime".into()),
            [false, ..] => {
                // `nvcuda.dll` may be only a loader.
                let front = with(library, Backend::Cuda);
                let real = library.behind(|| front.allocator_handed_out());
                let exporter = real.filter(|real| real.address_of("cuMemAlloc_v2") == front.allocator_handed_out());
                Ok(exporter.map_or(front, |real| with(real, Backend::Cuda)))
            }
        }
    }

    /// The `cuMemAlloc` that libcudart would call. A loader gives another library's.
    pub fn allocator_handed_out(&self) -> Option<usize> {
        let mut address = 0;
        // SAFETY: it may be called before `cuInit`, and the output is a live local.
        unsafe { call!(self.table.find, c"cuMemAlloc".as_ptr(), &mut address, 3020, 0) }.ok()?;
        (address != 0).then_some(address)
    }

    /// Whether the program has initialised CUDA. At exit the driver may have shut down again.
    pub fn was_started(&self) -> bool {
        !self.is_hip() && self.device_count().map_or_else(|error| error.code == Code::DEINITIALIZED, |_| true)
    }
}
