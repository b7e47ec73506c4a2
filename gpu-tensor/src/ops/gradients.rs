//! Arithmetic on all of a pass's gradients at once.

use gpu_alloc::Purpose;

use super::Operand;
use crate::autograd::Gradients;
use crate::base::{Error, Result, ensure, scope};
use crate::tensor::Tensor;

impl Gradients {
    /// Multiplies them all by a number, or by a tensor with no axes. On an error they are as they were.
    #[track_caller]
    pub fn scale(&mut self, factor: impl Operand) -> Result<()> {
        let name = "Gradients::scale";
        let _scope = scope::composite_for(Purpose::Gradients, name);
        let factor = factor.resolve()?;
        let rank = factor.tensor().map_or(0, Tensor::rank);
        ensure!(rank == 0, name, "the factor must have no axes, but has {rank}");
        let scaled = self
            .entries
            .values()
            .map(|(_, gradient)| gradient * &factor)
            .collect::<Result<Vec<_>>>()?;
        self.entries
            .values_mut()
            .zip(scaled)
            .for_each(|((_, gradient), scaled)| *gradient = scaled);
        Ok(())
    }

    /// The Euclidean norm of all the parameters' gradients together, which stays on the device.
    #[track_caller]
    pub fn norm(&self) -> Result<Tensor> {
        let name = "Gradients::norm";
        let _scope = scope::composite_for(Purpose::Gradients, name);
        let total = self.squares().reduce(|total, square| total? + square);
        total.ok_or_else(|| Error::invalid(name, "no parameter has a gradient"))??.sqrt()
    }
}
