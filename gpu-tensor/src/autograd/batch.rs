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

    /// How many such terms may wait, of `uses` in all. They cannot be evicted, so they either take
    /// less memory than their sum, or are fewer than the checkpoints that so long a chain needs.
    fn most_waiting(&self, uses: usize) -> usize {
        let (rows, m) = (self.left.shape()[0], self.left.shape()[1]);
        let n = self.right.as_ref().map_or(0, |right| right.shape()[1]);
        (m * n / (rows * (m + n)).max(1)).max((uses / 6).isqrt()).min(MAX_TERMS)
    }
}

/// The nodes that read one parameter.
struct Readers {
    /// The address of the one that the pass meets last.
    last: usize,
    count: usize,
}

/// The terms that are waiting, for one parameter.
struct Batch {
    terms: Vec<Term>,
    full_precision: bool,
}

#[derive(Default)]
pub(super) struct Batches {
    readers: FxHashMap<Key, Readers>,
    waiting: FxHashMap<Key, Batch>,
    /// The last left sides that were joined, and the result. A layer's weights and biases share it.
    joined: Option<(Vec<Tensor>, Tensor)>,
}

impl Batches {
    /// Takes the nodes that read a parameter, earliest first.
    pub fn note_reader(&mut self, key: Key, node: usize) {
        self.readers.entry(key).or_insert(Readers { last: node, count: 0 }).count += 1;
    }

    pub fn is_shared(&self, key: Key) -> bool {
        self.readers.get(&key).is_some_and(|readers| readers.count > 1)
    }

    /// Whether `term` can join those that are waiting.
    pub fn accepts(&self, key: Key, term: &Term) -> bool {
        self.waiting.get(&key).is_none_or(|Batch { terms, full_precision }| {
            terms[0].kind() == term.kind() && *full_precision == scope::current().full_precision
        })
    }

    pub fn push(&mut self, key: Key, term: Term) {
        let full_precision = scope::current().full_precision;
        let empty = || Batch { terms: Vec::with_capacity(MAX_TERMS), full_precision };
        self.waiting.entry(key).or_insert_with(empty).terms.push(term);
    }

    /// Whether a batch is full, or can get no more terms once the pass has left `node`.
    pub fn is_due(&self, key: Key, node: usize) -> bool {
        self.waiting.get(&key).is_some_and(|Batch { terms, .. }| {
            let Readers { last, count } = self.readers[&key];
            last == node || terms.len() >= terms[0].most_waiting(count)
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
