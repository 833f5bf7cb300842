//! Sizes as people type and read them. All units are binary.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, ErrorKind, Result};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

/// A bare number below this is more likely a forgotten unit than a count of bytes.
pub(crate) const SMALLEST_BARE_NUMBER: usize = MIB;
const LARGEST_SIZE: f64 = (1u64 << 60) as f64;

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
        if entries(text)?.len() > 1 || text.contains('=') {
            return Err(refuse("is a list, and one size is wanted here"));
        }
        if text.strip_prefix(['-', '−']).is_some_and(|rest| leading_number(rest).is_some()) {
            return Err(refuse("is negative; write it like 8G or 512M"));
        }
        let (value, unit) = leading_number(text).ok_or_else(|| refuse("is not a size; write it like 8G or 512M"))?;
        let unit = unit.trim_start().to_ascii_lowercase();
        let shift = match unit.strip_suffix("ytes").or(unit.strip_suffix("yte")).unwrap_or(&unit) {
            "%" if value <= 100.0 => return Ok(Size::Percent(value)),
            "%" => return Err(refuse("is more than 100%")),
            "" if value != 0.0 && value < SMALLEST_BARE_NUMBER as f64 => {
                return Err(refuse(&advice_on_bare_number(value, text.contains('.'))));
            }
            "" | "b" => 0,
            "k" | "kb" | "ki" | "kib" | "kilob" => 10,
            "m" | "mb" | "mi" | "mib" | "megab" => 20,
            "g" | "gb" | "gi" | "gib" | "gigab" => 30,
            "t" | "tb" | "ti" | "tib" | "terab" => 40,
            _ if unit.starts_with(|c: char| c.is_ascii_digit()) => return Err(refuse("has a space inside a number")),
            _ => return Err(refuse("has an unknown unit; use K, M, G or T")),
        };
        let bytes = value * (1u64 << shift) as f64;
        if bytes > LARGEST_SIZE {
            return Err(refuse("is too large"));
        }
        Ok(Size::Bytes(round_up(bytes)))
    }
}

/// A number such as `7.5`, `8_000` or `8e9`, and what follows it.
fn leading_number(text: &str) -> Option<(f64, &str)> {
    let digits = |text: &str| text.find(|c: char| !c.is_ascii_digit() && c != '.' && c != '_').unwrap_or(text.len());
    let text = text.strip_prefix('+').unwrap_or(text);
    let mut rest = &text[digits(text)..];
    let exponent = rest.strip_prefix(['e', 'E']).map(|signed| signed.strip_prefix(['+', '-']).unwrap_or(signed));
    if let Some(exponent) = exponent.filter(|exponent| digits(exponent) > 0) {
        rest = &exponent[digits(exponent)..];
    }
    Some((text[..text.len() - rest.len()].replace('_', "").parse().ok()?, rest))
}

/// It offers every reading that is likely, since one guess could lead to a size that was not meant.
fn advice_on_bare_number(value: f64, has_point: bool) -> String {
    if value < 1.0 || (value == 1.0 && has_point) {
        // Rounded, since 0.57 times 100 is not quite 57.
        let percent = (value * 1e8).round() / 1e6;
        format!("has no unit; for a share write {percent}%, and for a size add K, M, G or T")
    } else if value <= 100.0 {
        format!("would mean {value} bytes; did you mean {value}G? If not, write {value}M or {value}%")
    } else if value < 256.0 {
        format!("would mean {value} bytes; did you mean {value}M or {value}G?")
    } else {
        format!("would mean {value} bytes; did you mean {value}M? If not, write {value}K or {value}B")
    }
}

/// Splits a list at its commas, and refuses one that may be part of a number, as in `8,5G` and `8,000M`.
pub(crate) fn entries(list: &str) -> Result<Vec<&str>> {
    let entries: Vec<_> = list.split(',').collect();
    for pair in entries.windows(2) {
        let (before, after) = (pair[0].rsplit('=').next().unwrap_or_default().trim_start(), pair[1].trim_end());
        let digits_after = after.bytes().take_while(u8::is_ascii_digit).count();
        let is_unfinished = before.parse().is_ok_and(|number: usize| number < SMALLEST_BARE_NUMBER);
        // In `0,1=2G` and `0,1,2=2G` the numbers are devices.
        let is_device = after.contains('=') || (digits_after == after.len() && list.contains('='));
        if is_unfinished && digits_after > 0 && !is_device {
            let advice = match digits_after {
                3 => "leave out those between thousands, and write a fraction with a point".into(),
                _ => format!("for a fraction write {before}.{after}, and in a list give each size its unit"),
            };
            return Err(ErrorKind::InvalidArgument.because(format!("{list:?} has a comma inside a number; {advice}")));
        }
    }
    Ok(entries)
}

/// Rounds up, so that a tiny size never turns into the zero that means "no limit".
#[expect(clippy::cast_possible_truncation, reason = "callers keep the value within LARGEST_SIZE")]
fn round_up(bytes: f64) -> usize {
    bytes.ceil() as usize
}

/// Displays a byte count in the largest unit that suits it.
pub struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units =
            [(GIB << 30, "EiB"), (GIB << 20, "PiB"), (GIB << 10, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")];
        match units.into_iter().find(|(unit, _)| self.0 >= *unit) {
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
            ("8e9", 8_000_000_000),
            ("1.5E+3M", 1500 * MIB),
            ("8_000M", 8000 * MIB),
            ("+.5G", 512 * MIB),
            ("2\u{a0}Gigabytes", 2 * GIB),
            ("10 bytes", 10),
        ];
        for (text, bytes) in cases {
            assert_eq!(text.parse::<Size>().unwrap().of(10 * GIB), bytes, "{text}");
        }
    }

    #[test]
    fn a_refusal_names_the_cause() {
        let cases = [
            ("10", "10G"),
            ("80", "80%"),
            ("128", "128M"),
            ("8192", "8192M"),
            ("0.57", "write 57%"),
            ("1.0", "write 100%"),
            ("8,5G", "write 8.5G"),
            ("8,000M", "between thousands"),
            ("8,589,934,592", "between thousands"),
            ("8 000M", "a space"),
            ("8G,9G", "one size"),
            ("-1", "negative"),
            ("8X", "unknown unit"),
            ("8E", "unknown unit"),
            ("101%", "more than 100%"),
            ("99999999999T", "too large"),
            ("1e999", "too large"),
        ];
        let nonsense = ["", "G", "1.2.3G", "nan", "_", "1e1.5"].map(|text| (text, "not a size"));
        for (text, cause) in cases.into_iter().chain(nonsense) {
            let error = text.parse::<Size>().unwrap_err();
            assert!(error.kind == ErrorKind::InvalidArgument && error.message.contains(cause), "{text}: {error}");
        }
    }

    #[test]
    fn byte_counts_read_well() {
        let texts = [5, 2 * MIB, 1536 * MIB, 2048 * GIB, usize::MAX].map(|n| Bytes(n).to_string());
        assert_eq!(texts, ["5 bytes", "2 MiB", "1.50 GiB", "2 TiB", "16.00 EiB"]);
    }
}
