//! A language model's linear layer, which can take an adapter.

use gpu_tensor::fused::linear;
use gpu_tensor::{Parameter, Result, Tensor};

use super::weights::{Start, Weights};
use crate::{Dropout, Linear, Module, safetensors};

#[derive(Clone, Debug, Module)]
pub struct Projection {
    /// `[outputs, inputs]`, unless it is transposed.
    pub(super) weight: Parameter,
    bias: Option<Parameter>,
    #[module(rename = "")]
    pub(super) adapter: Option<Adapter>,
    pub(super) is_transposed: bool,
    /// Its name in the model.
    pub(super) path: String,
}

/// A change of low rank to a weight.
#[derive(Clone, Debug, Module)]
pub(super) struct Adapter {
    #[module(rename = "lora_A")]
    pub down: Linear,
    #[module(rename = "lora_B")]
    pub up: Linear,
    pub dropout: Dropout,
    pub scale: f64,
}

impl Projection {
    pub(super) fn new(
        weights: &mut Weights,
        path: String,
        [inputs, outputs]: [usize; 2],
        bias: bool,
        is_transposed: bool,
    ) -> safetensors::Result<Self> {
        let shape = if is_transposed { [inputs, outputs] } else { [outputs, inputs] };
        let weight = weights.take(&format!("{path}.weight"), &shape, Start::Normal)?;
        let bias = bias
            .then(|| weights.take(&format!("{path}.bias"), &[outputs], Start::Zeros))
            .transpose()?;
        Ok(Self { weight, bias, adapter: None, is_transposed, path })
    }

    pub(super) fn inputs_outputs(&self) -> [usize; 2] {
        let shape = self.weight.shape();
        if self.is_transposed { [shape[0], shape[1]] } else { [shape[1], shape[0]] }
    }

    #[track_caller]
    pub(super) fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let (weight, bias) = (self.weight.tensor(), self.bias.as_ref().map(Parameter::tensor));
        let output =
            linear(input, &if self.is_transposed { weight.t()? } else { weight }, bias.as_ref())?;
        let Some(Adapter { down, up, dropout, scale }) = &self.adapter else { return Ok(output) };
        output + up.forward(&(down.forward(&dropout.forward(input)?)? * *scale)?)
    }

    /// Adds its adapter into the weight, and removes it.
    pub(super) fn merge(&mut self) -> Result<()> {
        let Some(Adapter { down, up, scale, .. }) = &self.adapter else { return Ok(()) };
        let change = gpu_tensor::full_precision(|| {
            up.weight.tensor().detach()?.matmul(&down.weight.tensor().detach()?)
        })?;
        let change = if self.is_transposed { change.t()? } else { change };
        let merged = Parameter::new(
            (self.weight.tensor() + change * *scale)?.to_dtype(self.weight.dtype())?,
        )?;
        merged.set_frozen(true);
        (self.weight, self.adapter) = (merged, None);
        Ok(())
    }
}
