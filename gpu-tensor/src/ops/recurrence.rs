//! A stretch of LSTM or GRU time steps as one op.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::matmul::linear;
use super::precision::{SavedFactor, factor_type};
use crate::autograd::{Flow, Op, Saved};
use crate::base::{DType, Error, Layout, Result, check_shape, ensure};
use crate::engine::Output;
use crate::primitives::recurrence::{Cell, KEPT, Span, SpanBackward, SpanForward};
use crate::tensor::{Tensor, launch};

/// The weights of one direction of one layer. Rows go by gate: input, forget, cell, output.
/// A GRU has three gates in place of those four: reset, update, new.
#[derive(Clone, Debug)]
pub struct LstmWeights {
    /// `[4 * hidden, input]`
    pub weight_ih: Tensor,
    /// `[4 * hidden, hidden]`
    pub weight_hh: Tensor,
    /// `bias_ih` and `bias_hh`, each `[4 * hidden]`.
    pub biases: Option<[Tensor; 2]>,
}

/// The op's inputs, in order.
const X: usize = 0;
const H0: usize = 1;
const C0: usize = 2;
const WEIGHT_IH: usize = 3;
const WEIGHT_HH: usize = 4;
const BIASES: [usize; 2] = [5, 6];

/// Runs an LSTM over `input`, `[steps, batch, input]`, from the state `(h, c)`, each
/// `[batch, hidden]`. Returns `h` after every step, `[steps, batch, hidden]`, and the final `c`.
/// For a single step, `input` can lack its first axis, and then so does `h`.
///
/// With `reverse` it starts at the last step. Where `active`, `bool` `[steps, batch]`, is false,
/// the state passes through unchanged. A span is evicted and rebuilt as a whole, so give a long
/// sequence in pieces. In `bf16`, `c` is `f32`, since it is a running sum.
#[track_caller]
pub fn lstm_span(
    input: &Tensor,
    (h, c): (&Tensor, &Tensor),
    weights: &LstmWeights,
    active: Option<&Tensor>,
    reverse: bool,
) -> Result<(Tensor, Tensor)> {
    run(Cell::Lstm, [input, h, c], weights, active, reverse)
}

/// [`lstm_span`] for a GRU, whose state is `h` alone. Returns `h` after every step, and the final `h`,
/// which in `bf16` is `f32`.
#[track_caller]
pub fn gru_span(
    input: &Tensor,
    h: &Tensor,
    weights: &LstmWeights,
    active: Option<&Tensor>,
    reverse: bool,
) -> Result<(Tensor, Tensor)> {
    run(Cell::Gru, [input, h, h], weights, active, reverse)
}

#[track_caller]
fn run(
    cell: Cell,
    [input, h, c]: [&Tensor; 3],
    LstmWeights { weight_ih, weight_hh, biases }: &LstmWeights,
    active: Option<&Tensor>,
    reverse: bool,
) -> Result<(Tensor, Tensor)> {
    let inputs: SmallVec<[&Tensor; 8]> =
        [input, h, c, weight_ih, weight_hh].into_iter().chain(biases.iter().flatten()).collect();
    let op = Op::new(name(cell), &inputs)?;
    let span = check(cell, &inputs, active, reverse)?;
    let Span { steps, batch, hidden, dtype, .. } = span;

    let mut operands = SmallVec::<[Cow<'_, Tensor>; 8]>::new();
    let mut saved = Vec::with_capacity(if op.is_tracked() { inputs.len() } else { 0 });
    for (index, input) in inputs.iter().enumerate() {
        operands.push(input.in_rows()?);
        if op.is_tracked() {
            let read_as = if let WEIGHT_IH | WEIGHT_HH = index { dtype } else { input.dtype() };
            saved.push(SavedFactor::new(&op, index, &operands[index], read_as)?);
        }
    }
    for (index, operand) in operands.iter_mut().enumerate() {
        let wanted = if index == C0 || BIASES.contains(&index) { dtype.widened() } else { dtype };
        if operand.dtype() != wanted {
            *operand = Cow::Owned(operand.read_as(wanted)?.contiguous()?);
        }
    }
    if biases.is_none() {
        let zeros = Tensor::zeros(&[], dtype.widened(), input.device())?
            .expand(&[cell.gates() * hidden])?;
        operands.extend([zeros.clone(), zeros].map(Cow::Owned));
    }
    operands.extend(active.map(Cow::Borrowed));
    operands[X] = Cow::Owned(by_step(&operands[X]));
    let outputs = [
        Output::contiguous(dtype, &[steps, batch, hidden]),
        Output::contiguous(dtype.widened(), &[batch, hidden]),
        Output::contiguous(dtype.widened(), &[steps - 1, batch, hidden]),
        Output::contiguous(dtype, &[steps, batch, KEPT * hidden]),
    ];
    let reads: SmallVec<[&Tensor; 8]> = operands.iter().map(|operand| &**operand).collect();
    let [mut hs, c_last, c_inner, gates] = launch(name(cell), SpanForward(span), &reads, outputs)?;

    if input.rank() == 2 {
        hs.layout = hs.layout.select(0, 0);
    }
    let mut outputs = [hs, c_last];
    if op.is_tracked() {
        let saved = SavedSpan {
            span,
            inputs: saved,
            // One step's weight gradient reads only the state before it.
            hs: (steps > 1).then(|| op.save(&outputs[0])),
            insides: [op.save(&gates), op.save(&c_inner), op.save(&outputs[1])],
            active: active.map(|active| op.save(active)),
        };
        op.finish_all(&mut outputs, move |flow| {
            if flow.is_recorded() { saved.by_composing(flow) } else { saved.backward(flow) }
        });
    }
    Ok(outputs.into())
}

/// With an axis of steps, if it is a single step that has none.
fn by_step(tensor: &Tensor) -> Tensor {
    let layout = &tensor.layout;
    tensor.with_layout(if layout.rank() == 2 { layout.unsqueeze(0) } else { layout.clone() })
}

/// The same tensor, computed now, as its gradients of every order will be. Lazy ones would fuse across
/// time steps in ever new ways, and each way is a kernel to compile.
fn stored(state: &Tensor) -> Result<Tensor> {
    let op = Op::new("state", &[state])?;
    state.realize()?;
    op.finish(state.untracked(), |flow| {
        let gradient = stored(&flow.gradient()?)?;
        flow.add(0, gradient)
    })
}

fn name(cell: Cell) -> &'static str {
    match cell {
        Cell::Lstm => "lstm",
        Cell::Gru => "gru",
    }
}

#[track_caller]
fn check(cell: Cell, inputs: &[&Tensor], active: Option<&Tensor>, reverse: bool) -> Result<Span> {
    let op = name(cell);
    let (&[.., batch, features], &[_, hidden], 2..=3) =
        (inputs[X].shape(), inputs[WEIGHT_HH].shape(), inputs[X].rank())
    else {
        let (input, weight) = (inputs[X].shape(), inputs[WEIGHT_HH].shape());
        return Err(Error::invalid(
            op,
            format!("the input {input:?} must have 2 or 3 axes, and weight_hh {weight:?} 2"),
        ));
    };
    let steps = if inputs[X].rank() == 3 { inputs[X].shape()[0] } else { 1 };
    ensure!(steps > 0 && hidden > 0, op, "it needs at least one step and one hidden unit");
    inputs[X].expect_floats(op)?;
    check_shape(op, &[steps, batch, cell.products() * hidden])?;
    let (dtype, gates) = (inputs[X].dtype().widened(), cell.gates() * hidden);
    let expected: [(&str, &[usize]); 6] = [
        ("h", &[batch, hidden]),
        ("c", &[batch, hidden]),
        ("weight_ih", &[gates, features]),
        ("weight_hh", &[gates, hidden]),
        ("bias_ih", &[gates]),
        ("bias_hh", &[gates]),
    ];
    for ((name, shape), given) in expected.into_iter().zip(&inputs[H0..]) {
        let fits = given.shape() == shape && given.dtype().widened() == dtype;
        ensure!(
            fits,
            op,
            "for the input {:?}, {name} must be {dtype} {shape:?}, not {given:?}",
            inputs[X].shape()
        );
    }
    if let Some(active) = active {
        let fits = active.shape() == [steps, batch] && active.dtype() == DType::Bool;
        ensure!(fits, op, "active must be bool [{steps}, {batch}], not {active:?}");
    }
    // If the weights differ in type, programs count on the results following this one.
    let leading = match cell {
        Cell::Lstm => WEIGHT_HH,
        Cell::Gru => WEIGHT_IH,
    };
    let dtype = factor_type(&[inputs[X], inputs[leading]]);
    let (device, masked) = (inputs[X].device(), active.is_some());
    Ok(Span {
        cell,
        steps,
        batch,
        hidden,
        dtype,
        masked,
        reverse,
        tf32: device.tf32(),
        on_chip: device.0.on_chip,
    })
}

/// What the backward pass of a span reads.
struct SavedSpan {
    span: Span,
    inputs: Vec<SavedFactor>,
    hs: Option<Saved>,
    /// The gates, `c` after every step but the last, and `c` after the last.
    insides: [Saved; 3],
    active: Option<Saved>,
}

impl SavedSpan {
    fn backward(&self, flow: &mut Flow<'_>) -> Result<()> {
        let span @ Span { cell, steps, batch, hidden, dtype, .. } = self.span;
        let [gates, c_inner, c_last] = &self.insides;
        let (gates, c_inner, c_last) =
            (flow.saved(gates)?, flow.saved(c_inner)?, flow.saved(c_last)?);
        let weight_hh = flow.saved(&self.inputs[WEIGHT_HH].saved)?;
        let weight_hh = weight_hh.read_as(dtype)?;
        let c0 = flow.saved(&self.inputs[C0].saved)?.into_dtype(dtype.widened())?;
        let zeros =
            |dtype, shape: &[usize]| Tensor::zeros(&[], dtype, weight_hh.device())?.expand(shape);
        let d_hs = flow.gradient_of(0).map_or_else(
            || zeros(dtype, &[steps, batch, hidden]),
            |d_hs| by_step(&d_hs).into_dtype(dtype),
        )?;
        let d_c_last = flow.gradient_of(1).map_or_else(
            || zeros(dtype.widened(), &[batch, hidden]),
            |it| it.into_dtype(dtype.widened()),
        )?;
        let active = self.active.as_ref().map(|active| flow.saved(active)).transpose()?;
        let mut reads = SmallVec::<[&Tensor; 8]>::from_slice(&[
            &gates, &c_inner, &c_last, &c0, &weight_hh, &d_hs, &d_c_last,
        ]);
        reads.extend(&active);
        let outputs = [
            Output::contiguous(dtype, &[steps, batch, cell.products() * hidden]),
            Output::contiguous(dtype.widened(), &[batch, hidden]),
            Output::contiguous(dtype.widened(), &[batch, hidden]),
        ];
        let [d_products, d_c0, d_h0] = launch(name(cell), SpanBackward(span), &reads, outputs)?;
        drop(reads);
        drop((c0, d_hs, d_c_last));
        flow.add(C0, d_c0)?;
        flow.add(H0, d_h0)?;

        // Some steps of a contiguous sequence, as one matrix.
        let rows = |sequence: &Tensor, start: usize, len: usize| {
            let columns = sequence.shape()[sequence.rank() - 1];
            let offset = sequence.layout.offset + start * batch * columns;
            sequence.with_layout(Layout { offset, ..Layout::contiguous(&[len * batch, columns]) })
        };
        let [d_of_x, d_of_h] = [0, cell.products() - cell.gates()].map(|first| {
            let all =
                rows(&d_products, 0, steps).layout.narrow(1, first * hidden, cell.gates() * hidden);
            d_products.with_layout(all)
        });
        let transposed = |all: &Tensor, start: usize, len: usize| {
            all.with_layout(all.layout.narrow(0, start * batch, len * batch).transpose(0, 1))
        };
        // Several steps are a batch already.
        flow.may_batch &= steps == 1;
        if flow.wants(WEIGHT_HH) {
            let h0 = flow.saved(&self.inputs[H0].saved)?;
            flow.add_product(WEIGHT_HH, &transposed(&d_of_h, span.time(0), 1), &h0)?;
            if let Some(hs) = &self.hs {
                let (later, earlier) = if span.reverse { (0, 1) } else { (1, 0) };
                let hs = rows(&flow.saved(hs)?, earlier, steps - 1);
                flow.add_product(WEIGHT_HH, &transposed(&d_of_h, later, steps - 1), &hs)?;
            }
        }
        if flow.wants(WEIGHT_IH) {
            let x = rows(&flow.saved(&self.inputs[X].saved)?, 0, steps);
            flow.add_product(WEIGHT_IH, &transposed(&d_of_x, 0, steps), &x)?;
        }
        if flow.wants(X) {
            flow.add_product(X, &d_of_x, &flow.saved(&self.inputs[WEIGHT_IH].saved)?)?;
        }
        if cell.merges() {
            flow.add_rows(&BIASES, &d_of_x)?;
        } else {
            flow.add_rows(&BIASES[..1], &d_of_x)?;
            flow.add_rows(&BIASES[1..], &d_of_h)?;
        }
        // Left lazy, these sums would fuse into the optimizer's update: a kernel for each number of spans.
        for bias in BIASES.into_iter().filter(|_| steps > 1) {
            if let Some(sum) = flow.take_sum(bias) {
                sum.realize()?;
                flow.add(bias, sum)?;
            }
        }
        Ok(())
    }

    fn by_composing(&self, flow: &mut Flow<'_>) -> Result<()> {
        let active = self.active.as_ref().map(|active| flow.saved(active)).transpose()?;
        flow.add_by_composing(&self.inputs, |inputs| {
            let Span { cell, steps, batch, hidden, .. } = self.span;
            let projected = linear(&inputs[X], &inputs[WEIGHT_IH], inputs.get(BIASES[0]))?
                .reshape(&[steps, batch, cell.gates() * hidden])?;
            let (mut h, mut c, mut hs) = (inputs[H0].clone(), inputs[C0].widened()?, Vec::new());
            for time in (0..steps).map(|step| self.span.time(step) as isize) {
                let of_x = projected.select(0, time)?.chunk(cell.gates(), 1)?;
                let of_h = linear(&h, &inputs[WEIGHT_HH], inputs.get(BIASES[1]))?
                    .chunk(cell.gates(), 1)?;
                let operands = Vec::from_iter(of_x.iter().chain(&of_h).chain([&c]));
                let [mut next_h, mut next_c] = cell.plain_step().apply(&operands, &[])?;
                if let Some(active) = &active {
                    let active = active.select(0, time)?.unsqueeze(1)?;
                    (next_h, next_c) = (active.if_else(next_h, h)?, active.if_else(next_c, c)?);
                }
                (h, c) = (stored(&next_h)?, stored(&next_c)?);
                hs.push(h.clone());
            }
            if self.span.reverse {
                hs.reverse();
            }
            Ok(vec![if inputs[X].rank() == 2 { h } else { Tensor::stack(&hs, 0)? }, c])
        })
    }
}
