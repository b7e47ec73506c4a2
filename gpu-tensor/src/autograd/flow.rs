//! What a gradient rule reads from and adds to.

use std::sync::Arc;

use smallvec::SmallVec;

use super::backward::{Backward, Totals};
use super::batch::{MAX_ROWS, Term, Total, kept};
use super::node::{Edge, Node, Source};
use super::op::{Origin, Saved};
use crate::device::Device;
use crate::error::{Error, Result, ensure};
use crate::layout::broadcast_shapes;
use crate::ops::multiply_as;
use crate::scope::{self, Scope};
use crate::tensor::Tensor;

/// The gradients that are passing back through one [`Op`](super::Op).
pub struct Flow<'a> {
    pub(super) node: &'a Arc<Node>,
    pub(super) device: &'a Device,
    pub(super) edges: &'a [Option<Edge>],
    pub(super) gradients: SmallVec<[Option<Tensor>; 2]>,
    pub(super) totals: &'a mut Totals,
    /// Whether small products may wait for [others](super::batch).
    pub(crate) may_batch: bool,
}

impl<'a> Flow<'a> {
    /// Takes the gradient of the op's only output.
    pub fn gradient(&mut self) -> Result<Tensor> {
        let name = self.node.tag.label;
        self.gradient_of(0)
            .ok_or_else(|| Error::invalid(name, "its gradient rule took the same gradient twice"))
    }

    /// Takes the gradient of one of several outputs. `None` stands for zero.
    pub fn gradient_of(&mut self, output: usize) -> Option<Tensor> {
        self.gradients.get_mut(output)?.take()
    }

    /// Whether this pass needs the gradient of an input.
    pub fn wants(&self, input: usize) -> bool {
        self.wanted(input).is_some()
    }

    /// Whether the pass is itself being recorded, for a gradient of gradients. The rule must then
    /// use only differentiable ops, on saved inputs and outputs.
    pub fn is_recorded(&self) -> bool {
        scope::is_grad_enabled()
    }

    /// A tensor that the op has kept; an error if it is a weight that has changed since.
    pub fn saved(&self, saved: &Saved) -> Result<Tensor> {
        let mut tensor = saved.value()?;
        if self.is_recorded() && tensor.dtype().is_float() {
            tensor.source = match saved.origin {
                Origin::Input(index) => {
                    self.edges.get(index).and_then(|edge| Some(edge.as_ref()?.source.clone()))
                }
                Origin::Output(index) => Some(Source::Node(Arc::clone(self.node), index)),
                Origin::Other => None,
            };
        }
        Ok(tensor)
    }

    /// Adds to the gradient of an input, if that is wanted. If the input was broadcast or
    /// converted, `gradient` is summed and converted back.
    pub fn add(&mut self, input: usize, mut gradient: Tensor) -> Result<()> {
        let Some(edge) = self.wanted(input) else { return Ok(()) };
        if gradient.shape() != &edge.shape[..] {
            let (given, shape) = (gradient.shape(), &edge.shape);
            let summable = broadcast_shapes(given, shape).is_some_and(|both| *both == *given);
            ensure!(
                summable,
                self.node.tag.label,
                "input {input} has the shape {shape:?}, but got a gradient of {given:?}"
            );
            gradient = gradient.sum_to(shape)?;
        }
        self.totals.add(&edge.source, gradient.into_dtype(edge.dtype)?)
    }

    /// Says that the gradient of an input is zero everywhere, at no cost to the ops before it.
    pub(crate) fn add_zero(&mut self, input: usize) {
        if let Some(edge) = self.wanted(input) {
            self.totals.add_zero(edge, self.device);
        }
    }

    /// Adds the product of two matrices or batches, which has the input's elements in the input's order,
    /// straight into the gradient so far.
    pub(crate) fn add_product(&mut self, input: usize, a: &Tensor, b: &Tensor) -> Result<()> {
        let Some(edge) = self.wanted(input) else { return Ok(()) };
        if let (&[m, rows], &[_, n]) = (a.shape(), b.shape())
            && m.min(n) > 1
            && self.is_batched(edge, rows)
        {
            let left = Tensor::new(a.storage.detached()?, a.layout.transpose(0, 1));
            return self.batch(input, edge, Term { left, right: Some(b.detach()?) });
        }
        self.add_product_now(edge, a, b)
    }

    /// Adds the sum of a matrix's rows to the gradients of `inputs`.
    pub(crate) fn add_rows(&mut self, inputs: &[usize], matrix: &Tensor) -> Result<()> {
        let mut sum = None;
        for &input in inputs {
            let Some(edge) = self.wanted(input) else { continue };
            if self.is_batched(edge, matrix.shape()[0]) {
                self.batch(input, edge, Term { left: matrix.detach()?, right: None })?;
            } else {
                self.add(input, kept(&mut sum, || matrix.sum(0))?)?;
            }
        }
        Ok(())
    }

    fn is_batched(&self, edge: &Edge, rows: usize) -> bool {
        (2..=MAX_ROWS).contains(&rows)
            && self.may_batch
            && self.totals.batches.is_shared(edge.source.key())
    }

    fn batch(&mut self, input: usize, edge: &Edge, term: Term) -> Result<()> {
        if !self.totals.batches.accepts(edge.source.key(), &term) {
            self.add_batch(input, edge)?;
        }
        self.totals.batches.push(edge.source.key(), term);
        Ok(())
    }

    fn add_batch(&mut self, input: usize, edge: &Edge) -> Result<()> {
        match self.totals.batches.take(edge.source.key())? {
            Some(Total::Product { left, right, full_precision }) => {
                let _scope = scope::enter(Scope { full_precision, ..scope::current() });
                self.add_product_now(edge, &left.t()?, &right)
            }
            Some(Total::SumOfRows(sum)) => self.add(input, sum),
            None => Ok(()),
        }
    }

    /// Adds the batches that are due, now that the op's rule has run.
    pub(super) fn finish(mut self) -> Result<()> {
        for (input, edge) in self.edges.iter().enumerate() {
            if let Some(edge @ Edge { source: Source::Parameter(..), .. }) = edge
                && self.totals.batches.is_due(edge.source.key(), Arc::as_ptr(self.node).addr())
            {
                self.add_batch(input, edge)?;
            }
        }
        self.totals.batches.forget_joined();
        Ok(())
    }

    fn add_product_now(&mut self, edge: &Edge, a: &Tensor, b: &Tensor) -> Result<()> {
        let total = match self.totals.take(&edge.source) {
            Some(total) => {
                let mut shape = a.layout.shape.clone();
                shape[a.rank() - 1] = b.shape()[a.rank() - 1];
                total.into_shape(&shape)?.add_product(a, b)?
            }
            None => multiply_as(a, b, edge.dtype)?,
        };
        self.totals.add(&edge.source, total.into_shape(&edge.shape)?)
    }

    /// Lets `add` add to the gradient so far, or to zeros that are otherwise `like` a tensor. So
    /// many small parts of an input cost one tensor between them.
    pub(crate) fn add_with(
        &mut self,
        input: usize,
        like: &Tensor,
        add: impl FnOnce(Tensor) -> Result<Tensor>,
    ) -> Result<()> {
        let Some(edge) = self.wanted(input) else { return Ok(()) };
        let total = match self.totals.take(&edge.source) {
            Some(total) => total,
            None => like.filled_in_same_order(&edge.shape, 0.into())?,
        };
        self.totals.add(&edge.source, add(total)?)
    }

    /// The gradients of a fused op for a recorded pass, found by running `compose`, which does the
    /// op's work in differentiable ops, on the saved `inputs`.
    pub(crate) fn add_by_composing(
        &mut self,
        inputs: &[Saved],
        compose: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<()> {
        // Fresh views, so that the inner pass stops at them even if one input leads to another.
        let inputs =
            inputs.iter().map(|input| self.saved(input)?.alias()).collect::<Result<Vec<_>>>()?;
        let outputs = compose(&inputs)?.into_iter().enumerate();
        let mut seeded = outputs
            .filter_map(|(index, output)| Some((self.gradient_of(index)?, output)))
            .filter(|(_, output)| output.requires_grad());
        let Some((seed, first)) = seeded.next() else { return Ok(()) };
        let pass = seeded.fold(Backward::seeded(&first, seed), |pass, (seed, output)| {
            pass.and(&output, Some(seed))
        });
        let wanted = inputs.iter().enumerate().filter(|&(index, _)| self.wants(index));
        let mut gradients = pass.wanting(wanted.map(|(_, input)| input)).record(true).run()?;
        for (index, input) in inputs.iter().enumerate() {
            if let Some(gradient) = gradients.remove(input) {
                self.add(index, gradient)?;
            }
        }
        Ok(())
    }

    /// The shape of an input that needs a gradient.
    pub(crate) fn input_shape(&self, input: usize) -> &'a [usize] {
        self.edges[input].as_ref().map_or(&[], |edge| &edge.shape)
    }

    fn wanted(&self, input: usize) -> Option<&'a Edge> {
        self.edges.get(input)?.as_ref().filter(|edge| self.totals.is_needed(&edge.source))
    }
}
