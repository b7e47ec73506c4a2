//! Softmax and cross-entropy, over the rows of a contiguous matrix. Results for `bf16` are `f32`.

mod cpu;
mod cuda;

use super::{Checked, Input, Launch, Needs, Primitive};
use crate::backend::Backend;
use crate::base::Result;

/// `exp(x - max) / sum`, or its logarithm `(x - max) - log(sum)`.
pub(crate) struct Softmax {
    pub log: bool,
}

impl Primitive for Softmax {
    fn run(&self, backend: &mut dyn Backend, launch: &Launch<'_>) -> Result<()> {
        let Self { log } = *self;
        backend.dispatch(|on| cpu::softmax(on, log, launch), |on| cuda::softmax(on, log, launch))
    }
}

/// From the logits and a target for each row, to each row's loss, `max` and `log_sum`:
/// `loss = log_sum - (logits[target] - max)`, where `log_sum = log Σ exp(logits - max)`.
pub(crate) struct CrossEntropy {
    /// A row with this target has a loss of 0. Any other out of range is a fault, and is clamped.
    pub ignored: Option<i64>,
    /// The columns that can be targets. Any others only fill the rows out.
    pub classes: usize,
    /// Makes the outputs the gradient of the summed losses, in place of the logits, and then the losses.
    pub in_place: bool,
}

impl Primitive for CrossEntropy {
    fn needs(&self, _: &[Input<'_>]) -> Needs {
        Needs { checks: Some(Checked::Class), updates_input: self.in_place, ..Needs::default() }
    }

    fn run(&self, backend: &mut dyn Backend, launch: &Launch<'_>) -> Result<()> {
        backend.dispatch(|on| cpu::losses(on, self, launch), |on| cuda::losses(on, self, launch))
    }
}
