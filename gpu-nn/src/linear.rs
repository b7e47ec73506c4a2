//! The fully connected layer.

use gpu_tensor::fused::linear;
use gpu_tensor::{DType, Device, Parameter, Purpose, Result, Tensor, attribute};

use crate::{Module, init};

/// `input · weightᵀ + bias`, over the last axis.
///
/// To tie its weight to another's, make it from its fields:
/// `Linear { weight: embedding.weight.clone(), bias: None }`.
#[derive(Clone, Debug, Module)]
pub struct Linear {
    /// `[outputs, inputs]`
    pub weight: Parameter,
    /// `[outputs]`
    pub bias: Option<Parameter>,
}

impl Linear {
    /// A layer from `inputs` features to `outputs`, with a bias.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize, device: &Device) -> Result<Self> {
        Self::builder(inputs, outputs).build(device)
    }

    /// [`Linear::new`] with options.
    pub fn builder(inputs: usize, outputs: usize) -> LinearBuilder {
        LinearBuilder { inputs, outputs, bias: true, dtype: DType::F32 }
    }

    /// From `[..., inputs]` to `[..., outputs]`.
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let bias = self.bias.as_ref().map(Parameter::tensor);
        attribute(Purpose::Activations, "Linear::forward", || {
            linear(input, &self.weight.tensor(), bias.as_ref())
        })
    }
}

impl_layer!(Linear);

/// The options of a [`Linear`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct LinearBuilder {
    inputs: usize,
    outputs: usize,
    bias: bool,
    dtype: DType,
}

impl LinearBuilder {
    setters! {
        /// Whether there is a bias, as there is by default.
        bias: bool,
        /// The type of the weights, `f32` by default.
        dtype: DType,
    }

    /// Makes the layer, with weights drawn from the device's generator.
    #[track_caller]
    pub fn build(self, device: &Device) -> Result<Linear> {
        let Self { inputs, outputs, bias, dtype } = self;
        let draw = |shape: &[usize]| init::uniform(shape, inputs, dtype, device);
        attribute(Purpose::Parameters, "Linear::new", || {
            let weight = draw(&[outputs, inputs])?;
            Ok(Linear { weight, bias: bias.then(|| draw(&[outputs])).transpose()? })
        })
    }
}
