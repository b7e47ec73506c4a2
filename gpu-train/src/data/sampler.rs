//! Which examples go into which batch.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::shuffle::Shuffle;
use crate::error::{Error, Result};
use crate::parallel::Rank;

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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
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

    /// For [`Dataset::get_seeded`](super::Dataset::get_seeded).
    pub(super) fn seed_of(&self, epoch: u64, index: usize) -> u64 {
        // As the hash's own seed, a small one would only permute the examples' seeds.
        xxh3_64([self.seed.unwrap_or(0), epoch, index as u64].map(u64::to_le_bytes).as_flattened())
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

/// What comes with a batch.
#[derive(Clone, Copy)]
pub(super) struct Ticket {
    /// That which it is part of.
    pub epoch: u64,
    /// The position after it.
    pub position: Position,
    /// Its size over the mean size of all the ranks' batches.
    pub weight: f64,
    /// The size of all the ranks' batches together.
    pub joint_examples: usize,
}

/// The endless batches of a sampler, from some position on.
#[derive(Clone)]
pub(super) struct Cursor {
    sampler: Sampler,
    pub len: usize,
    rank: Rank,
    position: Position,
    /// What is left of this epoch's chosen batches, once they have been asked for.
    chosen: VecDeque<Vec<usize>>,
}

impl Cursor {
    pub fn new(sampler: Sampler, len: usize, rank: Rank) -> Result<Self> {
        let fault = match sampler.rule {
            _ if len == 0 => "the dataset is empty".into(),
            Rule::Size(0) => "a batch must hold at least one example".into(),
            Rule::Size(size) if sampler.drop_last && size > len => {
                format!("the dataset has {len} examples, which is less than one batch of {size}")
            }
            Rule::Size(size) if sampler.drop_last && size > len / rank.count() => {
                let ranks = rank.count();
                format!("the dataset has {len} examples, too few for {ranks} batches of {size}")
            }
            _ => {
                return Ok(Self {
                    sampler,
                    len,
                    rank,
                    position: Position::default(),
                    chosen: VecDeque::new(),
                });
            }
        };
        Err(Error::Usage(fault))
    }

    pub fn for_rank(&self, rank: Rank) -> Result<Self> {
        Self::new(self.sampler.clone(), self.len, rank)
    }

    pub fn seek(&mut self, position: Position) {
        self.position = position;
        self.chosen.clear();
    }

    /// The indices of this rank's next batch. Every rank moves past the batches of them all.
    pub fn advance(&mut self) -> Result<(Vec<usize>, Ticket)> {
        loop {
            let (mut batches, ends_epoch) = match self.sampler.rule.clone() {
                Rule::Size(size) => self.next_of_size(size),
                Rule::Chosen(choose) => self.next_chosen(&*choose)?,
            };
            let epoch = self.position.epoch;
            let total = batches.iter().map(Vec::len).sum::<usize>();
            self.position.examples += total;
            if ends_epoch {
                self.position = Position { epoch: epoch + 1, examples: 0 };
            }
            // Only a position from another sampler can leave an epoch with no batch.
            if let Some(&first) = batches.iter().flatten().next() {
                let own = batches.swap_remove(self.rank.index());
                let weight = (own.len() * self.rank.count()) as f64 / total as f64;
                // A rank with nothing still takes the step, on an example that counts for nothing.
                let own = if own.is_empty() { vec![first] } else { own };
                return Ok((
                    own,
                    Ticket { epoch, position: self.position, weight, joint_examples: total },
                ));
            }
        }
    }

    /// A batch for each rank, and whether they end the epoch.
    fn next_of_size(&self, size: usize) -> (Vec<Vec<usize>>, bool) {
        let (Position { epoch, examples }, ranks) = (self.position, self.rank.count());
        let size = size.saturating_mul(ranks);
        let least = if self.sampler.drop_last { size } else { 1 };
        let left = self.len.saturating_sub(examples);
        let taken = if left < least { 0 } else { size.min(left) };
        let order = self.sampler.order(self.len, epoch);
        let start = |rank: usize| examples + (taken * rank).div_ceil(ranks);
        let batches = (0..ranks).map(|rank| (start(rank)..start(rank + 1)).map(&order).collect());
        (batches.collect(), left - taken < least)
    }

    fn next_chosen(
        &mut self,
        choose: &dyn Fn(u64) -> Vec<Vec<usize>>,
    ) -> Result<(Vec<Vec<usize>>, bool)> {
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
        let batches = (0..self.rank.count()).map(|_| self.chosen.pop_front().unwrap_or_default());
        Ok((batches.collect(), self.chosen.is_empty()))
    }
}
