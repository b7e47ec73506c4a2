//! Losses that compare each element with its target.

use gpu_tensor::{Formula, Purpose, Result, Scalar, Tensor, attribute};

use super::Reduction;

/// Shapes must be equal: broadcasting `[n, 1]` against `[n]` would train on the wrong loss.
#[track_caller]
fn compare(
    name: &'static str,
    formula: &Formula,
    operands: &[&Tensor],
    scalars: &[Scalar],
    reduction: Reduction,
) -> Result<Tensor> {
    let (input, target) = (operands[0], operands[1]);
    let (shape, other) = (input.shape(), target.shape());
    ensure!(shape == other, name, "the input is {shape:?}, but the target is {other:?}");
    ensure!(input.dtype().is_float(), name, "the input must hold floats, not {}", input.dtype());
    attribute(Purpose::Activations, name, || {
        let [losses] = formula.apply(operands, scalars)?;
        reduction.apply(losses)
    })
}

/// The mean of `(input - target)²`. [`MseLoss`] has the options.
#[track_caller]
pub fn mse_loss(input: &Tensor, target: &Tensor) -> Result<Tensor> {
    MseLoss::new().forward(input, target)
}

/// [`mse_loss`] with options.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct MseLoss {
    reduction: Reduction,
}

impl MseLoss {
    /// The mean over all elements.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// How the losses are combined.
        reduction: Reduction,
    }

    /// The loss between two tensors of one shape.
    #[track_caller]
    pub fn forward(&self, input: &Tensor, target: &Tensor) -> Result<Tensor> {
        let formula = formula!(|x, y| {
            let error = x - y;
            error * error
        });
        compare("mse_loss", formula, &[input, target], &[], self.reduction)
    }
}
