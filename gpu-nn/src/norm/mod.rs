//! Normalisation layers. They differ in the axes that they take statistics over.

mod batch;
mod group;
mod layer;
mod rms;

use gpu_tensor::{DType, Device, Parameter, Result, Tensor};

pub use batch::{
    BatchNorm, BatchNorm1d, BatchNorm2d, BatchNormBuilder, RunningStatistics, Statistics,
    batch_norm,
};
pub use group::{GroupNorm, GroupNormBuilder, group_norm};
pub use layer::{LayerNorm, LayerNormBuilder, layer_norm};
pub use rms::{RmsNorm, RmsNormBuilder};

const DEFAULT_EPSILON: f64 = 1e-5;

#[track_caller]
fn check_epsilon(name: &'static str, epsilon: f64) -> Result<()> {
    let valid = epsilon.is_finite() && epsilon >= 0.0;
    ensure!(valid, name, "epsilon must be finite and not negative, but is {epsilon}");
    Ok(())
}

/// A weight that starts at `value` everywhere, if one is `wanted`.
fn filled(
    wanted: bool,
    shape: &[usize],
    value: f64,
    dtype: DType,
    device: &Device,
) -> Result<Option<Parameter>> {
    wanted.then(|| Parameter::new(Tensor::full(shape, value, dtype, device)?)).transpose()
}

fn tensors(weight: &Option<Parameter>, bias: &Option<Parameter>) -> [Option<Tensor>; 2] {
    [weight, bias].map(|parameter| parameter.as_ref().map(Parameter::tensor))
}

/// The number of channels, and the shape that lines values for each of them up with `input`.
fn channel_shape(name: &'static str, input: &Tensor) -> Result<(usize, Vec<usize>)> {
    let shape = input.shape();
    ensure!(shape.len() >= 2, name, "it takes [batch, channels, ...], not {shape:?}");
    let mut lined_up = vec![1; shape.len()];
    lined_up[1] = shape[1];
    Ok((shape[1], lined_up))
}

/// `values`, which must have one element for each channel of `input`, under `shape`.
fn per_channel(
    name: &'static str,
    role: &str,
    values: &Tensor,
    input: &Tensor,
    shape: &[usize],
) -> Result<Tensor> {
    let (given, input) = (values.shape(), input.shape());
    let channels = input[1];
    ensure!(
        given == [channels],
        name,
        "the input, {input:?}, has {channels} channels, but the {role} is {given:?}"
    );
    values.reshape(shape)
}

/// [`per_channel`] for the weight and the bias.
fn affine_per_channel(
    name: &'static str,
    [weight, bias]: [Option<&Tensor>; 2],
    input: &Tensor,
    shape: &[usize],
) -> Result<[Option<Tensor>; 2]> {
    let lined_up = |role, values: Option<&Tensor>| {
        values.map(|values| per_channel(name, role, values, input, shape)).transpose()
    };
    Ok([lined_up("weight", weight)?, lined_up("bias", bias)?])
}
