//! Summing a parameter's gradient over many small uses, several at a time.
//!
//! A recurrent cell adds a product over a few rows to each weight's gradient at every time step.
//! One product over the rows of several steps reads the gradient once, and suits the hardware far
//! better. Which products go together follows from the graph alone.

use rustc_hash::FxHashMap;

use super::node::Key;
use crate::dtype::DType;
use crate::error::Result;
use crate::scope;
use crate::tensor::Tensor;

/// A term with more rows than this is large enough as it is.
pub(super) const MAX_ROWS: usize = 512;
const MAX_TERMS: usize = 8;

/// `leftᵀ · right`, or with no `right` the sum of the rows of `left`. Both are matrices.
pub(super) struct Term {
    pub left: Tensor,
    pub right: Option<Tensor>,
}

/// The columns and type of each side, and whether the term was made in full precision.
type Kind = ((usize, DType), Option<(usize, DType)>, bool);

impl Term {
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
        (m * n / (rows * (m + n)).max(1)).max((uses / 6).isqrt()).min(MAX_TERMS)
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

/// What a batch adds to its parameter's gradient.
pub(super) enum Total {
    /// `leftᵀ · right`, which can go straight into the gradient so far.
    Product {
        left: Tensor,
        right: Tensor,
        full_precision: bool,
    },
    SumOfRows(Tensor),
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

    pub fn is_shared(&self, key: Key) -> bool {
        self.by_parameter.get(&key).is_some_and(|batch| batch.readers > 1)
    }

    /// Whether `term` can join those that are waiting.
    pub fn accepts(&self, key: Key, term: &Term) -> bool {
        self.by_parameter[&key].limits.is_none_or(|(kind, _)| kind == term.kind())
    }

    pub fn push(&mut self, key: Key, term: Term) {
        let batch = self.by_parameter.entry(key).or_default();
        batch.limits.get_or_insert_with(|| (term.kind(), term.most_waiting(batch.readers)));
        batch.lefts.push(term.left);
        batch.rights.extend(term.right);
    }

    /// Whether a batch is full, or can get no more terms once the pass has left `node`.
    pub fn is_due(&self, key: Key, node: usize) -> bool {
        self.by_parameter.get(&key).is_some_and(|batch| {
            batch
                .limits
                .is_some_and(|(_, most)| batch.last_reader == node || batch.lefts.len() >= most)
        })
    }

    /// Takes the terms that are waiting, as one.
    pub fn take(&mut self, key: Key) -> Result<Option<Total>> {
        let Batch { lefts, rights, limits, .. } = self.by_parameter.entry(key).or_default();
        let Some(((.., full_precision), _)) = limits.take() else { return Ok(None) };
        let right = (!rights.is_empty()).then(|| Tensor::cat(rights, 0)).transpose()?;
        rights.clear();

        let Joined { parts, whole, sum_of_rows } = &mut self.joined;
        let same =
            |(a, b): (&Tensor, &Tensor)| a.storage.value == b.storage.value && a.layout == b.layout;
        let is_known = parts.len() == lefts.len() && parts.iter().zip(&*lefts).all(same);
        std::mem::swap(parts, lefts);
        lefts.clear();
        if !is_known {
            (*whole, *sum_of_rows) = (None, None);
        }
        let left = kept(whole, || Tensor::cat(parts, 0))?;
        Ok(Some(match right {
            Some(right) => Total::Product { left, right, full_precision },
            None => Total::SumOfRows(kept(sum_of_rows, || left.sum(0))?),
        }))
    }

    pub fn forget_joined(&mut self) {
        let Joined { parts, whole, sum_of_rows } = &mut self.joined;
        parts.clear();
        (*whole, *sum_of_rows) = (None, None);
    }
}

/// What `slot` holds, which is made first if need be.
pub(super) fn kept(
    slot: &mut Option<Tensor>,
    make: impl FnOnce() -> Result<Tensor>,
) -> Result<Tensor> {
    let tensor = slot.take().map_or_else(make, Ok)?;
    Ok(slot.insert(tensor).clone())
}
