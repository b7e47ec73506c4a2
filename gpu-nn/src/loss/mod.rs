//! Losses. Each is a function that takes the mean, and a type that has the options.

mod cross_entropy;
mod elementwise;

use gpu_tensor::{Result, Tensor};

pub use cross_entropy::{CrossEntropyLoss, cross_entropy, linear_cross_entropy};
pub use elementwise::*;

/// How a loss combines the losses of single elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// It returns them all.
    None,
    /// Their sum.
    Sum,
    /// Their mean, which is 0 if there are none.
    #[default]
    Mean,
}

impl Reduction {
    fn apply(self, losses: Tensor) -> Result<Tensor> {
        match self {
            Self::None => Ok(losses),
            Self::Mean if !losses.is_empty() => losses.mean(..),
            Self::Sum | Self::Mean => losses.sum(..),
        }
    }
}
