//! Sizes that can differ from device to device.

use std::str::FromStr;

use super::text::refusal;
use crate::error::{Error, Result};
use crate::size::{self, Size};

const LONGEST_TEXT: usize = 4096;
/// What other programs put before a device's number, as in `cuda:0` and `gpu0`.
const DEVICE_PREFIXES: [&str; 4] = ["cuda", "hip", "gpu", "device"];
const RENUMBERING_VARIABLES: [&str; 3] = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];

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

    pub(super) fn names_devices(&self) -> bool {
        !self.named.is_empty()
    }

    /// Takes out the sizes for devices from `count` up. If there were any, it says what is wrong.
    pub(super) fn drop_absent(&mut self, count: usize) -> Option<String> {
        let absent = self.named.extract_if(.., |(device, _)| *device >= count);
        let absent = absent.map(|(device, _)| format!("device {device}")).reduce(|all, one| all + " or " + &one)?;
        let present = match count {
            0 => "none".into(),
            1 => "only device 0".into(),
            _ => format!("devices 0 to {}", count - 1),
        };
        let in_force =
            RENUMBERING_VARIABLES.iter().find_map(|name| Some(format!("{name}={}", std::env::var(name).ok()?)));
        let chooser = in_force.unwrap_or(RENUMBERING_VARIABLES[0].into());
        Some(format!(
            "there is no {absent}: this process has {present}. The devices that {chooser} leaves are numbered from 0"
        ))
    }
}

fn device_number(text: &str) -> Option<usize> {
    let text = text.trim().to_ascii_lowercase();
    let number = DEVICE_PREFIXES.iter().find_map(|prefix| text.strip_prefix(prefix));
    number.map_or(&*text, |number| number.trim_start_matches([':', ' '])).parse().ok()
}

/// `0,1=2G` is meant for both devices, but could be read as no cap for all except device 1.
fn refuse_shared_size(text: &str, entries: &[&str]) -> Result<()> {
    let is_device = |entry: &&str| device_number(entry).is_some_and(|number| number < size::SMALLEST_BARE_NUMBER);
    let Some(first) = entries.iter().position(is_device).filter(|_| text.contains('=')) else { return Ok(()) };
    let (devices, rest) = entries[first..].split_at(entries[first..].iter().copied().take_while(is_device).count());
    let example = rest.first().and_then(|entry| entry.split_once('=')).map(|(last, size)| {
        let each = devices.iter().chain([&last]).map(|device| format!("{}={}", device.trim(), size.trim()));
        format!(", as in {}", each.collect::<Vec<_>>().join(","))
    });
    let (number, example) = (devices[0].trim(), example.unwrap_or_default());
    Err(refusal(format!("in {text:?}, {number} could be a device or a size; give each device its own size{example}")))
}

impl FromStr for DeviceSizes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.len() > LONGEST_TEXT {
            return Err(refusal(format!("a list of sizes may be {LONGEST_TEXT} bytes long at most")));
        }
        let entries = size::entries(text.trim().trim_end_matches(','))?;
        refuse_shared_size(text, &entries)?;
        let mut sizes = Self::default();
        for entry in &entries {
            match entry.split_once('=') {
                _ if entry.trim().is_empty() && entries.len() > 1 => {
                    return Err(refusal(format!("{text:?} lacks a size, or has a comma too many")));
                }
                Some((_, rest)) if rest.contains('=') => {
                    return Err(refusal(format!("{text:?} needs a comma between one device's size and the next")));
                }
                Some((device, size)) => {
                    let unknown = || refusal(format!("{device:?} is not a device number; devices count from 0"));
                    let device = device_number(device).ok_or_else(unknown)?;
                    if sizes.named.iter().any(|(named, _)| *named == device) {
                        return Err(refusal(format!("{text:?} names device {device} twice")));
                    }
                    sizes.named.push((device, size.parse()?));
                }
                None if entry.contains(':') => {
                    return Err(refusal(format!("{entry:?} needs = between the device and its size")));
                }
                None => {
                    if sizes.every.replace(entry.parse()?).is_some() {
                        let each = entries.iter().enumerate().map(|(device, size)| format!("{device}={}", size.trim()));
                        let example =
                            (!text.contains('=')).then(|| format!(", as in {}", each.collect::<Vec<_>>().join(",")));
                        let example = example.unwrap_or_default();
                        return Err(refusal(format!("{text:?} has two sizes; name their devices{example}")));
                    }
                }
            }
        }
        Ok(sizes)
    }
}
