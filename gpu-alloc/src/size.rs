//! Byte counts as people write and read them.

use std::{fmt, str::FromStr};

/// A number of bytes that parses from, and prints as, text such as `512 MiB`.
///
/// `KiB`, `MiB`, `GiB` and `TiB`, and the bare letters `k`, `m`, `g` and `t`, are powers of 1024.
/// `KB`, `MB`, `GB` and `TB` are powers of 1000. Case does not matter.
///
/// ```
/// # use gpu_alloc::ByteSize;
/// assert_eq!("1.5g".parse(), Ok(ByteSize(3 << 29)));
/// assert_eq!(ByteSize(400_000_000).to_string(), "381.5 MiB");
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ByteSize(pub usize);

impl From<usize> for ByteSize {
    fn from(bytes: usize) -> Self {
        Self(bytes)
    }
}

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let (mut value, mut unit) = (self.0 as f64, 0);
        // Just under 1024, so that nothing rounds up to "1024.0".
        while value >= 1023.95 {
            value /= 1024.0;
            unit += 1;
        }
        let decimals = [0, 1, 1].get(unit).copied().unwrap_or(2);
        f.pad(&format!("{value:.decimals$} {}", UNITS[unit]))
    }
}

/// Text that is not a [`ByteSize`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a size: {reason} (write, for example, 512MiB, 1.5GiB, 2GB or 4096)")]
pub struct ParseSizeError {
    text: String,
    reason: &'static str,
}

impl FromStr for ByteSize {
    type Err = ParseSizeError;

    fn from_str(text: &str) -> Result<Self, ParseSizeError> {
        parse(text.trim()).map(Self).map_err(|reason| ParseSizeError { text: text.into(), reason })
    }
}

/// Works in integers, because a float would round sizes above 2^53.
fn parse(text: &str) -> Result<usize, &'static str> {
    const TOO_LARGE: &str = "it is too large";
    if text.starts_with('-') {
        return Err("it is negative");
    }
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number = &text[..text.len() - unit.len()];
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if (whole.is_empty() && fraction.is_empty()) || fraction.contains('.') {
        return Err("it does not start with a number");
    }
    let scale: u128 = match unit.trim_start().to_ascii_lowercase().as_str() {
        "" | "b" => 1,
        "k" | "ki" | "kib" => 1 << 10,
        "m" | "mi" | "mib" => 1 << 20,
        "g" | "gi" | "gib" => 1 << 30,
        "t" | "ti" | "tib" => 1 << 40,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        "tb" => 1_000_000_000_000,
        _ => return Err("its unit is unknown"),
    };
    if scale == 1 && fraction.bytes().any(|digit| digit != b'0') {
        return Err("it is not a whole number of bytes");
    }
    let part =
        fraction.bytes().rfold(0, |sum, digit| (sum + u128::from(digit - b'0') * scale) / 10);
    let whole: u64 = if whole.is_empty() { 0 } else { whole.parse().map_err(|_| TOO_LARGE)? };
    usize::try_from(u128::from(whole) * scale + part).map_err(|_| TOO_LARGE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_exactly() {
        for (text, bytes) in [
            ("4096", 4096),
            ("512MiB", 512 << 20),
            (" 2 GB ", 2_000_000_000),
            ("1.5g", 3 << 29),
            (".5k", 512),
            ("1.1KiB", 1126),
            ("0.001kb", 1),
            ("7.0", 7),
            ("18446744073709551615", usize::MAX),
        ] {
            assert_eq!(text.parse(), Ok(ByteSize(bytes)), "{text}");
        }
    }

    #[test]
    fn bad_sizes_say_what_is_wrong() {
        for (text, reason) in [
            ("", "number"),
            ("MiB", "number"),
            ("1.2.3g", "number"),
            ("-1g", "negative"),
            ("3 pages", "unit"),
            ("1e9", "unit"),
            ("1é", "unit"),
            ("1.5", "whole"),
            ("18446744073709551616", "too large"),
            ("99999999999t", "too large"),
        ] {
            let message = text.parse::<ByteSize>().unwrap_err().to_string();
            assert!(message.contains(reason), "{message}");
        }
    }

    #[test]
    fn sizes_print_in_the_nearest_unit() {
        for (bytes, text) in [
            (0, "0 B"),
            (1023, "1023 B"),
            (1024, "1.0 KiB"),
            ((1 << 20) - 1, "1.0 MiB"),
            (8110 << 20, "7.92 GiB"),
            (usize::MAX, "16.00 EiB"),
        ] {
            assert_eq!(ByteSize(bytes).to_string(), text);
        }
    }
}
