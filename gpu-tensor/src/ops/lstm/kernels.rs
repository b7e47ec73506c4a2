//! The time loops of an LSTM span: for each step, one matrix product and one pass over the gates.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::LazyLock;

use smallvec::SmallVec;

use crate::backend::program::Program;
use crate::backend::{Backend, Matmul, Operand};
use crate::dtype::DType;
use crate::engine::{Effort, Kernel};
use crate::error::Result;
use crate::formula::Formula;
use crate::layout::Layout;
use crate::ops::matmul::batch_of;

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
type Operands = SmallVec<[Operand; 24]>;

#[derive(Clone, Copy)]
pub(super) struct Span {
    pub steps: usize,
    pub batch: usize,
    pub hidden: usize,
    /// Of `h` and the gates. That of `c` and of the carried gradients is this, widened.
    pub dtype: DType,
    pub masked: bool,
    pub reverse: bool,
    pub tf32: bool,
}

impl Span {
    /// Where in the sequence the `step`-th step is.
    pub fn time(self, step: usize) -> usize {
        if self.reverse { self.steps - 1 - step } else { step }
    }

    /// For products of the gates with `columns` columns. Each step launches a product and the
    /// gates' formula, and each of those passes over the step's gates.
    pub fn effort(self, columns: usize) -> Effort {
        let gates = 4 * self.batch * self.hidden;
        let flops = 2.0 * (self.steps * gates) as f64 * columns as f64;
        let products = Effort::default().products(flops, self.dtype, self.tf32);
        products.launches(2 * self.steps, 2 * gates * self.dtype.size())
    }

    /// Reads `x`, `h0`, `c0`, both weights, both biases and, if masked, `active`. Writes every `h`,
    /// the last `c`, the other `c`, and the activated gates.
    pub fn forward(self) -> Kernel {
        Kernel::new(move |launch| {
            let [x, h0, c0, weight_ih, weight_hh, bias_ih, bias_hh] = launch.inputs();
            let [hs, c_last, c_inner, gates] = launch.outputs();
            let transposed = |weight: &Operand| weight.view(|layout| layout.transpose(0, 1));
            let (weight_ih, weight_hh) = (transposed(weight_ih), transposed(weight_hh));
            let by_row =
                |bias: &Operand| bias.view(|row| row.broadcast(&[self.batch, 4 * self.hidden]));
            let biases = [by_row(bias_ih), by_row(bias_hh)];
            self.multiply(launch.backend, [&all_rows(x), &weight_ih, &all_rows(gates)], false)?;

            let (mut h, mut c) = (h0.clone(), c0.clone());
            for step in 0..self.steps {
                let sums = self.at(gates, step);
                self.multiply(launch.backend, [&h, &weight_hh, &sums], true)?;
                let mut operands = Operands::new();
                for all in [&sums, &biases[0], &biases[1]] {
                    self.push_by_gate(all, &mut operands);
                }
                operands.push(c);
                if let Some(active) = launch.inputs.get(7) {
                    operands.extend([self.mask(active, step), h]);
                }
                (h, c) = (self.at(hs, step), self.cell(c_inner, c_last, step));
                operands.push(h.clone());
                operands.push(c.clone());
                self.push_by_gate(&sums, &mut operands);
                self.evaluate(launch.backend, &FORWARD, &operands, None)?;
            }
            Ok(())
        })
    }

    /// Reads the gates, the other `c`, the last `c`, `c0`, `weight_hh`, the gradients of every `h`
    /// and of the last `c`, and, if masked, `active`. Writes the gradients of the gates' sums and of
    /// `c0`, and uses its third output for that of `h`: if masked, it ends as what passes to `h0`.
    pub fn backward(self) -> Kernel {
        Kernel::new(move |launch| {
            let [gates, c_inner, c_last, c0, weight_hh, d_hs, d_c_last] = launch.inputs();
            let [d_gates, d_c, d_carried] = launch.outputs();
            for step in (0..self.steps).rev() {
                let (carries, d_output) = (step + 1 < self.steps, self.at(d_hs, step));
                let c_before =
                    if step == 0 { c0.clone() } else { self.cell(c_inner, c_last, step - 1) };
                let arriving = if carries { [d_carried, d_c] } else { [&d_output, d_c_last] };
                let mut operands = Operands::new();
                self.push_by_gate(&self.at(gates, step), &mut operands);
                operands.push(self.cell(c_inner, c_last, step));
                operands.push(c_before);
                operands.extend([&d_output].into_iter().chain(arriving).cloned());
                operands.extend(launch.inputs.get(7).map(|active| self.mask(active, step)));
                let d_sums = self.at(d_gates, step);
                self.push_by_gate(&d_sums, &mut operands);
                operands.push(d_c.clone());
                operands.extend(self.masked.then(|| d_carried.clone()));
                self.evaluate(launch.backend, &BACKWARD, &operands, Some(carries))?;
                if step > 0 {
                    self.multiply(launch.backend, [&d_sums, weight_hh, d_carried], self.masked)?;
                }
            }
            Ok(())
        })
    }

    /// `operands` are the inputs and then the outputs.
    fn evaluate(
        self,
        backend: &mut dyn Backend,
        formulas: &'static [Formula; 2],
        operands: &[Operand],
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
        [a, b, output]: [&Operand; 3],
        accumulate: bool,
    ) -> Result<()> {
        let (a, b, output) = (&batch_of(a), &batch_of(b), &batch_of(output));
        backend.matmul(&Matmul { a, b, bias: None, output, accumulate, tf32: self.tf32 })
    }

    fn at(self, sequence: &Operand, step: usize) -> Operand {
        sequence.view(|layout| layout.select(0, self.time(step)))
    }

    /// `c` after `step`. The last is a tensor of its own, so the next span does not hold the rest.
    fn cell(self, inner: &Operand, last: &Operand, step: usize) -> Operand {
        if step + 1 == self.steps {
            last.clone()
        } else {
            inner.view(|layout| layout.select(0, step))
        }
    }

    fn push_by_gate(self, gates: &Operand, operands: &mut Operands) {
        let mut gate = gates.view(|layout| layout.narrow(1, 0, self.hidden));
        for _ in 0..4 {
            operands.push(gate.clone());
            gate.layout.offset += self.hidden * gate.layout.strides[1];
        }
    }

    fn mask(self, active: &Operand, step: usize) -> Operand {
        self.at(active, step).view(|row| row.unsqueeze(1).broadcast(&[self.batch, self.hidden]))
    }
}

/// A contiguous `[steps, batch, columns]` as one matrix.
fn all_rows(sequence: &Operand) -> Operand {
    let shape = [sequence.shape()[0] * sequence.shape()[1], sequence.shape()[2]];
    sequence.view(|layout| Layout { offset: layout.offset, ..Layout::contiguous(&shape) })
}
