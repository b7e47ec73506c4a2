//! Normalising each sample over its last axes.

use gpu_tensor::fused::normalize;
use gpu_tensor::{DType, Device, Parameter, Purpose, Result, Tensor, attribute};

use super::{DEFAULT_EPSILON, check_epsilon, filled, tensors};
use crate::Module;

/// Normalises `input` over its last axes, whose sizes must be `shape`. `weight` and `bias` have
/// that shape.
#[track_caller]
pub fn layer_norm(
    input: &Tensor,
    shape: &[usize],
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    epsilon: f64,
) -> Result<Tensor> {
    let (name, given) = ("layer_norm", input.shape());
    ensure!(!shape.is_empty(), name, "the shape to normalise over has no axes");
    ensure!(given.ends_with(shape), name, "the input, {given:?}, does not end in {shape:?}");
    for (role, values) in [("weight", weight), ("bias", bias)] {
        let given = values.map_or(shape, Tensor::shape);
        ensure!(given == shape, name, "the {role} must be {shape:?}, not {given:?}");
    }
    let axes: Vec<isize> = (-(shape.len() as isize)..0).collect();
    attribute(Purpose::Activations, name, || {
        Ok(normalize(input, &axes[..], weight, bias, epsilon)?.output)
    })
}

/// [`layer_norm`] with a weight and a bias of its own. It acts the same in both modes.
#[derive(Clone, Debug, Module)]
pub struct LayerNorm {
    /// Of the shape that is normalised over.
    pub weight: Option<Parameter>,
    /// Of the same shape.
    pub bias: Option<Parameter>,
    pub(crate) shape: Vec<usize>,
    pub(crate) epsilon: f64,
}

impl LayerNorm {
    /// A layer for inputs whose last axes have the sizes `shape`.
    #[track_caller]
    pub fn new(shape: &[usize], device: &Device) -> Result<Self> {
        Self::builder(shape).build(device)
    }

    /// [`LayerNorm::new`] with options.
    pub fn builder(shape: &[usize]) -> LayerNormBuilder {
        let (shape, epsilon) = (shape.to_vec(), DEFAULT_EPSILON);
        LayerNormBuilder { shape, epsilon, affine: true, bias: true, dtype: DType::F32 }
    }

    /// Applies the layer.
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let [weight, bias] = tensors(&self.weight, &self.bias);
        attribute(Purpose::Activations, "LayerNorm::forward", || {
            layer_norm(input, &self.shape, weight.as_ref(), bias.as_ref(), self.epsilon)
        })
    }
}

impl_layer!(LayerNorm);

/// The options of a [`LayerNorm`].
#[derive(Clone, Debug)]
#[must_use]
pub struct LayerNormBuilder {
    shape: Vec<usize>,
    epsilon: f64,
    affine: bool,
    bias: bool,
    dtype: DType,
}

impl LayerNormBuilder {
    setters! {
        /// What is added to the variance, 1e-5 by default.
        epsilon: f64,
        /// Whether there is a weight, as there is by default.
        affine: bool,
        /// Whether a bias goes with the weight, as it does by default.
        bias: bool,
        /// The type of the weights, `f32` by default.
        dtype: DType,
    }

    /// Makes the layer.
    #[track_caller]
    pub fn build(self, device: &Device) -> Result<LayerNorm> {
        let (name, Self { shape, epsilon, affine, bias, dtype }) = ("LayerNorm::new", self);
        check_epsilon(name, epsilon)?;
        ensure!(!shape.is_empty(), name, "the shape to normalise over has no axes");
        attribute(Purpose::Parameters, name, || {
            let weight = filled(affine, &shape, 1.0, dtype, device)?;
            let bias = filled(affine && bias, &shape, 0.0, dtype, device)?;
            Ok(LayerNorm { weight, bias, shape, epsilon })
        })
    }
}
