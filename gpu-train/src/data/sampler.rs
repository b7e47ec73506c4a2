//! Which examples go into which batch.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use super::shuffle::Shuffle;
use crate::error::{Error, Result};

/// Divides each epoch into batches, as a function of the epoch's number alone.
#[derive(Clone)]
#[must_use]
pub struct Sampler {
    rule: Rule,
    seed: Option<u64>,
    drop_last: bool,
}

#[derive(Clone)]
enum Rule {
    Size(usize),
    Chosen(Arc<dyn Fn(u64) -> Vec<Vec<usize>> + Send + Sync>),
}

/// How far a [`Loader`](super::Loader) has come. It counts examples, so it holds at any batch size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Position {
    /// The epochs that are done.
    pub epoch: u64,
    /// The examples of this epoch that have been handed out.
    pub examples: usize,
}

impl Sampler {
    /// Batches of `size` examples in their own order. The last of an epoch may be smaller.
    pub fn batches_of(size: usize) -> Self {
        Self { rule: Rule::Size(size), seed: None, drop_last: false }
    }

    /// The batches of indices that `choose` lists for each epoch, such as ones of similar lengths.
    /// It may be asked for an epoch more than once, and must give the same answer.
    pub fn choosing(choose: impl Fn(u64) -> Vec<Vec<usize>> + Send + Sync + 'static) -> Self {
        Self { rule: Rule::Chosen(Arc::new(choose)), seed: None, drop_last: false }
    }

    /// Gives each epoch a new order: of the examples, or of the batches if those are chosen.
    pub fn shuffle(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Whether the last batch of an epoch is left out if it is short. Chosen batches all stay.
    pub fn drop_last(self, drop_last: bool) -> Self {
        Self { drop_last, ..self }
    }

    /// From a place in an epoch to an index below `len`.
    fn order(&self, len: usize, epoch: u64) -> impl Fn(usize) -> usize + use<> {
        let shuffle = self.seed.map(|seed| Shuffle::new(len, seed, epoch));
        move |place| shuffle.as_ref().map_or(place, |shuffle| shuffle.get(place))
    }
}

impl fmt::Debug for Sampler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sampler").field("seed", &self.seed).finish_non_exhaustive()
    }
}

/// The endless batches of a sampler, from some position on.
#[derive(Clone)]
pub(super) struct Cursor {
    sampler: Sampler,
    len: usize,
    position: Position,
    /// What is left of this epoch's chosen batches, once they have been asked for.
    chosen: VecDeque<Vec<usize>>,
}

impl Cursor {
    pub fn new(sampler: Sampler, len: usize) -> Result<Self> {
        let fault = match sampler.rule {
            _ if len == 0 => "the dataset is empty".into(),
            Rule::Size(0) => "a batch must hold at least one example".into(),
            Rule::Size(size) if sampler.drop_last && size > len => {
                format!("the dataset has {len} examples, which is less than one batch of {size}")
            }
            _ => {
                return Ok(Self {
                    sampler,
                    len,
                    position: Position::default(),
                    chosen: VecDeque::new(),
                });
            }
        };
        Err(Error::Usage(fault))
    }

    pub fn seek(&mut self, position: Position) {
        self.position = position;
        self.chosen.clear();
    }

    /// The indices of the next batch, and the position after it.
    pub fn advance(&mut self) -> Result<(Vec<usize>, Position)> {
        loop {
            let (batch, ends_epoch) = match self.sampler.rule.clone() {
                Rule::Size(size) => self.next_of_size(size),
                Rule::Chosen(choose) => self.next_chosen(&*choose)?,
            };
            self.position.examples += batch.len();
            if ends_epoch {
                self.position = Position { epoch: self.position.epoch + 1, examples: 0 };
            }
            // Only a position from another sampler can leave an epoch with no batch.
            if !batch.is_empty() {
                return Ok((batch, self.position));
            }
        }
    }

    fn next_of_size(&self, size: usize) -> (Vec<usize>, bool) {
        let Position { epoch, examples } = self.position;
        let least = if self.sampler.drop_last { size } else { 1 };
        let left = self.len.saturating_sub(examples);
        let taken = if left < least { 0 } else { size.min(left) };
        let batch = (examples..examples + taken).map(self.sampler.order(self.len, epoch));
        (batch.collect(), left - taken < least)
    }

    fn next_chosen(
        &mut self,
        choose: &dyn Fn(u64) -> Vec<Vec<usize>>,
    ) -> Result<(Vec<usize>, bool)> {
        let (Position { epoch, examples }, len) = (self.position, self.len);
        if self.chosen.is_empty() {
            let mut batches = choose(epoch);
            batches.retain(|batch| !batch.is_empty());
            if batches.is_empty() {
                return Err(Error::Usage(format!("no batch was chosen for epoch {epoch}")));
            }
            if let Some(index) = batches.iter().flatten().find(|&&index| index >= len) {
                return Err(Error::Usage(format!("index {index} was chosen, of {len} examples")));
            }
            let mut passed = 0;
            for index in (0..batches.len()).map(self.sampler.order(batches.len(), epoch)) {
                passed += batches[index].len();
                if passed > examples {
                    self.chosen.push_back(std::mem::take(&mut batches[index]));
                }
            }
        }
        Ok((self.chosen.pop_front().unwrap_or_default(), self.chosen.is_empty()))
    }
}
