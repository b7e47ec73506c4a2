//! The result of a backward pass.

use std::fmt;

use gpu_alloc::Purpose;
use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::node::{GradFn, Key};
use crate::base::{Error, Layout, Result, ensure, scope};
use crate::engine::ValueId;
use crate::tensor::{Parameter, Tensor};

/// Something that can have a gradient: a [`Parameter`] or a [`Tensor`].
pub trait Variable: sealed::Sealed {}

impl Variable for Parameter {}
impl Variable for Tensor {}

mod sealed {
    use super::{GradFn, Parameter, Tensor};

    /// Where a variable's gradient goes, if it has one.
    pub struct Target(pub(crate) Option<GradFn>);

    pub trait Sealed {
        fn target(&self) -> Target;
        fn value(&self) -> Tensor;
        /// Asking for the gradient of such a one is no mistake: it has none.
        fn is_frozen(&self) -> bool;
    }

    impl Sealed for Parameter {
        fn target(&self) -> Target {
            Target(Some(GradFn::Parameter(self.clone(), 0)))
        }

        fn value(&self) -> Tensor {
            self.tensor()
        }

        fn is_frozen(&self) -> bool {
            !self.requires_grad()
        }
    }

    impl Sealed for Tensor {
        fn target(&self) -> Target {
            Target(self.grad_fn.clone())
        }

        fn value(&self) -> Tensor {
            self.clone()
        }

        fn is_frozen(&self) -> bool {
            false
        }
    }
}

/// Gradients by parameter or tensor. They are a value like any other: nothing is kept elsewhere,
/// so there is nothing to zero.
#[derive(Clone, Default)]
pub struct Gradients {
    /// Holding the `GradFn` keeps the key, which is its address, from being reused.
    pub(crate) entries: IndexMap<Key, (GradFn, Tensor), FxBuildHasher>,
    pub(super) squares: Squares,
}

/// Sums of squares that were taken while their gradients were still on the card, so that a norm need not
/// read those back from the host. Each says which gradient it is of, since that may be replaced.
#[derive(Clone, Default)]
pub(super) struct Squares(FxHashMap<ValueId, (Layout, Tensor)>);

impl Squares {
    pub fn take_early(&mut self, gradient: &Tensor) -> Result<()> {
        if gradient.device().engine().may_leave_card(gradient.storage.value) {
            let sum = self.of(gradient)?;
            self.0.insert(gradient.storage.value, (gradient.layout.clone(), sum));
        }
        Ok(())
    }

    #[track_caller]
    fn of(&self, gradient: &Tensor) -> Result<Tensor> {
        match self.0.get(&gradient.storage.value) {
            Some((layout, sum))
                if *layout == gradient.layout
                    && sum.device() == gradient.device()
                    && !gradient.requires_grad() =>
            {
                Ok(sum.clone())
            }
            _ => gradient.widened()?.square()?.sum(..),
        }
    }
}

impl Gradients {
    /// No gradients.
    pub fn new() -> Self {
        Self::default()
    }

    pub(super) fn from_grad_fns(
        entries: impl Iterator<Item = (GradFn, Tensor)>,
        squares: Squares,
    ) -> Self {
        Self { entries: entries.map(|entry| (entry.0.key(), entry)).collect(), squares }
    }

    /// The sum of the squares of each parameter's gradient.
    pub(crate) fn squares(&self) -> impl Iterator<Item = Result<Tensor>> {
        self.iter().map(|(_, gradient)| self.squares.of(gradient))
    }

    pub(super) fn widened(mut self) -> Result<Self> {
        for (_, gradient) in self.entries.values_mut() {
            *gradient = gradient.widened()?;
        }
        Ok(self)
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The gradient of a parameter or a tensor.
    pub fn get(&self, of: &impl Variable) -> Option<&Tensor> {
        self.entries.get(&of.target().0?.key()).map(|(_, gradient)| gradient)
    }

    /// Takes out the gradient of a parameter or a tensor.
    pub fn remove(&mut self, of: &impl Variable) -> Option<Tensor> {
        self.entries.swap_remove(&of.target().0?.key()).map(|(_, gradient)| gradient)
    }

    /// Sets a gradient, which must have the shape and type of what it is for, or `f32` for `bf16`.
    #[track_caller]
    pub fn insert(&mut self, of: &impl Variable, gradient: Tensor) -> Result<()> {
        let (name, value) = ("Gradients::insert", of.value());
        let alike = value.shape() == gradient.shape()
            && [value.dtype(), value.dtype().widened()].contains(&gradient.dtype());
        ensure!(alike, name, "{gradient:?} cannot be the gradient of {value:?}");
        let Some(grad_fn) = of.target().0 else {
            return Err(Error::invalid(name, format!("{value:?} needs no gradient")));
        };
        self.entries.insert(grad_fn.key(), (grad_fn, gradient));
        Ok(())
    }

    /// The parameters that have a gradient, each with it.
    pub fn iter(&self) -> impl Iterator<Item = (&Parameter, &Tensor)> {
        self.entries.values().filter_map(|(grad_fn, gradient)| match grad_fn {
            GradFn::Parameter(parameter, _) => Some((parameter, gradient)),
            GradFn::Node(..) => None,
        })
    }

    /// Takes out the gradients of `parameters`, such as one module's for its own optimizer.
    pub fn split_off<'a>(&mut self, parameters: impl IntoIterator<Item = &'a Parameter>) -> Self {
        let keys = parameters.into_iter().map(|parameter| (parameter.identity(), 0));
        let entries = keys.filter_map(|key| self.entries.swap_remove_entry(&key)).collect();
        Self { entries, squares: self.squares.clone() }
    }

    /// Adds `other` to these. On an error they are as they were. To accumulate over batches,
    /// [`Tensor::backward_onto`] takes half the memory.
    #[track_caller]
    pub fn add(&mut self, other: Self) -> Result<()> {
        let _scope = scope::composite_for(Purpose::Gradients, "Gradients::add");
        let sums = other.entries.into_iter().map(|(key, (grad_fn, gradient))| {
            match self.entries.get(&key) {
                Some((_, total)) => Ok((key, (grad_fn, (total + gradient)?))),
                None => Ok((key, (grad_fn, gradient))),
            }
        });
        let sums = sums.collect::<Result<Vec<_>>>()?;
        self.entries.extend(sums);
        self.squares = other.squares;
        Ok(())
    }

    /// Computes them all now: see [`Tensor::realize`].
    pub fn realize(&self) -> Result<()> {
        self.entries.values().try_for_each(|(_, gradient)| gradient.realize())
    }
}

impl fmt::Debug for Gradients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.entries.values().map(|(_, gradient)| gradient)).finish()
    }
}
