//! Scaled dot-product attention.

mod options;

use smallvec::SmallVec;

use super::KeepDim;
use super::dropout::masked;
use super::precision::factor_type;
use crate::autograd::Op;
use crate::base::{DType, Error, Layout, Result, check_shape, ensure, scope};
use crate::engine::Output;
use crate::primitives::attention::{Attention, Dropout};
use crate::tensor::{Tensor, launch};
pub use options::AttentionOptions;
use options::Limits;

const NAME: &str = "attention";
/// Places are compared as `f32`.
const MAX_LENGTH: usize = 1 << 24;
/// The kernels move `bf16` in eights.
const ALIGNMENT: usize = 8;

/// `softmax(query · keyᵀ * scale) · value`, in memory that is linear in the length.
///
/// `query` is `[batch, heads, queries, size]`, `key` is `[batch, key_heads, keys, size]`, and `value`
/// is like `key` but for its size, which the result has. Each key head serves `heads / key_heads`
/// neighbouring heads. The result's heads lie side by side, so `transpose(1, 2)` makes it contiguous.
///
/// A query with no key to attend to gives zeros. Lengths are below 2²⁴. A gradient of its gradient
/// stores all the scores.
///
/// ```
/// # use gpu_tensor::{DType, Device, Tensor, fused::{AttentionOptions, attention}};
/// let x = Tensor::randn(&[2, 4, 100, 16], DType::F32, &Device::cpu().open()?)?;
/// let y = attention(&x, &x, &x, &AttentionOptions::new().causal(true))?;
/// // The first query has only its own key.
/// assert_eq!(y.select(2, 0)?.to_vec::<f32>()?, x.select(2, 0)?.to_vec::<f32>()?);
/// # Ok::<(), gpu_tensor::Error>(())
/// ```
#[track_caller]
pub fn attention(
    query: &Tensor,
    key: &Tensor,
    value: &Tensor,
    options: &AttentionOptions,
) -> Result<Tensor> {
    let _scope = scope::composite(NAME);
    let scores = check(query, key, value)?;
    options.check(scores, query.dtype())?;
    let (device, [size, value_size]) = (query.device(), [query, value].map(|it| it.shape()[3]));
    device.attempt(|| {
        let (dtype, probability) = (factor_type(&[query, key, value]), options.dropout);
        let dropout = (probability > 0.0)
            .then(|| Dropout { probability, key: device.generator().next_key() });
        let scale = options.scale.unwrap_or((size.max(1) as f64).sqrt().recip());
        let settings = Attention {
            backward: false,
            scale,
            causal: options.causal,
            dropout,
            tf32: device.tf32(),
        };
        let (limits, mask) = (Limits::new(options, query, scores[3])?, options.mask.as_ref());
        let learns_mask = mask.is_some_and(Tensor::requires_grad) && scope::is_grad_enabled();
        if learns_mask || [query, key, value].iter().any(|operand| operand.is_empty()) {
            return composed(settings, [query, key, value], &limits.of_queries()?, mask);
        }
        let padded = |operand: &Tensor| match dtype {
            DType::Bf16 => operand.pad(
                3,
                [0, size.max(value_size).next_multiple_of(ALIGNMENT) - operand.shape()[3]],
                0,
            ),
            _ => Ok(operand.clone()),
        };
        let mask = mask.map(|mask| mask.untracked().expand(&scores)).transpose()?;
        fused(settings, [&padded(query)?, &padded(key)?, &padded(value)?], &limits, mask)?
            .narrow(3, 0, value_size)
    })
}

/// Returns the shape of the scores.
#[track_caller]
fn check(query: &Tensor, key: &Tensor, value: &Tensor) -> Result<[usize; 4]> {
    let shapes = [query, key, value].map(Tensor::shape);
    let scores = match shapes {
        [
            &[batch, heads, queries, size],
            key @ &[key_batch, key_heads, keys, key_size],
            value @ [_, _, _, _],
        ] if (batch, size) == (key_batch, key_size)
            && key[..3] == value[..3]
            && key_heads > 0
            && heads % key_heads == 0 =>
        {
            [batch, heads, queries, keys]
        }
        _ => {
            let wanted = "[batch, heads, queries, size] and two of [batch, key_heads, keys, size], where key_heads divides heads";
            return Err(Error::invalid(NAME, format!("it takes {wanted}, not {shapes:?}")));
        }
    };
    query.expect_floats(NAME)?;
    for other in [key, value].map(Tensor::dtype) {
        ensure!(
            other.widened() == query.dtype().widened(),
            NAME,
            "the query is {}, but the key or the value is {other}",
            query.dtype()
        );
    }
    let longest = scores[2].max(scores[3]);
    ensure!(longest < MAX_LENGTH, NAME, "a length of {longest} is not below {MAX_LENGTH}");
    check_shape(NAME, &scores).map(|()| scores)
}

#[track_caller]
fn fused(
    settings: Attention,
    operands: [&Tensor; 3],
    limits: &Limits,
    mask: Option<Tensor>,
) -> Result<Tensor> {
    let (op, dtype, [query, key, value]) =
        (Op::new(NAME, &operands)?, factor_type(&operands), operands);
    let [batch, heads, queries, _] = query.dims()?;
    let spans = limits.of_queries()?.expand(&[batch, heads, queries, 2])?;
    let read = [aligned(query, dtype)?, aligned(key, dtype)?, aligned(value, dtype)?];
    let inputs: SmallVec<[&Tensor; 5]> = read.iter().chain([&spans]).chain(&mask).collect();
    let outputs = [
        heads_side_by_side(dtype, &[batch, heads, queries, value.shape()[3]]),
        Output::contiguous(dtype.widened(), &[batch, heads, queries, 1]),
    ];
    let [output, log_sums] = launch(NAME, settings, &inputs, outputs)?;
    if !op.is_tracked() {
        return Ok(output);
    }

    let key_spans = limits.of_keys()?.expand(&[&key.shape()[..3], &[2]].concat())?;
    let operands = [0, 1, 2].map(|index| op.save_input(index, operands[index]));
    let (others, mask) = (
        [&spans, &key_spans, &output, &log_sums].map(|it| op.save(it)),
        mask.as_ref().map(|mask| op.save(mask)),
    );
    op.finish(output, move |flow| {
        let [spans, key_spans, output, log_sums] = others.each_ref().map(|saved| flow.saved(saved));
        let (spans, mask) = (spans?, mask.as_ref().map(|mask| flow.saved(mask)).transpose()?);
        if flow.is_recorded() {
            return flow.add_by_composing(&operands, |it| {
                Ok(vec![composed(settings, [&it[0], &it[1], &it[2]], &spans, mask.as_ref())?])
            });
        }
        let [query, key, value] =
            operands.each_ref().map(|saved| aligned(&flow.saved(saved)?, dtype));
        let (read, gradient) = ([query?, key?, value?], aligned(&flow.gradient()?, dtype)?);
        let dots = (gradient.widened()? * output?)?.sum(KeepDim(3))?.contiguous()?;
        let back = [spans, key_spans?, gradient, log_sums?, dots];
        let inputs: SmallVec<[&Tensor; 9]> = read.iter().chain(&back).chain(&mask).collect();
        let outputs = read.each_ref().map(|operand| heads_side_by_side(dtype, operand.shape()));
        let gradients = launch(NAME, Attention { backward: true, ..settings }, &inputs, outputs)?;
        gradients
            .into_iter()
            .enumerate()
            .try_for_each(|(input, gradient)| flow.add(input, gradient))
    })
}

fn heads_side_by_side(dtype: DType, shape: &[usize]) -> Output {
    Output { dtype, layout: Layout::dense(shape, &[0, 2, 1, 3]) }
}

/// `operand` as `dtype`, and if that is `bf16`, with rows that the kernels can move.
fn aligned(operand: &Tensor, dtype: DType) -> Result<Tensor> {
    let operand = operand.read_as(dtype)?;
    let Layout { strides, offset, .. } = &operand.layout;
    if dtype != DType::Bf16
        || strides[3] == 1
            && (offset | strides[0] | strides[1] | strides[2]).is_multiple_of(ALIGNMENT)
    {
        return Ok(operand.into_owned());
    }
    let copy = operand.transpose(1, 2)?.contiguous()?.copy()?;
    Ok(copy.with_layout(heads_side_by_side(dtype, operand.shape()).layout))
}

/// The same from differentiable ops.
fn composed(
    settings: Attention,
    [query, key, value]: [&Tensor; 3],
    spans: &Tensor,
    mask: Option<&Tensor>,
) -> Result<Tensor> {
    let ([batch, heads, queries, size], [_, key_heads, keys, value_size]) =
        (query.dims()?, value.dims()?);
    let rows = heads / key_heads * queries;
    let scores = query.reshape(&[batch, key_heads, rows, size])?.matmul(&key.t()?)?;
    let mut scores = (scores.reshape(&[batch, heads, queries, keys])?.widened()? * settings.scale)?;
    let places = Tensor::arange(keys, query.device())?;
    let mut counts =
        places.ge(spans.narrow(3, 0, 1)?)?.logical_and(places.lt(spans.narrow(3, 1, 1)?)?)?;
    match mask {
        Some(mask) if mask.dtype() == DType::Bool => counts = counts.logical_and(mask)?,
        Some(bias) => scores = (scores + bias)?,
        None => {}
    }
    let scores = counts.if_else(scores, f64::NEG_INFINITY)?;
    let has_key = scores.ne(f64::NEG_INFINITY)?.any(KeepDim(3))?;
    let mut shares = has_key.if_else(has_key.if_else(scores, 0)?.softmax(3)?, 0)?;
    if let Some(Dropout { probability, key }) = settings.dropout {
        shares = masked(&shares, probability, key)?;
    }
    shares
        .reshape(&[batch, key_heads, rows, keys])?
        .matmul(value)?
        .reshape(&[batch, heads, queries, value_size])
}
