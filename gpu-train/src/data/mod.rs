//! From examples to batches: a [`Dataset`] has them, a [`Sampler`] chooses, a [`Loader`] fetches.

mod loader;
mod sampler;
mod shuffle;

use std::ops::Range;
use std::sync::Arc;

use crate::error::Result;
pub use loader::Loader;
pub use sampler::{Position, Sampler};

/// Examples, numbered from 0. A loader's workers fetch them, so they are made on the host.
pub trait Dataset: Send + Sync + 'static {
    /// One example.
    type Item: Send + 'static;

    /// How many there are.
    fn len(&self) -> usize;

    /// The example at `index`, which is below [`Dataset::len`]. For a run to resume exactly, it must
    /// be the same each time.
    fn get(&self, index: usize) -> Result<Self::Item>;

    /// What a loader calls: the example with any random augmentation, all drawn from `seed`. That follows
    /// from the [sampler's seed](Sampler::shuffle), the epoch and `index` alone, so it survives a resume.
    fn get_seeded(&self, index: usize, seed: u64) -> Result<Self::Item> {
        let _ = seed;
        self.get(index)
    }

    /// Whether there are none.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<T: Clone + Send + Sync + 'static> Dataset for Vec<T> {
    type Item = T;

    fn len(&self) -> usize {
        self.len()
    }

    fn get(&self, index: usize) -> Result<T> {
        Ok(self[index].clone())
    }
}

/// The numbers themselves, for a collating function that looks them up.
impl Dataset for Range<usize> {
    type Item = usize;

    fn len(&self) -> usize {
        ExactSizeIterator::len(self)
    }

    fn get(&self, index: usize) -> Result<usize> {
        Ok(self.start + index)
    }
}

impl<D: Dataset> Dataset for Arc<D> {
    type Item = D::Item;

    fn len(&self) -> usize {
        D::len(self)
    }

    fn get(&self, index: usize) -> Result<D::Item> {
        D::get(self, index)
    }

    fn get_seeded(&self, index: usize, seed: u64) -> Result<D::Item> {
        D::get_seeded(self, index, seed)
    }
}
