//! Zeroing elements at random.

use gpu_tensor::{DType, Purpose, Result, Tensor, attribute};

use crate::{Mode, Module};

/// Zeroes each element with this probability, and scales the others to keep the mean.
///
/// The mask is one draw from the device's generator, so recomputing it gives the same mask.
#[track_caller]
pub fn dropout(input: &Tensor, probability: f64) -> Result<Tensor> {
    let name = "dropout";
    check_probability(name, probability)?;
    ensure!(input.dtype().is_float(), name, "it takes floats, not {}", input.dtype());
    if probability == 0.0 {
        return Ok(input.clone());
    }
    attribute(Purpose::Activations, name, || {
        let kept = Tensor::rand(input.shape(), DType::F32, input.device())?.ge(probability)?;
        let scale = if probability < 1.0 { 1.0 / (1.0 - probability) } else { 0.0 };
        let [output] = formula!(|x, kept; scale| kept.if_else(x * scale, 0.0))
            .apply(&[input, &kept], &[scale.into()])?;
        Ok(output)
    })
}

#[track_caller]
pub(crate) fn check_probability(name: &'static str, probability: f64) -> Result<()> {
    let valid = (0.0..=1.0).contains(&probability);
    ensure!(valid, name, "the dropout probability must be from 0 to 1, not {probability}");
    Ok(())
}

/// [`dropout`] in training mode, and nothing in evaluation mode.
#[derive(Clone, Debug, Module)]
pub struct Dropout {
    probability: f64,
    mode: Mode,
}

impl Dropout {
    /// A layer that zeroes each element with this probability.
    #[track_caller]
    pub fn new(probability: f64) -> Result<Self> {
        check_probability("Dropout::new", probability)?;
        Ok(Self { probability, mode: Mode::default() })
    }

    /// Applies the layer.
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let probability = if self.mode.is_training() { self.probability } else { 0.0 };
        attribute(Purpose::Activations, "Dropout::forward", || dropout(input, probability))
    }
}

impl_layer!(Dropout);
