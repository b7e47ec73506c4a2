//! The description of a convolution's three passes, which every back end shares.

use super::widened::Widened;
use super::{Operand, cpu, cuda};
use crate::device::{DeviceKind, NarrowConv};
use crate::dtype::DType;
use crate::layout::Layout;

/// Which tensor of `y = x ⋆ w` is written. A gradient takes the place of its tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pass {
    /// Writes `x`, from `w` and `y`.
    InputGradient,
    /// Writes `w`, from `x` and `y`.
    WeightGradient,
    /// Writes `y`, from `x` and `w`.
    Forward,
}

/// How a kernel moves along one axis: tap `t` of window `i` reads the input at
/// `i * stride + t * dilation - pad_before`, and zero outside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Steps {
    pub stride: usize,
    pub dilation: usize,
    pub pad_before: usize,
    pub pad_after: usize,
}

impl Steps {
    /// The height of a 1-D convolution.
    pub const PLAIN: Self = Self { stride: 1, dilation: 1, pad_before: 0, pad_after: 0 };
}

/// One pass of a 2-D cross-correlation of floats. A 1-D one has height 1. It holds no address, so
/// whatever is decided from it is decided alike on a dry run.
///
/// The three layouts are dense, all channels-first or all channels-last, with the strides of
/// [`Layout::dense`] even along sizes of 1. Those that are read may have any offset. `y` has
/// exactly as many windows as fit in the padded `x`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Convolution {
    pub pass: Pass,
    /// With `bf16`, the bias and a `w` that is written are `f32`, as are all sums.
    pub dtype: DType,
    /// Whether inputs may be rounded to TF32. It is set for `bf16`, which loses nothing by that.
    pub tf32: bool,
    pub narrow_conv: NarrowConv,
    pub channels_last: bool,
    /// `[batch, inputs, height, width]`
    pub x: Layout,
    /// `[outputs, inputs / groups, height, width]`
    pub w: Layout,
    /// `[batch, outputs, height, width]`
    pub y: Layout,
    /// Along the height, and along the width.
    pub steps: [Steps; 2],
}

/// The memory of a [`Convolution`], with the layouts that it gives.
#[derive(Clone, Copy)]
pub(crate) struct ConvolutionOperands<'a> {
    pub x: &'a Operand,
    pub w: &'a Operand,
    pub y: &'a Operand,
    /// `[outputs]`, contiguous, and only with [`Needs::takes_bias`]. The forward pass adds it to
    /// `y`. The weight gradient's pass overwrites it with the sum of `y` over its other axes.
    pub bias: Option<&'a Operand>,
    /// [`Needs::scratch_bytes`], from the start of a block.
    pub scratch: &'a Operand,
}

/// What a back end asks of the op that calls it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Needs {
    pub scratch_bytes: usize,
    /// Whether the pass deals with the bias at no extra cost. If not, the op does, with
    /// pointwise work that fuses with its neighbours.
    pub takes_bias: bool,
}

impl Convolution {
    pub fn needs(&self, device: DeviceKind) -> Needs {
        match device {
            DeviceKind::Cpu if self.dtype == DType::Bf16 => {
                let widened = Widened::for_cpu(self);
                let scratch_bytes = widened.bytes() + widened.part.needs(device).scratch_bytes;
                Needs { scratch_bytes, takes_bias: false }
            }
            DeviceKind::Cpu => cpu::convolution_needs(self),
            DeviceKind::Cuda(_) | DeviceKind::DryRun => cuda::convolution_needs(self),
        }
    }

    pub fn groups(&self) -> usize {
        self.x.shape[1] / self.w.shape[1]
    }

    /// How many products each element of `y` sums.
    pub fn window_len(&self) -> usize {
        self.w.shape[1..].iter().product()
    }

    /// The same for all three passes.
    pub fn flops(&self) -> f64 {
        2.0 * self.y.len() as f64 * self.window_len() as f64
    }

    /// The same with each group's channels filled out to a tile of the hardware, which is what makes
    /// a depthwise convolution slow.
    pub fn padded_flops(&self) -> f64 {
        let waste =
            |channels: usize, tile: usize| tile.max(channels) as f64 / channels.max(1) as f64;
        self.flops() * waste(self.w.shape[0] / self.groups(), 32) * waste(self.w.shape[1], 16)
    }
}
