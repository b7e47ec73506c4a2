//! Gated recurrent units.

use gpu_tensor::fused::gru_span;
use gpu_tensor::{Purpose, Result, Tensor, attribute};

use super::unroll::{Sequence, hidden_size, join};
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
        Ok(gru_span(input, &h, weights, None, false)?.1)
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
            let (hs, last) =
                gru_span(span.input, &h.squeeze(0)?, span.weights, span.active, span.reverse)?;
            *h = last.unsqueeze(0)?;
            Ok(hs)
        })?;
        Ok((output, join(states)?))
    })
}
