//! The training loop.

use std::f64::consts::PI;
use std::time::{Duration, Instant};

use gpu_tensor::{DType, Device, Tensor, no_grad};

use crate::error::{Error, Result};
use crate::progress::Progress;

/// How a run went.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct History {
    /// The loss of each step.
    pub losses: Vec<f32>,
    /// How long the steps took.
    pub elapsed: Duration,
}

/// Calls `step` with `0..steps`. It updates the model and returns the loss.
///
/// The loss, the speed and the memory show on standard error. A loss that is not finite ends the
/// run with [`Error::Diverged`].
pub fn train(
    device: &Device,
    steps: usize,
    mut step: impl FnMut(usize) -> gpu_tensor::Result<Tensor>,
) -> Result<History> {
    let (start, mut progress, mut losses) =
        (Instant::now(), Progress::new(device, steps), Vec::new());
    for index in 0..steps {
        let loss = device.attempt(|| step(index))?;
        let loss: f32 = no_grad(|| loss.to_dtype(DType::F32))?.item()?;
        if !loss.is_finite() {
            return Err(Error::Diverged { step: index + 1, loss });
        }
        losses.push(loss);
        progress.update(&losses);
    }
    Ok(History { losses, elapsed: start.elapsed() })
}

/// The share of the full learning rate for `step`, of `0..steps`. It rises to 1 over the first
/// `warm_up` steps, whatever `steps` is, then falls along a cosine towards 0.
pub fn warm_up_and_decay(step: usize, warm_up: usize, steps: usize) -> f64 {
    if step < warm_up {
        return (step + 1) as f64 / warm_up as f64;
    }
    let progress = (step - warm_up) as f64 / steps.saturating_sub(warm_up).max(1) as f64;
    0.5 + 0.5 * (PI * progress.min(1.0)).cos()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_rises_whatever_the_length_of_the_run_and_then_falls() {
        let shares = |steps| (0..steps).map(move |step| warm_up_and_decay(step, 2, steps));
        assert_eq!(shares(4).collect::<Vec<_>>(), [0.5, 1.0, 1.0, 0.5]);
        assert!(shares(1).eq(shares(100).take(1)));
    }

    #[test]
    fn a_loss_that_is_not_finite_ends_the_run() -> Result<()> {
        let device = Device::cpu().open()?;
        let losses = [1.0, f32::NAN, 1.0];
        let outcome = train(&device, 3, |step| Tensor::from_slice(&[losses[step]], &[], &device));
        assert!(matches!(outcome, Err(Error::Diverged { step: 2, .. })));
        Ok(())
    }
}
