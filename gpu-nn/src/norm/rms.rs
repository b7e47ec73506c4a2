//! Scaling each sample by its root mean square.

use gpu_tensor::fused::rms_norm;
use gpu_tensor::{DType, Device, Parameter, Purpose, Result, Tensor, attribute};

use super::check_epsilon;
use crate::Module;

/// [`rms_norm`] with a weight of its own. It acts the same in both modes.
#[derive(Clone, Debug, Module)]
pub struct RmsNorm {
    /// `[size]`
    pub weight: Parameter,
    pub(crate) epsilon: f64,
}

impl RmsNorm {
    /// A layer for inputs whose last axis has this size.
    #[track_caller]
    pub fn new(size: usize, device: &Device) -> Result<Self> {
        Self::builder(size).build(device)
    }

    /// [`RmsNorm::new`] with options.
    pub fn builder(size: usize) -> RmsNormBuilder {
        RmsNormBuilder { size, epsilon: f32::EPSILON.into(), dtype: DType::F32 }
    }

    /// Applies the layer.
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        attribute(Purpose::Activations, "RmsNorm::forward", || {
            rms_norm(input, &self.weight.tensor(), self.epsilon)
        })
    }
}

impl_layer!(RmsNorm);

/// The options of an [`RmsNorm`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RmsNormBuilder {
    size: usize,
    epsilon: f64,
    dtype: DType,
}

impl RmsNormBuilder {
    setters! {
        /// What is added to the mean square. By default it is that of `f32`, 1.2e-7.
        epsilon: f64,
        /// The type of the weight, `f32` by default.
        dtype: DType,
    }

    /// Makes the layer.
    #[track_caller]
    pub fn build(self, device: &Device) -> Result<RmsNorm> {
        let (name, Self { size, epsilon, dtype }) = ("RmsNorm::new", self);
        check_epsilon(name, epsilon)?;
        attribute(Purpose::Parameters, name, || {
            Ok(RmsNorm { weight: Parameter::new(Tensor::ones(&[size], dtype, device)?)?, epsilon })
        })
    }
}
