//! The time loops of an LSTM span: for each step, one matrix product and one pass over the gates.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::LazyLock;

use smallvec::SmallVec;

use super::matmul::Product;
use super::{Effort, Input, Launch, Needs, Primitive};
use crate::backend::program::Program;
use crate::backend::{Backend, RawTensor};
use crate::base::{DType, Layout, Result};
use crate::formula::Formula;

/// By whether the span is masked.
static FORWARD: LazyLock<[Formula; 2]> = LazyLock::new(|| [false, true].map(forward_step));
static BACKWARD: LazyLock<[Formula; 2]> = LazyLock::new(|| [false, true].map(backward_step));

/// A formula's address, its switch, and the types of its operands.
type Signature = (*const Formula, Option<bool>, SmallVec<[DType; 24]>);

thread_local! {
    /// Making a program takes longer than launching it, and there are only a few.
    static PROGRAMS: RefCell<Vec<(Signature, Rc<Program>)>> = const { RefCell::new(Vec::new()) };
}

/// From the two products' sum to `h`, `c` and the activated gates.
fn forward_step(masked: bool) -> Formula {
    Formula::new(|f| {
        let (sums, bias_ih, bias_hh, [c_before]) =
            (f.inputs::<4>(), f.inputs::<4>(), f.inputs::<4>(), f.inputs());
        let [input, forget, cell, output] =
            std::array::from_fn(|gate| sums[gate] + (bias_ih[gate] + bias_hh[gate]));
        let (input, forget, cell, output) =
            (input.sigmoid(), forget.sigmoid(), cell.tanh(), output.sigmoid());
        let mut c = forget * c_before + input * cell;
        let mut h = output * c.tanh();
        if masked {
            let [active, h_before] = f.inputs();
            (h, c) = (active.if_else(h, h_before), active.if_else(c, c_before));
        }
        vec![h, c, input, forget, cell, output]
    })
}

/// From the gradients of `h` and `c` to those of the gates' sums, of the `c` before, and, if
/// masked, of the `h` that passed through.
fn backward_step(masked: bool) -> Formula {
    Formula::new(|f| {
        let ([input, forget, cell, output], [c, c_before]) = (f.inputs(), f.inputs());
        let ([d_output, d_carried, d_c], [carries]) = (f.inputs(), f.scalars());
        let d_h = d_output + carries.if_else(d_carried, 0.0);
        let squashed = c.tanh();
        let d_inner = d_c + d_h * output * (1.0 - squashed * squashed);
        let mut results = vec![
            d_inner * cell * (input * (1.0 - input)),
            d_inner * c_before * (forget * (1.0 - forget)),
            d_inner * input * (1.0 - cell * cell),
            d_h * squashed * (output * (1.0 - output)),
            d_inner * forget,
        ];
        if masked {
            let [active] = f.inputs();
            results[..4].iter_mut().for_each(|d_gate| *d_gate = active.if_else(*d_gate, 0.0));
            results[4] = active.if_else(results[4], d_c);
            results.push(active.if_else(0.0, d_h));
        }
        results
    })
}

/// Those of one pass over the gates.
type Operands = SmallVec<[RawTensor; 24]>;

#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub steps: usize,
    pub batch: usize,
    pub hidden: usize,
    /// Of `h` and the gates. That of `c` and of the carried gradients is this, widened.
    pub dtype: DType,
    pub masked: bool,
    pub reverse: bool,
    pub tf32: bool,
}

/// Reads `x`, `h0`, `c0`, both weights, both biases and, if masked, `active`. Writes every `h`,
/// the last `c`, the other `c`, and the activated gates.
pub(crate) struct SpanForward(pub Span);

impl Primitive for SpanForward {
    fn needs(&self, inputs: &[Input<'_>]) -> Needs {
        self.0.needs(inputs[0].layout.shape[2] + self.0.hidden)
    }

    fn run(&self, backend: &mut dyn Backend, launch: &Launch<'_>) -> Result<()> {
        let span = self.0;
        let [x, h0, c0, weight_ih, weight_hh, bias_ih, bias_hh] = launch.inputs();
        let [hs, c_last, c_inner, gates] = launch.outputs();
        let transposed = |weight: &RawTensor| weight.view(|layout| layout.transpose(0, 1));
        let (weight_ih, weight_hh) = (transposed(weight_ih), transposed(weight_hh));
        let by_row =
            |bias: &RawTensor| bias.view(|row| row.broadcast(&[span.batch, 4 * span.hidden]));
        let biases = [by_row(bias_ih), by_row(bias_hh)];
        span.multiply(backend, [&all_rows(x), &weight_ih, &all_rows(gates)], false)?;

        let (mut h, mut c) = (h0.clone(), c0.clone());
        for step in 0..span.steps {
            let sums = span.at(gates, step);
            span.multiply(backend, [&h, &weight_hh, &sums], true)?;
            let mut operands = Operands::new();
            for all in [&sums, &biases[0], &biases[1]] {
                span.push_by_gate(all, &mut operands);
            }
            operands.push(c);
            if let Some(active) = launch.inputs.get(7) {
                operands.extend([span.mask(active, step), h]);
            }
            (h, c) = (span.at(hs, step), span.cell(c_inner, c_last, step));
            operands.push(h.clone());
            operands.push(c.clone());
            span.push_by_gate(&sums, &mut operands);
            span.evaluate(backend, &FORWARD, &operands, None)?;
        }
        Ok(())
    }
}

/// Reads the gates, the other `c`, the last `c`, `c0`, `weight_hh`, the gradients of every `h`
/// and of the last `c`, and, if masked, `active`. Writes the gradients of the gates' sums and of
/// `c0`, and uses its third output for that of `h`: if masked, it ends as what passes to `h0`.
pub(crate) struct SpanBackward(pub Span);

impl Primitive for SpanBackward {
    fn needs(&self, _: &[Input<'_>]) -> Needs {
        self.0.needs(self.0.hidden)
    }

    fn run(&self, backend: &mut dyn Backend, launch: &Launch<'_>) -> Result<()> {
        let span = self.0;
        let [gates, c_inner, c_last, c0, weight_hh, d_hs, d_c_last] = launch.inputs();
        let [d_gates, d_c, d_carried] = launch.outputs();
        for step in (0..span.steps).rev() {
            let (carries, d_output) = (step + 1 < span.steps, span.at(d_hs, step));
            let c_before =
                if step == 0 { c0.clone() } else { span.cell(c_inner, c_last, step - 1) };
            let arriving = if carries { [d_carried, d_c] } else { [&d_output, d_c_last] };
            let mut operands = Operands::new();
            span.push_by_gate(&span.at(gates, step), &mut operands);
            operands.push(span.cell(c_inner, c_last, step));
            operands.push(c_before);
            operands.extend([&d_output].into_iter().chain(arriving).cloned());
            operands.extend(launch.inputs.get(7).map(|active| span.mask(active, step)));
            let d_sums = span.at(d_gates, step);
            span.push_by_gate(&d_sums, &mut operands);
            operands.push(d_c.clone());
            operands.extend(span.masked.then(|| d_carried.clone()));
            span.evaluate(backend, &BACKWARD, &operands, Some(carries))?;
            if step > 0 {
                span.multiply(backend, [&d_sums, weight_hh, d_carried], span.masked)?;
            }
        }
        Ok(())
    }
}

impl Span {
    /// Where in the sequence the `step`-th step is.
    pub fn time(self, step: usize) -> usize {
        if self.reverse { self.steps - 1 - step } else { step }
    }

    /// For products of the gates with `columns` columns. Each step launches a product and the
    /// gates' formula, and each of those passes over the step's gates.
    fn needs(self, columns: usize) -> Needs {
        let gates = 4 * self.batch * self.hidden;
        let flops = 2.0 * (self.steps * gates) as f64 * columns as f64;
        let products = Effort::default().products(flops, self.dtype, self.tf32);
        let effort = products.launches(2 * self.steps, 2 * gates * self.dtype.size());
        Needs { effort, ..Needs::default() }
    }

    /// `operands` are the inputs and then the outputs.
    fn evaluate(
        self,
        backend: &mut dyn Backend,
        formulas: &'static [Formula; 2],
        operands: &[RawTensor],
        switch: Option<bool>,
    ) -> Result<()> {
        let formula = &formulas[usize::from(self.masked)];
        let signature: Signature =
            (formula, switch, operands.iter().map(|operand| operand.dtype).collect());
        let program = PROGRAMS.with_borrow_mut(|programs| {
            if let Some((_, program)) = programs.iter().find(|(known, _)| *known == signature) {
                return Rc::clone(program);
            }
            let (inputs, outputs) = signature.2.split_at(formula.inputs());
            let scalars = switch.map(Into::into);
            let program =
                formula.program(inputs.iter().copied(), scalars.as_slice(), self.dtype.widened());
            let program = Rc::new(program.stored_as(outputs.iter().copied()));
            programs.push((signature, Rc::clone(&program)));
            program
        });
        let (inputs, outputs) = operands.split_at(formula.inputs());
        backend.evaluate(&program, inputs, outputs)
    }

    fn multiply(
        self,
        backend: &mut dyn Backend,
        matrices: [&RawTensor; 3],
        accumulate: bool,
    ) -> Result<()> {
        Product { accumulate, tf32: self.tf32, output: matrices[2].dtype }
            .multiply(backend, matrices, None)
    }

    fn at(self, sequence: &RawTensor, step: usize) -> RawTensor {
        sequence.view(|layout| layout.select(0, self.time(step)))
    }

    /// `c` after `step`. The last is a tensor of its own, so the next span does not hold the rest.
    fn cell(self, inner: &RawTensor, last: &RawTensor, step: usize) -> RawTensor {
        if step + 1 == self.steps {
            last.clone()
        } else {
            inner.view(|layout| layout.select(0, step))
        }
    }

    fn push_by_gate(self, gates: &RawTensor, operands: &mut Operands) {
        let mut gate = gates.view(|layout| layout.narrow(1, 0, self.hidden));
        for _ in 0..4 {
            operands.push(gate.clone());
            gate.layout.offset += self.hidden * gate.layout.strides[1];
        }
    }

    fn mask(self, active: &RawTensor, step: usize) -> RawTensor {
        self.at(active, step).view(|row| row.unsqueeze(1).broadcast(&[self.batch, self.hidden]))
    }
}

/// A contiguous `[steps, batch, columns]` as one matrix.
fn all_rows(sequence: &RawTensor) -> RawTensor {
    let shape = [sequence.shape()[0] * sequence.shape()[1], sequence.shape()[2]];
    sequence.view(|layout| Layout { offset: layout.offset, ..Layout::contiguous(&shape) })
}
