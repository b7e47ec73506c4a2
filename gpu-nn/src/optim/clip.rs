//! Limiting gradients. Nothing is read back, and the limit is applied inside the optimizer's pass.

use gpu_tensor::{Gradients, Purpose, Result, Tensor, attribute};

/// Scales the parameters' gradients so that their joint Euclidean norm is at most `max_norm`.
/// Returns the norm from before, on the device. On an error they are as they were.
#[track_caller]
pub fn clip_grad_norm(gradients: &mut Gradients, max_norm: f64) -> Result<Tensor> {
    let name = "clip_grad_norm";
    ensure!(max_norm >= 0.0, name, "the limit must be 0 or more, not {max_norm}");
    attribute(Purpose::Gradients, name, || {
        let norm = gradients.norm()?;
        let [factor] = formula!(|norm; limit| (limit / (norm + 1e-6)).minimum(1.0))
            .apply(&[&norm], &[max_norm.into()])?;
        // Inlined, it would be worked out again for every element.
        factor.realize()?;
        replace(gradients, |gradient| gradient * factor.to_dtype(gradient.dtype()))?;
        Ok(norm)
    })
}

/// Limits each element of the parameters' gradients to `±limit`. On an error they are as they were.
#[track_caller]
pub fn clip_grad_value(gradients: &mut Gradients, limit: f64) -> Result<()> {
    let name = "clip_grad_value";
    ensure!(limit >= 0.0, name, "the limit must be 0 or more, not {limit}");
    attribute(Purpose::Gradients, name, || {
        replace(gradients, |gradient| gradient.clamp(-limit, limit))
    })
}

fn replace(gradients: &mut Gradients, change: impl Fn(&Tensor) -> Result<Tensor>) -> Result<()> {
    let changed =
        gradients.iter().map(|(weight, gradient)| Ok((weight.clone(), change(gradient)?)));
    let changed = changed.collect::<Result<Vec<_>>>()?;
    changed.into_iter().try_for_each(|(weight, gradient)| gradients.insert(&weight, gradient))
}
