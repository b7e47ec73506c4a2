//! All the gradients of normalising the rows of a matrix, in one pass. As formulas they take four.

mod cpu;
mod cuda;

use std::ops::RangeInclusive;

use super::{Launch, Primitive};
use crate::backend::{Backend, RawTensor};
use crate::base::Result;

/// Rows and their starts must be multiples of this many elements.
pub(crate) const PACK: usize = 4;
/// A shorter row would leave a block idle, and a longer one would not fit in its registers.
pub(crate) const COLUMNS: RangeInclusive<usize> = 128..=8192;

/// The inputs are contiguous: the matrix, its output's gradient, the weight, each row's scale and mean,
/// and perhaps the matrix's gradient so far. The first two may be `bf16`, and the last is like the first.
///
/// The outputs are the matrix's gradient, and then, if they are wanted, the weight's and the bias's. Those
/// have a row for each [run](run_length) of rows.
pub(crate) struct RowNormGradients {
    /// If not, the means are zero, whatever is given.
    pub is_centred: bool,
}

/// How many rows are summed together. Longer runs have fewer sums to write, but fewer blocks.
pub(crate) fn run_length(rows: usize) -> usize {
    rows.div_ceil(1024).max(8)
}

impl Primitive for RowNormGradients {
    fn run(&self, backend: &mut dyn Backend, launch: &Launch<'_>) -> Result<()> {
        backend.dispatch(
            |on| cpu::run(on, self.is_centred, launch),
            |on| cuda::run(on, self.is_centred, launch),
        )
    }
}

fn earlier<'a>(launch: &Launch<'a>) -> Option<&'a RawTensor> {
    launch.inputs.get(5)
}
