//! A workload with a value for each of its keys.

use std::collections::BTreeMap;
use std::fmt;

use gpu_tensor::Device;
use gpu_train::{Error, Result};

use crate::workloads::{ALL, Definition, Workload};

/// A key that a workload takes, with its value.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Key {
    /// A count of 1 or more.
    Size(&'static str, usize),
    /// A count, or 0 for none, which is the default.
    Optional(&'static str),
    /// 0 or 1, and 0 by default.
    Switch(&'static str),
    /// Counts with commas between them.
    Sizes(&'static str, &'static [usize]),
}

impl Key {
    fn name(self) -> &'static str {
        let (Self::Size(name, _)
        | Self::Optional(name)
        | Self::Switch(name)
        | Self::Sizes(name, _)) = self;
        name
    }

    fn default(self) -> Vec<usize> {
        match self {
            Self::Size(_, size) => vec![size],
            Self::Optional(_) | Self::Switch(_) => vec![0],
            Self::Sizes(_, sizes) => sizes.to_vec(),
        }
    }

    fn parse(self, text: &str) -> Result<Vec<usize>> {
        // The limit keeps a workload's own arithmetic on its sizes from overflowing.
        let size = |text: &str| text.parse().ok().filter(|size| (1..=1 << 30).contains(size));
        let (values, expected) = match self {
            Self::Size(..) => (size(text).map(|size| vec![size]), "a number from 1 to 2^30"),
            Self::Optional(_) => (
                size(text).or((text == "0").then_some(0)).map(|size| vec![size]),
                "a number from 0 to 2^30",
            ),
            Self::Switch(_) => {
                (["0", "1"].iter().position(|&digit| digit == text).map(|on| vec![on]), "0 or 1")
            }
            Self::Sizes(..) => {
                (text.split(',').map(size).collect(), "numbers from 1 to 2^30, with commas")
            }
        };
        values
            .ok_or_else(|| Error::Usage(format!("{} takes {expected}, not {text:?}", self.name())))
    }
}

/// A workload with a value for each of its keys. It prints as it parses.
#[derive(Clone)]
pub struct Case {
    pub(crate) definition: &'static Definition,
    values: BTreeMap<&'static str, Vec<usize>>,
}

impl Case {
    /// Every workload, at its full size.
    pub fn all() -> impl Iterator<Item = Self> {
        ALL.iter().map(|definition| Self {
            definition,
            values: definition.keys.iter().map(|key| (key.name(), key.default())).collect(),
        })
    }

    /// Parses a name and any keys, such as `lstm length=50 literal=1`.
    pub fn parse(text: &str) -> Result<Self> {
        let mut words = text.split_whitespace();
        let name = words.next().unwrap_or_default();
        let mut case = Self::all().find(|case| case.definition.name == name).ok_or_else(|| {
            let names: Vec<_> = ALL.iter().map(|definition| definition.name).collect();
            Error::Usage(format!("{name:?} is not a workload: expected {}", names.join(", ")))
        })?;
        let defaults = case.to_string();
        for word in words {
            let known = word.split_once('=').and_then(|(name, value)| {
                Some((case.definition.keys.iter().find(|key| key.name() == name)?, value))
            });
            let (key, value) = known.ok_or_else(|| {
                Error::Usage(format!("{word:?} is not KEY=VALUE for a key of `{defaults}`"))
            })?;
            case.values.insert(key.name(), key.parse(value)?);
        }
        Ok(case)
    }

    /// Makes its model and its data.
    pub fn build(&self, device: &Device) -> Result<Box<dyn Workload>> {
        (self.definition.build)(self, device)
    }

    pub(crate) fn size(&self, key: &str) -> usize {
        self.values[key][0]
    }

    pub(crate) fn is_on(&self, key: &str) -> bool {
        self.values[key] == [1]
    }

    pub(crate) fn sizes(&self, key: &str) -> &[usize] {
        &self.values[key]
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.definition.name)?;
        self.definition.keys.iter().try_for_each(|key| {
            let values: Vec<_> = self.sizes(key.name()).iter().map(usize::to_string).collect();
            write!(f, " {}={}", key.name(), values.join(","))
        })
    }
}
