//! Normalising each sample over groups of channels.

use gpu_tensor::fused::normalize;
use gpu_tensor::{DType, Device, Parameter, Purpose, Result, Tensor, attribute};

use super::{DEFAULT_EPSILON, affine_per_channel, channel_shape, check_epsilon, filled, tensors};
use crate::Module;

/// Splits the channels of `input`, `[batch, channels, ...]`, into `groups`, and normalises each
/// group of each sample. `weight` and `bias` are `[channels]`. The result keeps a channels-last
/// layout.
#[track_caller]
pub fn group_norm(
    input: &Tensor,
    groups: usize,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    epsilon: f64,
) -> Result<Tensor> {
    let name = "group_norm";
    attribute(Purpose::Activations, name, || {
        let (channels, shape) = channel_shape(name, input)?;
        check_groups(name, groups, channels)?;
        let split =
            |shape: &[usize]| [&[shape[0], groups, channels / groups], &shape[2..]].concat();
        let [weight, bias] = affine_per_channel(name, [weight, bias], input, &split(&shape))?;
        let grouped = input.reshape(&split(input.shape()))?;
        let axes: Vec<isize> = (2..grouped.rank() as isize).collect();
        let normalized = normalize(&grouped, &axes[..], weight.as_ref(), bias.as_ref(), epsilon)?;
        normalized.output.reshape(input.shape())
    })
}

#[track_caller]
fn check_groups(name: &'static str, groups: usize, channels: usize) -> Result<()> {
    let divides = groups > 0 && channels.is_multiple_of(groups);
    ensure!(divides, name, "{channels} channels do not split into {groups} equal groups");
    Ok(())
}

/// [`group_norm`] with a weight and a bias of its own. It acts the same in both modes.
#[derive(Clone, Debug, Module)]
pub struct GroupNorm {
    /// `[channels]`
    pub weight: Option<Parameter>,
    /// `[channels]`
    pub bias: Option<Parameter>,
    groups: usize,
    epsilon: f64,
}

impl GroupNorm {
    /// A layer that splits `channels` into `groups`.
    #[track_caller]
    pub fn new(groups: usize, channels: usize, device: &Device) -> Result<Self> {
        Self::builder(groups, channels).build(device)
    }

    /// [`GroupNorm::new`] with options.
    pub fn builder(groups: usize, channels: usize) -> GroupNormBuilder {
        let epsilon = DEFAULT_EPSILON;
        GroupNormBuilder { groups, channels, epsilon, affine: true, dtype: DType::F32 }
    }

    /// Applies the layer.
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let [weight, bias] = tensors(&self.weight, &self.bias);
        attribute(Purpose::Activations, "GroupNorm::forward", || {
            group_norm(input, self.groups, weight.as_ref(), bias.as_ref(), self.epsilon)
        })
    }
}

impl_layer!(GroupNorm);

/// The options of a [`GroupNorm`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct GroupNormBuilder {
    groups: usize,
    channels: usize,
    epsilon: f64,
    affine: bool,
    dtype: DType,
}

impl GroupNormBuilder {
    setters! {
        /// What is added to the variance, 1e-5 by default.
        epsilon: f64,
        /// Whether there are a weight and a bias, as there are by default.
        affine: bool,
        /// The type of the weights, `f32` by default.
        dtype: DType,
    }

    /// Makes the layer.
    #[track_caller]
    pub fn build(self, device: &Device) -> Result<GroupNorm> {
        let (name, Self { groups, channels, epsilon, affine, dtype }) = ("GroupNorm::new", self);
        check_epsilon(name, epsilon)?;
        check_groups(name, groups, channels)?;
        attribute(Purpose::Parameters, name, || {
            let weight = filled(affine, &[channels], 1.0, dtype, device)?;
            let bias = filled(affine, &[channels], 0.0, dtype, device)?;
            Ok(GroupNorm { weight, bias, groups, epsilon })
        })
    }
}
