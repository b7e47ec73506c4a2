//! A span on any back end: for each step, one matrix product and one pass over the gates.

use std::cell::RefCell;
use std::rc::Rc;

use smallvec::SmallVec;

use super::Span;
use super::cell::{BACKWARD, FORWARD, Variants};
use crate::backend::program::Program;
use crate::backend::{Backend, RawTensor};
use crate::base::{DType, Layout, Result};
use crate::formula::Formula;
use crate::primitives::Launch;

/// A formula's address, its switch, and the types of its operands.
type Signature = (*const Formula, Option<bool>, SmallVec<[DType; 24]>);

thread_local! {
    /// Making a program takes longer than launching it, and there are only a few.
    static PROGRAMS: RefCell<Vec<(Signature, Rc<Program>)>> = const { RefCell::new(Vec::new()) };
}

/// Those of one pass over the gates.
type Operands = SmallVec<[RawTensor; 24]>;

/// The gates start as the input's product.
pub(super) fn forward(span: Span, backend: &mut dyn Backend, launch: &Launch<'_>) -> Result<()> {
    let [_, h0, c0, _, weight_hh, bias_ih, bias_hh] = launch.inputs();
    let [hs, c_last, c_inner, gates] = launch.outputs();
    let (shape, weight_hh) =
        ([span.batch, weight_hh.shape()[0]], weight_hh.view(|it| it.transpose(0, 1)));
    let biases = [bias_ih, bias_hh].map(|bias| bias.view(|row| row.broadcast(&shape)));
    let of_h = (!span.cell.merges()).then(|| RawTensor {
        base: launch.scratch.address(),
        dtype: span.dtype,
        layout: Layout::contiguous(&shape),
    });

    let (mut h, mut c) = (h0.clone(), c0.clone());
    for step in 0..span.steps {
        let kept = span.at(gates, step);
        let of_x = kept.view(|layout| layout.narrow(1, 0, shape[1]));
        span.multiply(backend, [&h, &weight_hh, of_h.as_ref().unwrap_or(&of_x)], of_h.is_none())?;
        let mut operands = Operands::new();
        for all in [&of_x].into_iter().chain(&of_h).chain(&biases) {
            span.push_by_gate(all, &mut operands);
        }
        operands.push(c);
        if let Some(active) = launch.inputs.get(7) {
            operands.extend([span.mask(active, step), h]);
        }
        (h, c) = (span.at(hs, step), span.c_after(c_inner, c_last, step));
        operands.push(h.clone());
        operands.push(c.clone());
        span.push_by_gate(&kept, &mut operands);
        span.evaluate(backend, &FORWARD, &operands, None)?;
    }
    Ok(())
}

pub(super) fn backward(span: Span, backend: &mut dyn Backend, launch: &Launch<'_>) -> Result<()> {
    let [gates, c_inner, c_last, c0, weight_hh, d_hs, d_c_last] = launch.inputs();
    let ([d_gates, d_c, d_h], width) = (launch.outputs(), weight_hh.shape()[0]);
    for step in (0..span.steps).rev() {
        let (carries, d_output) = (step + 1 < span.steps, span.at(d_hs, step));
        let c_before = if step == 0 { c0.clone() } else { span.c_after(c_inner, c_last, step - 1) };
        let arriving = if carries { [d_h, d_c] } else { [&d_output, d_c_last] };
        let mut operands = Operands::new();
        span.push_by_gate(&span.at(gates, step), &mut operands);
        operands.push(span.c_after(c_inner, c_last, step));
        operands.push(c_before);
        operands.extend([&d_output].into_iter().chain(arriving).cloned());
        operands.extend(launch.inputs.get(7).map(|active| span.mask(active, step)));
        let d_products = span.at(d_gates, step);
        span.push_by_gate(&d_products, &mut operands);
        operands.push(d_c.clone());
        operands.extend(span.masked.then(|| d_h.clone()));
        span.evaluate(backend, &BACKWARD, &operands, Some(carries))?;
        let d_of_h = d_products.view(|all| all.narrow(1, all.shape[1] - width, width));
        span.multiply(backend, [&d_of_h, weight_hh, d_h], span.masked)?;
    }
    Ok(())
}

impl Span {
    /// `operands` are the inputs and then the outputs.
    fn evaluate(
        self,
        backend: &mut dyn Backend,
        formulas: &'static Variants<Formula>,
        operands: &[RawTensor],
        switch: Option<bool>,
    ) -> Result<()> {
        let formula = formulas.get(self.cell, self.masked);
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

    fn at(self, sequence: &RawTensor, step: usize) -> RawTensor {
        sequence.view(|layout| layout.select(0, self.time(step)))
    }

    /// `c` after `step`. The last is a tensor of its own, so the next span does not hold the rest.
    fn c_after(self, inner: &RawTensor, last: &RawTensor, step: usize) -> RawTensor {
        if step + 1 == self.steps {
            last.clone()
        } else {
            inner.view(|layout| layout.select(0, step))
        }
    }

    fn push_by_gate(self, gates: &RawTensor, operands: &mut Operands) {
        let mut gate = gates.view(|layout| layout.narrow(1, 0, self.hidden));
        for _ in 0..gates.shape()[1] / self.hidden {
            operands.push(gate.clone());
            gate.layout.offset += self.hidden * gate.layout.strides[1];
        }
    }

    fn mask(self, active: &RawTensor, step: usize) -> RawTensor {
        self.at(active, step).view(|row| row.unsqueeze(1).broadcast(&[self.batch, self.hidden]))
    }
}
