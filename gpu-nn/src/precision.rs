//! What stays in `f32` when activations are `bf16`.

use gpu_tensor::{Result, Tensor};

/// `values` in the type of losses and of running sums.
pub(crate) fn widened(values: &Tensor) -> Result<Tensor> {
    values.to_dtype(values.dtype().widened())
}
