//! Initial weights.

use gpu_tensor::{DType, Device, Parameter, Result, Tensor};

/// A weight drawn uniformly from `±1 / sqrt(fan_in)`, which is PyTorch's default for most layers.
pub(crate) fn uniform(
    shape: &[usize],
    fan_in: usize,
    dtype: DType,
    device: &Device,
) -> Result<Parameter> {
    let bound = if fan_in == 0 { 0.0 } else { (fan_in as f64).sqrt().recip() };
    within(shape, bound, dtype, device)
}

/// A weight drawn uniformly from `±bound`.
pub(crate) fn within(
    shape: &[usize],
    bound: f64,
    dtype: DType,
    device: &Device,
) -> Result<Parameter> {
    let [value] = formula!(|u; bound| (2.0 * u - 1.0) * bound)
        .apply(&[&Tensor::rand(shape, dtype, device)?], &[bound.into()])?;
    Parameter::new(value)
}
