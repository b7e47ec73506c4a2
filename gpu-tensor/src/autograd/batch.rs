//! Summing a parameter's gradient over many small uses, several at a time.
//!
//! A recurrent cell adds a product over a few rows to each weight's gradient at every time step.
//! One product over the rows of several steps reads the gradient once, and suits the hardware far
//! better. Which products go together follows from the graph alone.

use rustc_hash::FxHashMap;

use super::node::Key;
use crate::error::Result;
use crate::scope;
use crate::tensor::Tensor;

/// A term with more rows than this is large enough as it is.
pub(super) const MAX_ROWS: usize = 512;
/// The terms of a batch cannot be evicted, so they are few.
const MAX_TERMS: usize = 8;

/// `leftᵀ · right`, or with no `right` the sum of the rows of `left`. Both are matrices.
pub(super) struct Term {
    pub left: Tensor,
    pub right: Option<Tensor>,
}

impl Term {
    /// Terms can be joined only if these are equal.
    fn kind(&self) -> impl Eq + use<> {
        let columns = |matrix: &Tensor| (matrix.shape()[1], matrix.dtype());
        (columns(&self.left), self.right.as_ref().map(columns))
    }
}

/// The terms that are waiting, for one parameter.
struct Batch {
    terms: Vec<Term>,
    full_precision: bool,
}

#[derive(Default)]
pub(super) struct Batches {
    /// For each parameter, the last of its readers that the pass will meet, and whether it has others.
    last_readers: FxHashMap<Key, (usize, bool)>,
    waiting: FxHashMap<Key, Batch>,
    /// The last left sides that were joined, and the result. A layer's weights and biases share it.
    joined: Option<(Vec<Tensor>, Tensor)>,
}

impl Batches {
    /// Takes the nodes that read a parameter, earliest first.
    pub fn note_reader(&mut self, key: Key, node: usize) {
        self.last_readers
            .entry(key)
            .and_modify(|(_, shared)| *shared = true)
            .or_insert((node, false));
    }

    pub fn is_shared(&self, key: Key) -> bool {
        self.last_readers.get(&key).is_some_and(|&(_, shared)| shared)
    }

    /// Adds a term, unless the batch so far must be taken first.
    pub fn push(&mut self, key: Key, term: Term) -> Result<(), Term> {
        let full_precision = scope::current().full_precision;
        let empty = || Batch { terms: Vec::with_capacity(MAX_TERMS), full_precision };
        let batch = self.waiting.entry(key).or_insert_with(empty);
        let alike = batch.terms.first().is_none_or(|first| first.kind() == term.kind());
        if !alike || batch.full_precision != full_precision {
            return Err(term);
        }
        batch.terms.push(term);
        Ok(())
    }

    /// Whether a batch is full, or can get no more terms once the pass has left `node`.
    pub fn is_due(&self, key: Key, node: usize) -> bool {
        self.waiting.get(&key).is_some_and(|batch| {
            batch.terms.len() >= MAX_TERMS || self.last_readers[&key].0 == node
        })
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Takes a batch as one term, and says whether it was made in full precision.
    pub fn take(&mut self, key: Key) -> Result<Option<(Term, bool)>> {
        let Some(Batch { terms, full_precision }) = self.waiting.remove(&key) else {
            return Ok(None);
        };
        let (lefts, rights): (Vec<_>, Vec<_>) =
            terms.into_iter().map(|term| (term.left, term.right)).unzip();
        let rights: Option<Vec<Tensor>> = rights.into_iter().collect();
        let right = rights.map(|rights| Tensor::cat(&rights, 0)).transpose()?;

        let same =
            |a: &Tensor, b: &Tensor| a.storage.value == b.storage.value && a.layout == b.layout;
        let known = self.joined.take().filter(|(known, _)| {
            known.len() == lefts.len() && known.iter().zip(&lefts).all(|(a, b)| same(a, b))
        });
        let left = known.map_or_else(|| Tensor::cat(&lefts, 0), |(_, left)| Ok(left))?;
        self.joined = Some((lefts, left.clone()));
        Ok(Some((Term { left, right }, full_precision)))
    }

    pub fn forget_joined(&mut self) {
        self.joined = None;
    }
}
