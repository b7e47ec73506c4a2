//! What stays in `f32` when activations are `bf16`.

use gpu_tensor::{DType, Result, Tensor};

/// The type of losses and of running sums, for values of `dtype`.
pub(crate) fn summed(dtype: DType) -> DType {
    if dtype == DType::Bf16 { DType::F32 } else { dtype }
}

/// `values` in that type.
pub(crate) fn widened(values: &Tensor) -> Result<Tensor> {
    values.to_dtype(summed(values.dtype()))
}
