//! Gated recurrent units.

use gpu_tensor::fused::{gru_span, linear};
use gpu_tensor::{DType, Purpose, Result, Tensor, attribute};

use super::unroll::{Sequence, Span, hidden_size, join};
use super::{RecurrentOptions, RecurrentWeights};

/// Reset, update and new.
pub(super) const GATES: usize = 3;

/// One GRU step on `input`, `[batch, features]`, from `h`, `[batch, hidden]`, or from zeros.
#[track_caller]
pub fn gru_cell(input: &Tensor, h: Option<&Tensor>, weights: &RecurrentWeights) -> Result<Tensor> {
    let (name, shape) = ("gru_cell", input.shape());
    attribute(Purpose::Activations, name, || {
        ensure!(shape.len() == 2, name, "the input must be [batch, features], not {shape:?}");
        let needed = [shape[0], hidden_size(name, input, weights)?];
        let zeros = || Tensor::zeros(&needed, input.dtype(), input.device());
        let h = h.cloned().map_or_else(zeros, Ok)?;
        ensure!(h.shape() == needed, name, "h must be {needed:?}, not {:?}", h.shape());
        Ok(advance(&Span { input, weights, active: None, reverse: false }, &h)?.1)
    })
}

/// A GRU over `input`, as [`lstm`](super::lstm()) is an LSTM. Its state is `h` alone.
#[track_caller]
pub fn gru(
    input: &Tensor,
    lengths: Option<&[usize]>,
    h: Option<&Tensor>,
    weights: &[RecurrentWeights],
    options: RecurrentOptions,
) -> Result<(Tensor, Tensor)> {
    attribute(Purpose::Activations, "gru", || {
        let sequence = Sequence::new("gru", input, weights, options)?;
        let mut states = sequence.initial("h", h)?;
        let output = sequence.unroll(lengths, &mut states, |span, h| {
            let (hs, last) = advance(span, &h.squeeze(0)?)?;
            *h = last.unsqueeze(0)?;
            Ok(hs)
        })?;
        Ok((output, join(states)?))
    })
}

/// [`gru_span`], and a case that it refuses but released programs count on.
#[track_caller]
fn advance(span: &Span<'_>, h: &Tensor) -> Result<(Tensor, Tensor)> {
    let &Span { input, weights, active, reverse } = span;
    let RecurrentWeights { weight_ih, weight_hh, biases } = weights;

    // If one weight alone is `f64`, so is the state. The outputs follow the input's product.
    let is_f64 = |weight: &Tensor| weight.dtype() == DType::F64;
    if is_f64(weight_ih) != is_f64(weight_hh) {
        let dtype = linear(&input.narrow(0, 0, 0)?, weight_ih, None)?.dtype();
        let wide = |tensor: &Tensor| tensor.to_dtype(DType::F64);
        let biases = match biases {
            Some([ih, hh]) => Some([wide(ih)?, wide(hh)?]),
            None => None,
        };
        let (weight_ih, weight_hh) = (wide(weight_ih)?, wide(weight_hh)?);
        let weights = RecurrentWeights { weight_ih, weight_hh, biases };
        let (hs, last) = gru_span(&wide(input)?, &wide(h)?, &weights, active, reverse)?;
        return Ok((hs.to_dtype(dtype)?, last));
    }
    gru_span(input, h, weights, active, reverse)
}
