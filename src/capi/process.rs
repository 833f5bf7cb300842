//! Settings and statistics.

use std::ffi::{c_char, c_int};

use super::convert::{optional_text, read_sized, required, text, write_sized};
use super::errors::{guarded, vramp_error_t, without_driver};
use crate::driver::Ordinal;
use crate::error::ErrorKind;
use crate::runtime::{DeviceStats, Runtime};
use crate::size::Size;

/// Settings for `vramp_init`. Each is text as on the command line ("8G", "80%", "0=8G,1=20G"), or null for no change.
#[repr(C)]
pub struct vramp_settings_t {
    /// Set this to the size of the struct.
    pub struct_size: usize,
    /// The most device memory that the process may allocate. "0" removes the cap.
    pub max_vram: *const c_char,
    /// What is kept free on the device for other programs.
    pub headroom: *const c_char,
    /// The most host memory that vramp may lock or fill. "0" is the default, three quarters of what is available.
    pub max_host: *const c_char,
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn vramp_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Reads a size as people type it, such as "6G" or "512 MiB". All units are binary. It needs no GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_parse_size(size: *const c_char, bytes: *mut usize) -> vramp_error_t {
    without_driver(|| {
        // SAFETY: the pointers are valid or null.
        let (size, out) = unsafe { (text(size, "size")?, required(bytes, "bytes")?) };
        let Size::Bytes(count) = size.parse()? else {
            return Err(ErrorKind::InvalidArgument.because(format!("{size:?} is a share; write a size, such as 6G")));
        };
        out.write(count);
        Ok(())
    })
}

/// Checks that vramp is attached, and changes the settings given. `settings` may be null.
///
/// It may be repeated, and does not start CUDA. On Linux, loading the library has attached it already. On Windows the
/// first call to any function does, so make this one before the program allocates.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_init(settings: *const vramp_settings_t) -> vramp_error_t {
    guarded(|runtime| {
        if !settings.is_null() {
            // SAFETY: the pointers are valid or null, and zero is valid for every field.
            let [max_vram, headroom, max_host] = unsafe {
                let settings = read_sized(settings, "settings")?;
                [
                    optional_text(settings.max_vram, "max_vram")?,
                    optional_text(settings.headroom, "headroom")?,
                    optional_text(settings.max_host, "max_host")?,
                ]
            };
            let max_host = max_host.map(str::parse).transpose()?;
            runtime.configure(max_vram.map(str::parse).transpose()?, headroom.map(str::parse).transpose()?);
            max_host.into_iter().for_each(|limit| runtime.set_max_host(limit));
        }
        Ok(())
    })
}

/// Reads a device's figures. It never starts a device that the program has not used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vramp_stats(device: c_int, stats: *mut DeviceStats) -> vramp_error_t {
    // SAFETY: the pointer is valid or null.
    guarded(|runtime| unsafe { write_sized(stats, "stats", &runtime.stats(Ordinal(device))?) })
}

/// Returns all idle memory to the driver, on every device, after waiting for the frees that are still queued.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_trim() -> vramp_error_t {
    guarded(|runtime| {
        runtime.trim();
        Ok(())
    })
}

/// Gives all of vramp's device memory back, on every device. Queue no work from now until `vramp_wake`.
///
/// Weights that can be loaded again are dropped, and the rest is kept on the host. Meanwhile frees work, and whatever
/// needs memory fails. After a failure, some devices may be asleep; call it again, or wake them.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_sleep() -> vramp_error_t {
    guarded(Runtime::sleep)
}

/// Restores the memory at the same addresses. A device that has no room stays asleep, and the call can be repeated.
#[unsafe(no_mangle)]
pub extern "C" fn vramp_wake() -> vramp_error_t {
    guarded(Runtime::wake)
}
