//! Attention with its projections.

use gpu_tensor::fused::{AttentionOptions, attention, linear};
use gpu_tensor::{DType, Device, Parameter, Purpose, Result, Tensor, attribute};

use crate::dropout::check_probability;
use crate::{Linear, Mode, Module};

/// Projects queries, keys and values, runs [`attention`] on each head, and projects the results.
#[derive(Clone, Debug, Module)]
pub struct MultiheadAttention {
    /// `[3 * width, width]`, for the queries, the keys and the values.
    pub in_proj_weight: Parameter,
    /// `[3 * width]`
    pub in_proj_bias: Option<Parameter>,
    /// From the heads, side by side, to the result.
    pub out_proj: Linear,
    heads: usize,
    dropout: f64,
    batch_first: bool,
    mode: Mode,
}

impl MultiheadAttention {
    /// A layer for `width` features, which `heads` must divide.
    #[track_caller]
    pub fn new(width: usize, heads: usize, device: &Device) -> Result<Self> {
        Self::builder(width, heads).build(device)
    }

    /// [`MultiheadAttention::new`] with options.
    pub fn builder(width: usize, heads: usize) -> MultiheadAttentionBuilder {
        MultiheadAttentionBuilder {
            width,
            heads,
            dropout: 0.0,
            bias: true,
            batch_first: false,
            dtype: DType::F32,
        }
    }

    /// Each of the three is `[length, batch, width]`, or `[batch, length, width]` with `batch_first`,
    /// and the result is like `query`. The layer's own dropout takes the place of that of `options`.
    #[track_caller]
    pub fn forward(
        &self,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
        options: &AttentionOptions,
    ) -> Result<Tensor> {
        let name = "MultiheadAttention::forward";
        attribute(Purpose::Activations, name, || {
            let (weights, biases) =
                (self.in_proj_weight.tensor(), self.in_proj_bias.as_ref().map(Parameter::tensor));
            let (width, to_heads) =
                (weights.size(1)?, if self.batch_first { [0, 2, 1, 3] } else { [1, 2, 0, 3] });
            let project = |part: usize, input: &Tensor| {
                let shape = input.shape();
                ensure!(shape.len() == 3, name, "it takes inputs with three axes, not {shape:?}");
                let own = |all: &Tensor| all.narrow(0, part * width, width);
                let projected =
                    linear(input, &own(&weights)?, biases.as_ref().map(own).transpose()?.as_ref())?;
                projected
                    .reshape(&[shape[0], shape[1], self.heads, width / self.heads])?
                    .permute(&to_heads)
            };
            let options =
                options.clone().dropout(if self.mode.is_training() { self.dropout } else { 0.0 });
            let heads =
                attention(&project(0, query)?, &project(1, key)?, &project(2, value)?, &options)?;
            let output = self.out_proj.forward(&heads.transpose(1, 2)?.flatten(2, 3)?)?;
            if self.batch_first { Ok(output) } else { output.transpose(0, 1) }
        })
    }
}

/// The options of a [`MultiheadAttention`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct MultiheadAttentionBuilder {
    width: usize,
    heads: usize,
    dropout: f64,
    bias: bool,
    batch_first: bool,
    dtype: DType,
}

impl MultiheadAttentionBuilder {
    setters! {
        /// The probability of dropping each share of attention in training mode, 0 by default.
        dropout: f64,
        /// Whether the projections have biases, as they do by default.
        bias: bool,
        /// Whether the batch is the first axis. By default it is the second.
        batch_first: bool,
        /// The type of the weights, `f32` by default.
        dtype: DType,
    }

    /// Makes the layer, with weights drawn from the device's generator.
    #[track_caller]
    pub fn build(self, device: &Device) -> Result<MultiheadAttention> {
        let (name, Self { width, heads, dropout, bias, batch_first, dtype }) =
            ("MultiheadAttention::new", self);
        ensure!(
            heads > 0 && width.is_multiple_of(heads),
            name,
            "{heads} heads do not divide a width of {width}"
        );
        check_probability(name, dropout)?;
        attribute(Purpose::Parameters, name, || {
            let zeros = |len| {
                bias.then(|| Parameter::new(Tensor::zeros(&[len], dtype, device)?)).transpose()
            };
            let (outputs, bound) = (width.saturating_mul(3), (1.5 / width.max(1) as f64).sqrt());
            Ok(MultiheadAttention {
                in_proj_weight: crate::init::within(&[outputs, width], bound, dtype, device)?,
                in_proj_bias: zeros(outputs)?,
                out_proj: Linear {
                    weight: crate::init::uniform(&[width, width], width, dtype, device)?,
                    bias: zeros(width)?,
                },
                heads,
                dropout,
                batch_first,
                mode: Mode::default(),
            })
        })
    }
}
