//! What a gradient rule reads from and adds to.

use std::borrow::Borrow;
use std::sync::Arc;

use smallvec::SmallVec;

use super::backward::{Backward, Sums};
use super::node::{Edge, GradFn, Node, View};
use super::op::{Origin, Saved};
use crate::base::{Error, Result, broadcast_shapes, ensure, scope};
use crate::device::Device;
use crate::tensor::Tensor;

/// The gradients that are passing back through one [`Op`](super::Op).
pub struct Flow<'a> {
    pub(super) node: &'a Arc<Node>,
    pub(super) device: &'a Device,
    pub(super) edges: &'a [Option<Edge>],
    pub(super) view: Option<&'a View>,
    pub(super) gradients: SmallVec<[Option<Tensor>; 2]>,
    pub(super) sums: &'a mut Sums,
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
            tensor.grad_fn = match saved.origin {
                Origin::Input(index) => {
                    self.edges.get(index).and_then(|edge| Some(edge.as_ref()?.grad_fn.clone()))
                }
                Origin::Output(index) => Some(GradFn::Node(Arc::clone(self.node), index)),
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
        self.sums.add(&edge.grad_fn, gradient.into_dtype(edge.dtype)?)
    }

    /// Says that the gradient of an input is zero everywhere, at no cost to the ops before it.
    pub(crate) fn add_zero(&mut self, input: usize) {
        if let Some(edge) = self.wanted(input) {
            self.sums.add_zero(edge, self.device);
        }
    }

    /// Takes the gradient of an input so far, for a kernel to add to.
    pub(crate) fn take_sum(&mut self, input: usize) -> Option<Tensor> {
        self.sums.take(&self.wanted(input)?.grad_fn)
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
        let total = match self.sums.take(&edge.grad_fn) {
            Some(total) => total,
            None => like.filled_in_same_order(&edge.shape, 0.into())?,
        };
        self.sums.add(&edge.grad_fn, add(total)?)
    }

    /// The gradients of a fused op for a recorded pass, found by running `compose`, which does the
    /// op's work in differentiable ops, on the saved `inputs`.
    pub(crate) fn add_by_composing(
        &mut self,
        inputs: &[impl Borrow<Saved>],
        compose: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<()> {
        // Fresh views, so that the inner pass stops at them even if one input leads to another.
        let inputs = inputs
            .iter()
            .map(|input| self.saved(input.borrow())?.alias())
            .collect::<Result<Vec<_>>>()?;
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

    pub(super) fn wanted(&self, input: usize) -> Option<&'a Edge> {
        self.edges.get(input)?.as_ref().filter(|edge| self.sums.is_needed(&edge.grad_fn))
    }
}
