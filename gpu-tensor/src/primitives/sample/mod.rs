//! Drawing columns in proportion to their weights, with replacement.

mod cpu;
mod cuda;

use super::{Checked, Input, Launch, Needs, Primitive};
use crate::backend::Backend;
use crate::base::Result;

/// From `[rows, columns]` to `i64` `[rows, samples]`, both contiguous. It reads the running totals of
/// whole weights, as `i64`, or else floats, of which it makes those itself: each over the row's
/// largest, times [`units`]. Each sample is the first column whose total is above a random share of the last one.
///
/// That share is lane 0 of Philox at `row * samples + sample`. A row of zeros, or with a weight that is
/// negative or not finite, is a fault, and gives 0.
pub(crate) struct Sample {
    pub seed: u64,
    pub draw: u64,
    /// What the first row counts as.
    pub first_row: usize,
}

/// The most whole units that the largest of so many weights can be given.
pub(crate) fn units(columns: usize) -> f64 {
    2f64.powi(62 - columns.next_power_of_two().ilog2() as i32)
}

impl Primitive for Sample {
    fn needs(&self, _: &[Input<'_>]) -> Needs {
        Needs { checks: Some(Checked::Weights), ..Needs::default() }
    }

    fn run(&self, backend: &mut dyn Backend, launch: &Launch<'_>) -> Result<()> {
        backend.dispatch(|on| cpu::run(on, self, launch), |on| cuda::run(on, self, launch))
    }
}
