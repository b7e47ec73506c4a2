//! A budget as people type it.

use std::str::FromStr;

use gpu_tensor::ByteSize;

use crate::error::{Error, Result};

/// A size, such as `512MiB`, `2 GB` or `1.5g`, or a share of what there is, such as `80%`.
///
/// ```
/// # use gpu_tensor::ByteSize;
/// # use gpu_train::formats::Budget;
/// assert_eq!("80%".parse::<Budget>()?.of(ByteSize(1000)), ByteSize(800));
/// assert_eq!("2 GB".parse::<Budget>()?, Budget::Size(ByteSize(2_000_000_000)));
/// # Ok::<(), gpu_train::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Budget {
    /// So many bytes.
    Size(ByteSize),
    /// So many hundredths: above 0, and at most 100.
    Percent(f64),
}

impl Budget {
    /// The bytes that this stands for, where `whole` is all that there is.
    pub fn of(self, whole: ByteSize) -> ByteSize {
        match self {
            Self::Size(size) => size,
            Self::Percent(percent) => ByteSize((whole.0 as f64 * percent / 100.0) as usize),
        }
    }
}

impl FromStr for Budget {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some(number) = text.trim().strip_suffix('%') else {
            return text.parse().map(Self::Size).map_err(|error| Error::Usage(format!("{error}")));
        };
        match number.trim_end().parse() {
            Ok(percent) if percent > 0.0 && percent <= 100.0 => Ok(Self::Percent(percent)),
            _ => Err(Error::Usage(format!("{text:?} is not a share above 0% and up to 100%"))),
        }
    }
}
