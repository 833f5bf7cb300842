//! Which driver the process gets.

use super::table::{Table, call};
use super::{Backend, Code, Driver};
use crate::error::{ErrorKind, Result};
use crate::os::{self, CUDA_LIBRARY, HIP_LIBRARIES, Library};
use crate::settings::{DRIVER, DriverChoice, Settings};

fn open_hip() -> Result<Library, libloading::Error> {
    let (newest, older) = HIP_LIBRARIES.split_first().expect("there are names");
    loaded_hip()
        .map_or_else(|| Library::open(newest), Ok)
        .or_else(|error| older.iter().find_map(|name| Library::open(name).ok()).ok_or(error))
}

fn loaded_hip() -> Option<Library> {
    os::loaded::named(&[os::HIP_STEM]).into_iter().find_map(Library::already_loaded)
}

/// It is read afresh each time, since the Python package may set it after vramp was preloaded.
pub fn chosen() -> DriverChoice {
    Settings::with_only(&DRIVER).map(|settings| settings.driver).unwrap_or_default()
}

impl Backend {
    pub fn is_allowed_by(self, choice: &DriverChoice) -> bool {
        !matches!((self, choice), (Self::Cuda, DriverChoice::Hip) | (Self::Hip, DriverChoice::Cuda))
    }
}

impl Driver {
    /// Loads the driver without initialising it.
    pub fn open(choice: &DriverChoice) -> Result<Self> {
        let any = || Library::open(CUDA_LIBRARY).or_else(|error| open_hip().or(Err(error)));
        let (opened, name) = match choice {
            DriverChoice::Any => (Library::already_loaded(CUDA_LIBRARY).or_else(loaded_hip).map_or_else(any, Ok), None),
            DriverChoice::Cuda => (Library::open(CUDA_LIBRARY), Some("cuda".into())),
            DriverChoice::Hip => (open_hip(), Some("hip".into())),
            DriverChoice::Library(path) => (Library::open(path), Some(path.to_string_lossy())),
        };
        opened.map_err(|error| error.to_string()).and_then(Self::of).map_err(|why| {
            ErrorKind::NoDriver.because(match name {
                None => format!("neither the CUDA driver nor HIP can be loaded: {why}"),
                Some(name) => format!("{}={name} cannot be used: {why}", DRIVER.variable),
            })
        })
    }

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
