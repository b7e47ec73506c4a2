//! Zeroing elements at random, with no mask in memory.

use super::random::UNIFORM;
use crate::autograd::Op;
use crate::base::{DType, Result, Scalar, ensure};
use crate::formula::formula;
use crate::tensor::Tensor;

const NAME: &str = "dropout";

/// Zeroes each element with this probability, and scales the others to keep the mean.
///
/// The mask is one draw from the device's generator. It is never stored: the gradient and any
/// recomputation make the same draw again.
#[track_caller]
pub fn dropout(input: &Tensor, probability: f64) -> Result<Tensor> {
    let valid = (0.0..=1.0).contains(&probability);
    ensure!(valid, NAME, "the dropout probability must be from 0 to 1, not {probability}");
    input.expect_floats(NAME)?;
    if probability == 0.0 {
        return Ok(input.clone());
    }
    input.device().attempt(|| masked(input, probability, input.device().generator().next_key()))
}

#[track_caller]
pub(super) fn masked(input: &Tensor, probability: f64, key: [Scalar; 2]) -> Result<Tensor> {
    let op = Op::new(NAME, &[input])?;
    let draws =
        UNIFORM.generate(NAME, input.shape(), &key, DType::F32, DType::F32, input.device())?;
    let scale = if probability < 1.0 { 1.0 / (1.0 - probability) } else { 0.0 };
    let formula = formula!(|x, kept; scale| kept.if_else(x * scale, 0.0));
    let output = formula.map(NAME, &[input, &draws.ge(probability)?], &[scale.into()])?;
    op.finish(output, move |flow| {
        let gradient = masked(&flow.gradient()?, probability, key)?;
        flow.add(0, gradient)
    })
}
