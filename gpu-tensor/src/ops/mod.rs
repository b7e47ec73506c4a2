//! The ops, one family a file, each with its shape rule, its forward pass and its gradient.

mod arguments;
mod attention;
mod cat;
mod collective;
mod create;
mod custom;
mod dropout;
mod gradients;
mod image;
mod index;
mod interpolate;
mod linear_loss;
mod map;
mod matmul;
mod normalize;
mod operators;
mod pointwise;
mod precision;
mod random;
mod rearrange;
mod recurrence;
mod reduce;
mod row_norm;
mod running;
mod slice;
mod softmax;
mod sort;
mod statistics;
mod view;

pub use arguments::{Axes, KeepDim, Operand};
pub use collective::Collective;
pub use custom::CustomKernel;
pub use interpolate::Interpolation;

/// Ops that do a layer's work in a few kernels. `gpu-nn` wraps them in the usual interfaces.
pub mod fused {
    pub use super::attention::{AttentionOptions, attention};
    pub use super::dropout::dropout;
    pub use super::image::{
        ConvOptions, Padding, PerAxis, PoolOptions, adaptive_avg_pool, adaptive_max_pool, avg_pool,
        conv, conv_transpose, max_pool,
    };
    pub use super::linear_loss::linear_cross_entropy;
    pub use super::matmul::linear;
    pub use super::normalize::{Normalized, normalize, normalize_with};
    pub use super::recurrence::{LstmWeights, gru_span, lstm_span};
    pub use super::row_norm::rms_norm;
    pub use super::softmax::{cross_entropy, mean_cross_entropy};
}
