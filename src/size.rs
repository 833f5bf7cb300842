//! Sizes as people type and read them. All units are binary.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, ErrorKind, Result};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

/// A bare number below this is more likely a forgotten unit than a count of bytes.
const SMALLEST_BARE_NUMBER: f64 = MIB as f64;
const LARGEST_SIZE: f64 = (1u64 << 60) as f64;
const LONGEST_TEXT: usize = 4096;

/// A number of bytes, or a share of a device's memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Size {
    Bytes(usize),
    Percent(f64),
}

impl Size {
    pub fn of(self, whole: usize) -> usize {
        match self {
            Size::Bytes(bytes) => bytes,
            Size::Percent(percent) => round_up(whole as f64 * percent / 100.0),
        }
    }
}

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let refuse = |why: &str| ErrorKind::InvalidArgument.because(format!("{text:?} {why}"));
        let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
        let value: f64 = number.parse().map_err(|_| refuse("is not a size; write it like 8G or 512M"))?;
        let shift = match unit.trim_start().to_ascii_lowercase().as_str() {
            "%" if value <= 100.0 => return Ok(Size::Percent(value)),
            "%" => return Err(refuse("is more than 100%")),
            "" if value != 0.0 && value < SMALLEST_BARE_NUMBER => {
                let unit = if value < 256.0 { 'G' } else { 'M' };
                return Err(refuse(&format!("would mean {number} bytes; did you mean {number}{unit}?")));
            }
            "" | "b" => 0,
            "k" | "kb" | "ki" | "kib" => 10,
            "m" | "mb" | "mi" | "mib" => 20,
            "g" | "gb" | "gi" | "gib" => 30,
            "t" | "tb" | "ti" | "tib" => 40,
            _ => return Err(refuse("has an unknown unit; use K, M, G or T")),
        };
        let bytes = value * (1u64 << shift) as f64;
        if bytes > LARGEST_SIZE {
            return Err(refuse("is too large"));
        }
        Ok(Size::Bytes(round_up(bytes)))
    }
}

/// Rounds up, so that a tiny size never turns into the zero that means "no limit".
#[expect(clippy::cast_possible_truncation, reason = "callers keep the value within LARGEST_SIZE")]
fn round_up(bytes: f64) -> usize {
    bytes.ceil() as usize
}

/// One size for every device (`8G`), sizes for named devices (`0=8G,1=20G`), or both (`8G,1=20G`).
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeviceSizes {
    every: Option<Size>,
    named: Vec<(usize, Size)>,
}

impl DeviceSizes {
    pub fn for_device(&self, ordinal: usize) -> Option<Size> {
        self.named.iter().find(|(device, _)| *device == ordinal).map(|(_, size)| *size).or(self.every)
    }
}

impl FromStr for DeviceSizes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = |why: String| ErrorKind::InvalidArgument.because(why);
        if text.len() > LONGEST_TEXT {
            return Err(refuse(format!("a list of sizes may be {LONGEST_TEXT} bytes long at most")));
        }
        let mut sizes = Self::default();
        for item in text.split(',') {
            match item.split_once('=') {
                Some((device, size)) => {
                    let device =
                        device.trim().parse().map_err(|_| refuse(format!("{device:?} is not a device number")))?;
                    if sizes.named.iter().any(|(named, _)| *named == device) {
                        return Err(refuse(format!("{text:?} names device {device} twice")));
                    }
                    sizes.named.push((device, size.parse()?));
                }
                None if sizes.every.is_some() => {
                    return Err(refuse(format!("{text:?} has two sizes; name their devices, as in 0=8G,1=20G")));
                }
                None => sizes.every = Some(item.parse()?),
            }
        }
        Ok(sizes)
    }
}

/// Displays a byte count in the largest unit that suits it.
pub struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")].into_iter().find(|(unit, _)| self.0 >= *unit) {
            Some((unit, name)) if self.0.is_multiple_of(unit) => write!(f, "{} {name}", self.0 / unit),
            Some((unit, name)) => write!(f, "{:.2} {name}", self.0 as f64 / unit as f64),
            None => write!(f, "{} bytes", self.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        let cases = [
            ("8G", 8 * GIB),
            ("8GiB", 8 * GIB),
            (" 8 gb ", 8 * GIB),
            ("7.5G", 7680 * MIB),
            ("512m", 512 * MIB),
            ("80%", 8 * GIB),
            ("1073741824", GIB),
            ("10b", 10),
            ("0", 0),
        ];
        for (text, bytes) in cases {
            assert_eq!(text.parse::<Size>().unwrap().of(10 * GIB), bytes, "{text}");
        }
    }

    #[test]
    fn a_tiny_bare_number_gets_a_hint() {
        assert!("10".parse::<Size>().unwrap_err().message.contains("10G"));
        assert!("8192".parse::<Size>().unwrap_err().message.contains("8192M"));
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", "G", "-1G", "8X", "1.2.3G", "101%", "1e9", "nan", "99999999999T", "8G,9G", "7,5G", "a=1G"] {
            assert_eq!(text.parse::<DeviceSizes>().unwrap_err().kind, ErrorKind::InvalidArgument, "{text}");
        }
        assert!("0=1G,0=2G".parse::<DeviceSizes>().is_err());
    }

    #[test]
    fn a_named_device_overrides_the_common_size() {
        let sizes: DeviceSizes = "8G, 1=20G".parse().unwrap();
        assert_eq!(sizes.for_device(0), Some(Size::Bytes(8 * GIB)));
        assert_eq!(sizes.for_device(1), Some(Size::Bytes(20 * GIB)));
        assert_eq!("1=20G".parse::<DeviceSizes>().unwrap().for_device(0), None);
    }

    #[test]
    fn byte_counts_read_well() {
        assert_eq!([5, 2 * MIB, 1536 * MIB].map(|n| Bytes(n).to_string()), ["5 bytes", "2 MiB", "1.50 GiB"]);
    }
}
