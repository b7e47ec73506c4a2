//! A system's inputs and states over time.

use std::path::Path;

use gpu_tensor::ByteSize;

use super::{Parsed, Text, csv, files, npy, refuse};
use crate::error::Result;

/// A table with one row for each moment: the inputs `u` and `p`, and the states. All are finite.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Trajectory {
    /// The input `u` in each row.
    pub u: Vec<f32>,
    /// The input `p` in each row.
    pub p: Vec<f32>,
    /// The states, as `[rows, width]`.
    pub states: Vec<f32>,
    /// The name of each state. A CSV's states are sorted by name (`x2` before `x10`), so the order
    /// of its columns does not matter. An array's are called `x1`, `x2` and so on.
    pub names: Vec<String>,
    /// The columns that were left out, as an index, a date, a time or remarks.
    pub ignored: Vec<String>,
}

impl Trajectory {
    /// The largest file that [`Trajectory::read`] takes.
    pub const MAX_SIZE: ByteSize = ByteSize(1 << 30);

    /// Reads a CSV whose header names `u`, `p` and the states, or a NumPy `.npy` array with its
    /// columns in that order. The contents tell which it is. There must be two rows and one state.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        files::parse(path, Self::MAX_SIZE, Self::decode)
    }

    /// How many moments there are.
    pub fn rows(&self) -> usize {
        self.u.len()
    }

    /// How many states each has.
    pub fn width(&self) -> usize {
        self.names.len()
    }

    pub(super) fn decode(bytes: &[u8]) -> Parsed<Self> {
        let trajectory = match bytes {
            [0x93, b'N', b'U', b'M', ..] => npy::decode(bytes)?,
            [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => {
                refuse!("it is a workbook or an archive: save the table as .csv or .npy")
            }
            [0x1f, 0x8b, ..] => refuse!("it is compressed: unpack it with gunzip"),
            _ => csv::decode(&Text::decode(bytes)?.contents)?,
        };
        match (trajectory.rows(), trajectory.width()) {
            (rows @ ..2, _) => refuse!("a trajectory needs 2 rows of numbers, and it has {rows}"),
            (_, 0) => refuse!("it has no column of states besides u and p"),
            _ => Ok(trajectory),
        }
    }
}
