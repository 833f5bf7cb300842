//! The driver's result codes.

use cudarc::driver::sys::CUresult;

use crate::error::{Error, ErrorKind};

/// A `CUresult`. It is an integer and not an enum because a newer driver may return any number.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Code(pub u32);

impl Code {
    pub const SUCCESS: Self = Self(CUresult::CUDA_SUCCESS as u32);
    pub const INVALID_VALUE: Self = Self(CUresult::CUDA_ERROR_INVALID_VALUE as u32);
    pub const OUT_OF_MEMORY: Self = Self(CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32);
    pub const DEINITIALIZED: Self = Self(CUresult::CUDA_ERROR_DEINITIALIZED as u32);
    pub const INVALID_CONTEXT: Self = Self(CUresult::CUDA_ERROR_INVALID_CONTEXT as u32);
    pub const INVALID_HANDLE: Self = Self(CUresult::CUDA_ERROR_INVALID_HANDLE as u32);
    pub const OPERATING_SYSTEM: Self = Self(CUresult::CUDA_ERROR_OPERATING_SYSTEM as u32);
    pub const NOT_FOUND: Self = Self(CUresult::CUDA_ERROR_NOT_FOUND as u32);
    pub const NOT_READY: Self = Self(CUresult::CUDA_ERROR_NOT_READY as u32);
    pub const NOT_SUPPORTED: Self = Self(CUresult::CUDA_ERROR_NOT_SUPPORTED as u32);
    pub const CAPTURE_UNSUPPORTED: Self = Self(CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED as u32);
    pub const UNKNOWN: Self = Self(CUresult::CUDA_ERROR_UNKNOWN as u32);

    #[inline]
    pub fn succeeded(self) -> bool {
        self == Self::SUCCESS
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{call} failed with driver code {}", code.0)]
pub struct DriverError {
    pub call: &'static str,
    pub code: Code,
}

pub type DriverResult<T = ()> = Result<T, DriverError>;

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        ErrorKind::Driver.because(error.to_string())
    }
}

/// For a call whose failure would leave something half done, so that one failure is not taken as final.
pub fn twice<T, E>(mut call: impl FnMut() -> Result<T, E>) -> Result<T, E> {
    call().or_else(|_| call())
}
