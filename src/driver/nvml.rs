//! NVML, the library behind `nvidia-smi`, as far as it tells a program how much memory a card has.

use std::ffi::CStr;

use super::table::{Entry, invoke};
use super::{Code, Driver, Ordinal};
use crate::os::Library;

/// An `nvmlDevice_t`. NVML lists every card, in an order of its own.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Card(usize);

/// An `nvmlMemory_t`.
#[repr(C)]
pub struct Memory {
    pub total: usize,
    pub free: usize,
    pub used: usize,
}

/// An `nvmlMemory_v2_t`, whose total has a third part.
#[repr(C)]
pub struct MemoryV2 {
    version: u32,
    pub total: usize,
    pub reserved: usize,
    pub free: usize,
    pub used: usize,
}

/// Its calls give zero for success, as the driver's do.
pub struct Nvml {
    pub memory: Entry<unsafe extern "C" fn(Card, *mut Memory) -> Code>,
    pub memory_v2: Entry<unsafe extern "C" fn(Card, *mut MemoryV2) -> Code>,
    index: Entry<unsafe extern "C" fn(Card, *mut u32) -> Code>,
    uuid: Entry<unsafe extern "C" fn(Card, *mut [u8; 96], u32) -> Code>,
}

impl Nvml {
    pub fn of(library: Library) -> Option<Self> {
        let nvml = Self {
            memory: Entry::resolve(library, "nvmlDeviceGetMemoryInfo", None),
            memory_v2: Entry::resolve(library, "nvmlDeviceGetMemoryInfo_v2", None),
            index: Entry::resolve(library, "nvmlDeviceGetIndex", None),
            uuid: Entry::resolve(library, "nvmlDeviceGetUUID", None),
        };
        (nvml.memory.function().is_some() || nvml.memory_v2.function().is_some()).then_some(nvml)
    }

    /// The number that CUDA has for a card, or will have, or `None` if it is hidden from the process.
    /// Servers ask before they fork, so CUDA must not be started for the answer.
    pub fn ordinal(&self, card: Card, driver: Option<&Driver>) -> Option<Ordinal> {
        let (mut index, mut uuid) = (0, [0; 96]);
        // SAFETY: the outputs are live locals of those sizes. After a failure they keep their zeros.
        let _ = unsafe { (invoke!(self.index, card, &mut index), invoke!(self.uuid, card, &mut uuid, 96)) };
        let uuid = CStr::from_bytes_until_nul(&uuid).unwrap_or_default().to_string_lossy();
        let digits = uuid.split('-').skip(1).collect::<String>();
        let known = driver.zip(u128::from_str_radix(&digits, 16).ok()).and_then(|(driver, number)| {
            driver.devices().find(|device| driver.uuid(*device) == Ok(number.to_be_bytes()))
        });
        let is_card =
            |name: &str| name.parse().map_or(name.contains('-') && uuid.starts_with(name), |n: u32| n == index);
        known.or_else(|| match std::env::var("CUDA_VISIBLE_DEVICES") {
            Ok(list) => (0..).zip(list.split(',')).find(|(_, name)| is_card(name.trim())).map(|(at, _)| Ordinal(at)),
            Err(_) => Some(Ordinal(index.cast_signed())),
        })
    }
}
