//! Normalising over the last axis, as a transformer does twice in each block.

use super::KeepDim;
use super::map::Wanted;
use super::normalize::checked_affine;
use crate::autograd::{Flow, Op};
use crate::base::{DType, Result, ensure, scope};
use crate::engine::Output;
use crate::formula::formula;
use crate::primitives::row_norm::{COLUMNS, PACK, RowNormGradients, run_length};
use crate::tensor::{Tensor, launch_all};

const NAME: &str = "rms_norm";

/// `input / sqrt(mean(input²) + epsilon) * weight`, over the last axis, which `weight` has the size of.
#[track_caller]
pub fn rms_norm(input: &Tensor, weight: &Tensor, epsilon: f64) -> Result<Tensor> {
    let _scope = scope::composite(NAME);
    let shapes = [input.shape(), weight.shape()];
    let fits = matches!(shapes, [[.., size], [other]] if size == other);
    ensure!(fits, NAME, "it takes [..., size] and [size], not {shapes:?}");
    checked_affine(input, Some(weight), None, epsilon)?;
    let composed = move |x: &Tensor, w: &Tensor| -> Result<_> {
        let scale = (x.widened()?.square()?.mean(KeepDim(-1))? + epsilon)?.rsqrt()?;
        let formula = formula!(|x, scale, w| x * scale * w);
        Ok((formula.map_as(NAME, &[x, &scale, w], &[], Wanted::dtype(x.dtype()))?, scale))
    };
    if !suits_kernel(input, weight) {
        return Ok(composed(input, weight)?.0);
    }
    let op = Op::new(NAME, &[input, weight])?;
    let (output, scale) = composed(input, weight)?;
    let (inputs, scale) = ([op.save_input(0, input), op.save_input(1, weight)], op.save(&scale));
    op.finish(output, move |flow| {
        if flow.is_recorded() {
            return flow
                .add_by_composing(&inputs, |inputs| Ok(vec![composed(&inputs[0], &inputs[1])?.0]));
        }
        add_gradients(
            flow,
            &flow.saved(&inputs[0])?,
            &flow.saved(&inputs[1])?,
            &flow.saved(&scale)?,
            None,
        )
    })
}

/// Whether [`add_gradients`] takes these.
pub(super) fn suits_kernel(x: &Tensor, weight: &Tensor) -> bool {
    let fits = matches!((x.shape(), weight.shape()), ([.., size], [other]) if size == other && size % PACK == 0 && COLUMNS.contains(size));
    fits && x.dtype().widened() == DType::F32 && x.is_contiguous() && !x.is_empty()
}

/// For an op whose inputs are `x`, `weight` and, if it has a `mean`, a bias.
pub(super) fn add_gradients(
    flow: &mut Flow<'_>,
    x: &Tensor,
    weight: &Tensor,
    scale: &Tensor,
    mean: Option<&Tensor>,
) -> Result<()> {
    let (columns, rows) = (weight.len(), x.len() / weight.len());
    let aligned = |tensor: &Tensor, shape: &[usize]| {
        let tensor = tensor.in_rows()?.reshape(shape)?;
        if tensor.layout.offset % PACK == 0 { Ok(tensor) } else { tensor.copy() }
    };
    let mut inputs = vec![
        aligned(x, &[rows, columns])?,
        aligned(&flow.gradient()?.unwidened(), &[rows, columns])?,
        aligned(&weight.widened()?, &[columns])?,
        aligned(scale, &[rows])?,
        aligned(mean.unwrap_or(scale), &[rows])?,
    ];
    inputs.extend(flow.take_sum(0).map(|earlier| aligned(&earlier, &[rows, columns])).transpose()?);
    let sums = (1..3).rfind(|&input| flow.wants(input)).unwrap_or(0);
    let mut outputs =
        vec![Output::contiguous(DType::F32, &[rows.div_ceil(run_length(rows)), columns]); 1 + sums];
    outputs[0] = Output::contiguous(x.dtype(), &[rows, columns]);
    let primitive = RowNormGradients { is_centred: mean.is_some() };
    let results = launch_all(NAME, primitive, &Vec::from_iter(&inputs), &outputs)?;
    for (input, result) in results.into_iter().enumerate() {
        flow.add(input, if input == 0 { result.reshape(x.shape())? } else { result })?;
    }
    Ok(())
}
