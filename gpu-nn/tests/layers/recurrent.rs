//! LSTMs and GRUs.

use gpu_nn::{Gru, GruCell, Lstm, LstmCell, LstmState};
use gpu_tensor::{Result, Tensor};

use crate::harness::Case;

const LENGTHS: &[usize] = &[32, 35, 1];

fn given_state(inputs: &[Tensor]) -> Option<LstmState> {
    if let [_, h, c] = inputs { Some(LstmState { h: h.clone(), c: c.clone() }) } else { None }
}

fn check_lstm_cell(case: &Case<'_>, bias: bool) -> Result<()> {
    let cell = LstmCell::builder(2, 3).bias(bias).dtype(case.dtype).build(case.device)?;
    case.check(&cell, |inputs| {
        let LstmState { h, c } = cell.forward(&inputs[0], given_state(inputs).as_ref())?;
        Ok(vec![h, c])
    })
}

fn check_gru_cell(case: &Case<'_>, bias: bool) -> Result<()> {
    let cell = GruCell::builder(2, 3).bias(bias).dtype(case.dtype).build(case.device)?;
    case.check(&cell, |inputs| Ok(vec![cell.forward(&inputs[0], inputs.get(1))?]))
}

fn check_lstm(
    case: &Case<'_>,
    builder: gpu_nn::RecurrentBuilder<Lstm>,
    lengths: Option<&[usize]>,
) -> Result<()> {
    let lstm = builder.dtype(case.dtype).build(case.device)?;
    case.check(&lstm, |inputs| {
        let state = given_state(inputs);
        let (output, LstmState { h, c }) = match lengths {
            Some(lengths) => lstm.forward_padded(&inputs[0], lengths, state.as_ref())?,
            None => lstm.forward(&inputs[0], state.as_ref())?,
        };
        Ok(vec![output, h, c])
    })
}

fn check_gru(
    case: &Case<'_>,
    builder: gpu_nn::RecurrentBuilder<Gru>,
    lengths: Option<&[usize]>,
) -> Result<()> {
    let gru = builder.dtype(case.dtype).build(case.device)?;
    case.check(&gru, |inputs| {
        let (output, h) = match lengths {
            Some(lengths) => gru.forward_padded(&inputs[0], lengths, inputs.get(1))?,
            None => gru.forward(&inputs[0], inputs.get(1))?,
        };
        Ok(vec![output, h])
    })
}

cases! { "fixtures/recurrent.safetensors";
    lstm_cell => |case| { check_lstm_cell(case, true) }
    lstm_cell_without_bias => |case| { check_lstm_cell(case, false) }
    lstm_of_one_step => |case| { check_lstm(case, Lstm::builder(2, 3), None) }
    lstm_of_three_spans => |case| { check_lstm(case, Lstm::builder(2, 3).bias(false), None) }
    lstm_stacked_both_ways => |case| {
        check_lstm(case, Lstm::builder(1, 2).layers(2).bidirectional(true), None)
    }
    lstm_padded => |case| {
        let builder = Lstm::builder(1, 2).layers(2).bidirectional(true).batch_first(true);
        check_lstm(case, builder, Some(LENGTHS))
    }
    gru_cell => |case| { check_gru_cell(case, true) }
    gru_cell_without_bias => |case| { check_gru_cell(case, false) }
    gru_of_one_step => |case| { check_gru(case, Gru::builder(2, 3), None) }
    gru_of_three_spans => |case| { check_gru(case, Gru::builder(2, 3).bias(false), None) }
    gru_stacked_both_ways => |case| {
        check_gru(case, Gru::builder(1, 2).layers(2).bidirectional(true), None)
    }
    gru_padded => |case| {
        let builder = Gru::builder(1, 2).layers(2).bidirectional(true).batch_first(true);
        check_gru(case, builder, Some(LENGTHS))
    }
}
