//! Adding products to a gradient, and those of a parameter with many small uses several at a time.
//!
//! A recurrent cell adds a product over a few rows to each weight's gradient at every time step.
//! One product over the rows of several steps reads the gradient once, and suits the hardware far
//! better. Which products go together follows from the graph alone.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Flow;
use super::node::{Edge, GradFn, Key};
use crate::base::scope::Scope;
use crate::base::{DType, Result, scope};
use crate::tensor::Tensor;

/// A term with more rows than this fills the card as it is, so joining it would only cost a copy.
const MAX_ROWS: usize = 512;
/// Longer batches would gain little more, since the gradient is already read an eighth as often.
const MAX_TERMS: usize = 8;
/// A chain of `n` uses needs about `√n` checkpoints, and may keep `√(n / this)` terms waiting. Over
/// eight sizes of LSTM and GRU cell, 6 saves 9% of the time for 25% more of the least budget. 12
/// saves only 5%, and 1 saves 13% for 49% more.
const USES_PER_SQUARED_TERM: usize = 6;

/// `leftᵀ · right`, or with no `right` the sum of the rows of `left`. Both are matrices.
struct Addend {
    left: Tensor,
    right: Option<Tensor>,
}

/// The columns and type of each side, and whether the term was made in full precision.
type Kind = ((usize, DType), Option<(usize, DType)>, bool);

impl Addend {
    /// Terms can be joined only if these are equal.
    fn kind(&self) -> Kind {
        let columns = |matrix: &Tensor| (matrix.shape()[1], matrix.dtype());
        (columns(&self.left), self.right.as_ref().map(columns), scope::current().full_precision)
    }

    /// How many such terms may wait, of `uses` in all. They cannot be evicted, so they either take
    /// less memory than their sum, or are fewer than the checkpoints that so long a chain needs.
    fn most_waiting(&self, uses: usize) -> usize {
        let (rows, m) = (self.left.shape()[0], self.left.shape()[1]);
        let n = self.right.as_ref().map_or(0, |right| right.shape()[1]);
        (m * n / (rows * (m + n)).max(1)).max((uses / USES_PER_SQUARED_TERM).isqrt()).min(MAX_TERMS)
    }
}

/// The uses of one parameter, and the terms of its gradient that are waiting.
#[derive(Default)]
struct Batch {
    /// The address of the node that the pass meets last.
    last_reader: usize,
    readers: usize,
    lefts: Vec<Tensor>,
    rights: Vec<Tensor>,
    /// Those of the first term, if one is waiting: its kind, and how many may wait.
    limits: Option<(Kind, usize)>,
}

/// The last left sides that were joined, and what came of them. A layer's parameters share these.
#[derive(Default)]
struct Joined {
    parts: Vec<Tensor>,
    whole: Option<Tensor>,
    sum_of_rows: Option<Tensor>,
}

#[derive(Default)]
pub(super) struct Batches {
    by_parameter: FxHashMap<Key, Batch>,
    joined: Joined,
}

impl Batches {
    /// Takes the nodes that read a parameter, earliest first.
    pub fn note_reader(&mut self, key: Key, node: usize) {
        let first = || Batch { last_reader: node, ..Batch::default() };
        self.by_parameter.entry(key).or_insert_with(first).readers += 1;
    }

    pub fn is_last_reader(&self, key: &Key, node: usize) -> bool {
        self.by_parameter.get(key).is_some_and(|batch| batch.last_reader == node)
    }
}

impl Flow<'_> {
    /// Adds the product of two matrices or batches, which has the input's elements in the input's
    /// order, straight into the gradient so far.
    pub(crate) fn add_product(&mut self, input: usize, a: &Tensor, b: &Tensor) -> Result<()> {
        let Some(edge) = self.wanted(input) else { return Ok(()) };
        if let (&[m, rows], &[_, n]) = (a.shape(), b.shape())
            && m.min(n) > 1
            && self.is_batched(edge, rows)
        {
            let left = Tensor::new(a.storage.detached()?, a.layout.transpose(0, 1));
            return self.batch(input, edge, Addend { left, right: Some(b.detach()?) });
        }
        self.add_product_now(edge, a, b)
    }

    /// Adds the sum of a matrix's rows to the gradients of `inputs`.
    pub(crate) fn add_rows(&mut self, inputs: &[usize], matrix: &Tensor) -> Result<()> {
        let mut sum = None;
        for &input in inputs {
            let Some(edge) = self.wanted(input) else { continue };
            if self.is_batched(edge, matrix.shape()[0]) {
                self.batch(input, edge, Addend { left: matrix.detach()?, right: None })?;
            } else {
                self.add(input, get_or_make(&mut sum, || matrix.sum(0))?)?;
            }
        }
        Ok(())
    }

    /// Follows the op's rule. A batch is due once it is full, or can get no more terms.
    pub(super) fn add_due_batches(mut self) -> Result<()> {
        let node = Arc::as_ptr(self.node).addr();
        for (input, edge) in self.edges.iter().enumerate() {
            if let Some(edge @ Edge { grad_fn: GradFn::Parameter(..), .. }) = edge
                && let Some(batch) = self.sums.batches.by_parameter.get(&edge.grad_fn.key())
                && let Some((_, most)) = batch.limits
                && (batch.last_reader == node || batch.lefts.len() >= most)
            {
                self.add_batch(input, edge)?;
            }
        }
        let Joined { parts, whole, sum_of_rows } = &mut self.sums.batches.joined;
        parts.clear();
        (*whole, *sum_of_rows) = (None, None);
        Ok(())
    }

    fn is_batched(&self, edge: &Edge, rows: usize) -> bool {
        let batch = || self.sums.batches.by_parameter.get(&edge.grad_fn.key());
        (2..=MAX_ROWS).contains(&rows) && self.may_batch && batch().is_some_and(|it| it.readers > 1)
    }

    fn batch(&mut self, input: usize, edge: &Edge, term: Addend) -> Result<()> {
        let (key, kind) = (edge.grad_fn.key(), term.kind());
        if self.sums.batches.by_parameter[&key].limits.is_some_and(|(other, _)| other != kind) {
            self.add_batch(input, edge)?;
        }
        let batch = self.sums.batches.by_parameter.entry(key).or_default();
        batch.limits.get_or_insert_with(|| (kind, term.most_waiting(batch.readers)));
        batch.lefts.push(term.left);
        batch.rights.extend(term.right);
        Ok(())
    }

    /// Adds the terms that are waiting, as one.
    fn add_batch(&mut self, input: usize, edge: &Edge) -> Result<()> {
        let Batches { by_parameter, joined: Joined { parts, whole, sum_of_rows } } =
            &mut self.sums.batches;
        let Batch { lefts, rights, limits, .. } =
            by_parameter.entry(edge.grad_fn.key()).or_default();
        let Some(((.., full_precision), _)) = limits.take() else { return Ok(()) };
        let right = (!rights.is_empty()).then(|| Tensor::cat(rights, 0)).transpose()?;
        rights.clear();

        let same =
            |(a, b): (&Tensor, &Tensor)| a.storage.value == b.storage.value && a.layout == b.layout;
        let is_known = parts.len() == lefts.len() && parts.iter().zip(&*lefts).all(same);
        std::mem::swap(parts, lefts);
        lefts.clear();
        if !is_known {
            (*whole, *sum_of_rows) = (None, None);
        }
        let left = get_or_make(whole, || Tensor::cat(parts, 0))?;
        let Some(right) = right else {
            let sum = get_or_make(sum_of_rows, || left.sum(0))?;
            return self.add(input, sum);
        };
        let _scope = scope::enter(Scope { full_precision, ..scope::current() });
        self.add_product_now(edge, &left.t()?, &right)
    }

    fn add_product_now(&mut self, edge: &Edge, a: &Tensor, b: &Tensor) -> Result<()> {
        let total = match self.sums.take(&edge.grad_fn) {
            Some(total) => {
                let mut shape = a.layout.shape.clone();
                shape[a.rank() - 1] = b.shape()[a.rank() - 1];
                total.into_shape(&shape)?.add_product(a, b)?
            }
            None => a.multiply_as(b, edge.dtype)?,
        };
        self.sums.add(&edge.grad_fn, total.into_shape(&edge.shape)?)
    }
}

/// What `slot` holds, which is made first if need be.
fn get_or_make(slot: &mut Option<Tensor>, make: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    let tensor = slot.take().map_or_else(make, Ok)?;
    Ok(slot.insert(tensor).clone())
}
