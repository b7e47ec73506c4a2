//! Losses. Each is a function that takes the mean, and a type that has the options.

mod cross_entropy;
mod elementwise;

use gpu_tensor::{Result, Tensor};

pub use cross_entropy::{CrossEntropyLoss, cross_entropy};
pub use elementwise::*;

/// How a loss combines the losses of single elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// It returns them all.
    None,
    /// Their sum.
    Sum,
    /// Their mean.
    #[default]
    Mean,
}

impl Reduction {
    fn apply(self, losses: Tensor) -> Result<Tensor> {
        match self {
            Self::None => Ok(losses),
            Self::Sum => losses.sum(..),
            Self::Mean => losses.mean(..),
        }
    }
}
