//! The time loops of a span of LSTM or GRU steps.

mod cell;
mod cuda;
mod steps;

use super::matmul::Product;
use super::{Effort, Input, Launch, Needs, Primitive};
use crate::backend::{Backend, RawTensor};
use crate::base::{DType, Layout, Result};
pub(crate) use cell::{Cell, KEPT};
use cuda::Tiling;

#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub cell: Cell,
    pub steps: usize,
    pub batch: usize,
    pub hidden: usize,
    /// Of `h` and the gates. That of `c`, the biases and the carried gradients is this, widened.
    pub dtype: DType,
    pub masked: bool,
    pub reverse: bool,
    pub tf32: bool,
    /// Overrules the rule in [`cuda`].
    pub on_chip: Option<bool>,
}

/// Reads `x`, `h0`, `c0`, both weights, both biases and, if masked, `active`. Writes every `h`,
/// the last `c`, the other `c`, and what is [`KEPT`] of the gates.
pub(crate) struct SpanForward(pub Span);

impl Primitive for SpanForward {
    fn needs(&self, inputs: &[Input<'_>]) -> Needs {
        let Span { cell, batch, hidden, dtype, .. } = self.0;
        // For the state's product, unless it is added to the input's.
        let scratch_bytes = (cell.products() - cell.gates()) * batch * hidden * dtype.size();
        Needs { scratch_bytes, ..self.0.needs(inputs[0].layout.shape[2] + hidden) }
    }

    fn run(&self, backend: &mut dyn Backend, launch: &Launch<'_>) -> Result<()> {
        let (span, [x, _, _, weight_ih, weight_hh]) = (self.0, launch.inputs());
        let projected = all_rows(&launch.outputs[3], weight_ih.shape()[0]);
        let weight_ih = weight_ih.view(|layout| layout.transpose(0, 1));
        match x.shape()[2] {
            0 => backend.fill(0.into(), &projected),
            features => {
                span.multiply(backend, [&all_rows(x, features), &weight_ih, &projected], false)
            }
        }?;
        backend.dispatch(
            |cpu| steps::forward(span, cpu, launch),
            |cuda| match Tiling::chosen(cuda, span, weight_hh, false) {
                Some(tiling) => tiling.forward(cuda, launch),
                None => steps::forward(span, cuda, launch),
            },
        )
    }
}

/// Reads the gates, the other `c`, the last `c`, `c0`, `weight_hh`, the gradients of every `h`
/// and of the last `c`, and, if masked, `active`. Writes the gradients of the
/// [products](Cell::products), of `c0` and of `h0`.
pub(crate) struct SpanBackward(pub Span);

impl Primitive for SpanBackward {
    fn needs(&self, _: &[Input<'_>]) -> Needs {
        self.0.needs(self.0.hidden)
    }

    fn run(&self, backend: &mut dyn Backend, launch: &Launch<'_>) -> Result<()> {
        backend.dispatch(
            |cpu| steps::backward(self.0, cpu, launch),
            |cuda| match Tiling::chosen(cuda, self.0, &launch.inputs[4], true) {
                Some(tiling) => tiling.backward(cuda, launch),
                None => steps::backward(self.0, cuda, launch),
            },
        )
    }
}

impl Span {
    /// Where in the sequence the `step`-th step is.
    pub fn time(self, step: usize) -> usize {
        if self.reverse { self.steps - 1 - step } else { step }
    }

    /// For products of the gates with `columns` columns. A dry run knows no card, so this is the cost
    /// of [`steps`]: a product and a formula for each, which both pass over the step's gates.
    fn needs(self, columns: usize) -> Needs {
        let gates = self.cell.gates() * self.batch * self.hidden;
        let flops = 2.0 * (self.steps * gates) as f64 * columns as f64;
        let products = Effort::default().products(flops, self.dtype, self.tf32);
        let effort = products.launches(2 * self.steps, 2 * gates * self.dtype.size());
        Needs { effort, ..Needs::default() }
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
}

/// The first `columns` of a contiguous `[steps, batch, any]`, as one matrix.
fn all_rows(sequence: &RawTensor, columns: usize) -> RawTensor {
    let shape = [sequence.shape()[0] * sequence.shape()[1], sequence.shape()[2]];
    sequence.view(|layout| Layout {
        offset: layout.offset,
        ..Layout::contiguous(&shape).narrow(1, 0, columns)
    })
}
