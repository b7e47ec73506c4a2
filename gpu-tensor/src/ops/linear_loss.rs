//! A linear layer and its cross-entropy, for a block of rows at a time.
//!
//! The logits of a language model are its largest tensor by far. Here a block of them is made, turned
//! into its own gradient in place, multiplied back, and dropped. That can be done on the way forward,
//! because the result is one number: its own gradient will only scale the others.

use super::matmul::linear;
use super::precision::factor_type;
use super::softmax::cross_entropy;
use crate::autograd::Op;
use crate::base::scope::{Leasing, Scope, no_grad};
use crate::base::{Result, ensure, scope};
use crate::engine::Output;
use crate::primitives::softmax::CrossEntropy;
use crate::tensor::{Tensor, launch};

const NAME: &str = "linear_cross_entropy";
/// Each block reads and writes the weight's whole gradient, which a product over this many rows hides.
const ROWS: usize = 2048;
/// Tensor cores are quickest with the classes in multiples of this.
const CLASS_ALIGNMENT: usize = 64;

/// The sum of the [`cross_entropy`] of [`linear`]'s results, which holds the logits of at most 2,048 rows
/// at a time. `input` is `[rows, features]`, `weight` is `[classes, features]` and `targets` is `[rows]`.
///
/// The gradients are computed with the loss, so evaluate under [`no_grad`]. A gradient of
/// those gradients stores all the logits.
#[track_caller]
pub fn linear_cross_entropy(
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    targets: &Tensor,
    ignored: Option<i64>,
) -> Result<Tensor> {
    let _scope = scope::composite(NAME);
    let shapes = [input, weight, targets].map(Tensor::shape);
    let fits =
        matches!(shapes, [&[rows, _], &[classes, _], &[count]] if rows == count && classes > 0);
    ensure!(
        fits,
        NAME,
        "it takes [rows, features], [classes, features] and [rows], not {shapes:?}"
    );
    let whole = move |operands: &[&Tensor], targets: &Tensor| {
        cross_entropy(
            &linear(operands[0], operands[1], operands.get(2).copied())?,
            targets,
            ignored,
        )?
        .sum(..)
    };
    let operands = Vec::from_iter([input, weight].into_iter().chain(bias));
    if input.shape()[0] <= ROWS {
        return whole(&operands, targets);
    }
    // No rows at all check the operands against each other.
    no_grad(|| linear(&input.narrow(0, 0, 0)?, weight, bias))?;

    let op = Op::new(NAME, &operands)?;
    let (loss, gradients) = in_blocks(&op, input, weight, bias, targets, ignored)?;
    let gradients = gradients.map(|gradient| gradient.map(|gradient| op.save(&gradient)));
    let (saved, targets) = (
        Vec::from_iter(operands.iter().enumerate().map(|(at, it)| op.save_input(at, it))),
        op.save(targets),
    );
    op.finish(loss, move |flow| {
        if flow.is_recorded() {
            let targets = flow.saved(&targets)?;
            return flow.add_by_composing(&saved, |operands| {
                Ok(vec![whole(&Vec::from_iter(operands), &targets)?])
            });
        }
        let factor = flow.gradient()?;
        for (input, gradient) in gradients.iter().enumerate() {
            if let Some(gradient) = gradient {
                flow.add(input, (flow.saved(gradient)? * &factor)?)?;
            }
        }
        Ok(())
    })
}

/// The loss, and the gradients that `op` tracks.
fn in_blocks(
    op: &Op,
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    targets: &Tensor,
    ignored: Option<i64>,
) -> Result<(Tensor, [Option<Tensor>; 3])> {
    // These are gradients, which are never rebuilt. With no history kept, each can work in place.
    let _scope = scope::enter(Scope { leasing: Leasing::Never, ..scope::current() });
    let (rows, classes, dtype) =
        (input.shape()[0], weight.shape()[0], factor_type(&[input, weight]));
    // Further classes have no weights and a bias of -infinity, so they never take a share.
    let further = if dtype == dtype.widened() && !input.device().tf32() {
        0
    } else {
        classes.next_multiple_of(CLASS_ALIGNMENT) - classes
    };
    let factors = weight.read_as(dtype)?.pad(0, [0, further], 0)?;
    let zeros =
        (further > 0).then(|| Tensor::zeros(&[classes], dtype, input.device())).transpose()?;
    let bias = bias
        .or(zeros.as_ref())
        .map(|bias| bias.pad(0, [0, further], f64::NEG_INFINITY))
        .transpose()?;

    let targets = targets.as_indices(NAME)?.contiguous()?;
    let step = rows.div_ceil(rows.div_ceil(ROWS)).next_multiple_of(8);
    let (mut losses, mut for_input, mut for_weight, mut for_bias) =
        (Vec::new(), Vec::new(), None::<Tensor>, Vec::new());
    for start in (0..rows).step_by(step) {
        let own = |all: &Tensor| all.narrow(0, start, step.min(rows - start));
        let block = own(input)?.to_dtype(dtype)?;
        let logits = linear(&block, &factors, bias.as_ref())?;
        let outputs = [
            Output::contiguous(dtype, logits.shape()),
            Output::contiguous(dtype.widened(), &logits.shape()[..1]),
        ];
        let [slopes, loss] = launch(
            NAME,
            CrossEntropy { ignored, classes, in_place: true },
            &[&logits, &own(&targets)?],
            outputs,
        )?;
        drop(logits);
        slopes.realize()?;
        losses.push(loss);
        if op.tracks(0) {
            for_input.push(slopes.multiply_as(&factors, input.dtype())?);
        }
        if op.tracks(1) {
            for_weight = Some(match for_weight {
                Some(total) => total.add_product(&slopes.t()?, &block)?,
                None => slopes.t()?.multiply_as(&block, dtype.widened())?,
            });
        }
        if op.tracks(2) {
            for_bias.push(slopes.narrow(1, 0, classes)?.sum(0)?);
        }
    }
    let for_input = op.tracks(0).then(|| Tensor::cat(&for_input, 0)).transpose()?;
    let for_weight = for_weight.map(|total| total.narrow(0, 0, classes)).transpose()?;
    let for_bias = op.tracks(2).then(|| Tensor::stack(&for_bias, 0)?.sum(0)).transpose()?;
    Ok((Tensor::cat(&losses, 0)?.sum(..)?, [for_input, for_weight, for_bias]))
}
