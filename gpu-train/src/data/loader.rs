//! Fetching batches, on the caller's thread or ahead of it.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fmt, iter};

use gpu_tensor::{Purpose, Tensor, attribute};

use super::Dataset;
use super::sampler::{Cursor, Position, Sampler, Ticket};
use crate::error::{Error, Result};
use crate::parallel::Rank;

/// Makes the batch of some examples, in some epoch.
type Fetch<B> = Arc<dyn Fn(Vec<usize>, u64) -> Result<B> + Send + Sync>;

/// Batches of type `B`, one epoch after another without end.
///
/// ```
/// use gpu_train::{Loader, Sampler};
///
/// let mut loader = Loader::new(vec!['a', 'b', 'c'], Sampler::batches_of(2))?.prefetch(1);
/// assert_eq!(loader.epoch().collect::<Result<Vec<_>, _>>()?, [vec!['a', 'b'], vec!['c']]);
/// assert_eq!(loader.next_batch()?, ['a', 'b']);
/// # Ok::<(), gpu_train::Error>(())
/// ```
pub struct Loader<B> {
    fetch: Fetch<B>,
    cursor: Cursor,
    position: Position,
    weight: f64,
    joint_examples: usize,
    /// In all calls for a batch.
    waited: Duration,
    worker_count: usize,
    /// They take the batches in turn, starting with the first. They start when one is asked for.
    workers: Vec<Worker<B>>,
}

impl<T: Send + 'static> Loader<Vec<T>> {
    /// Batches that are lists of examples.
    pub fn new(dataset: impl Dataset<Item = T>, sampler: Sampler) -> Result<Self> {
        Self::collating(dataset, sampler, Ok)
    }
}

impl<const N: usize> Loader<[Tensor; N]> {
    /// Batches of the rows of tensors, which stay on their device. Leave it without
    /// [`Loader::prefetch`]: memory that another thread takes cannot be known in advance.
    #[track_caller]
    pub fn on_device(tensors: [Tensor; N], sampler: Sampler) -> Result<Self> {
        let rows = tensors.iter().map(|tensor| tensor.size(0)).collect::<Result<Vec<_>, _>>()?;
        if rows.windows(2).any(|pair| pair[0] != pair[1]) {
            return Err(Error::Usage(format!("the tensors differ in their rows: {rows:?}")));
        }
        Self::collating(0..rows.first().copied().unwrap_or(0), sampler, move |indices| {
            attribute(Purpose::Data, "Loader::on_device", || {
                let indices: Vec<_> = indices.into_iter().map(|index| index as i64).collect();
                let indices = Tensor::from_slice(&indices, &[indices.len()], tensors[0].device())?;
                let mut batch = tensors.clone();
                for tensor in &mut batch {
                    *tensor = tensor.index_select(0, &indices)?;
                }
                Ok(batch)
            })
        })
    }
}

impl<B: Send + 'static> Loader<B> {
    /// Batches that `collate` makes of lists of examples, as by padding and stacking them.
    pub fn collating<D: Dataset>(
        dataset: D,
        sampler: Sampler,
        collate: impl Fn(Vec<D::Item>) -> Result<B> + Send + Sync + 'static,
    ) -> Result<Self> {
        let cursor = Cursor::new(sampler.clone(), dataset.len(), Rank::default())?;
        let fetch = Arc::new(move |indices: Vec<usize>, epoch| {
            let get = |index| dataset.get_seeded(index, sampler.seed_of(epoch, index));
            collate(indices.into_iter().map(get).collect::<Result<_>>()?)
        });
        let position = Position::default();
        Ok(Self {
            fetch,
            cursor,
            position,
            weight: 1.0,
            joint_examples: 0,
            waited: Duration::ZERO,
            worker_count: 0,
            workers: Vec::new(),
        })
    }

    /// Fetches and collates on this many threads, each at most two batches ahead. The batches and
    /// their order stay the same. The default is 0, which uses the caller's thread.
    ///
    /// Dropping the loader, or a [seek](Self::seek), waits for the batches that are being made.
    #[must_use]
    pub fn prefetch(mut self, workers: usize) -> Self {
        self.worker_count = workers;
        self.seek(self.position);
        self
    }

    /// From here on, gives only the batches of `rank`. Together, the ranks' batches are the one that
    /// a sampler of their joint size would give. Chosen batches are dealt out whole.
    pub fn shard(&mut self, rank: Rank) -> Result<()> {
        self.cursor = self.cursor.for_rank(rank)?;
        self.seek(self.position);
        Ok(())
    }

    /// What to multiply the last batch's mean loss by, so that every example of every rank counts
    /// the same. It is 1 unless their batches differ in size, as at the end of an epoch. A rank that
    /// is left with nothing gets one example, and a weight of 0.
    pub fn batch_weight(&self) -> f64 {
        self.weight
    }

    /// How many examples the last batch had, with those of the other ranks.
    pub(crate) fn joint_examples(&self) -> usize {
        self.joint_examples
    }

    pub(crate) fn waited(&self) -> Duration {
        self.waited
    }

    pub(crate) fn examples(&self) -> usize {
        self.cursor.len
    }

    /// The next batch. After an error, a worker's included, the next call tries that batch again.
    pub fn next_batch(&mut self) -> Result<B> {
        let start = Instant::now();
        let fetched = match self.worker_count {
            0 => self
                .cursor
                .advance()
                .and_then(|(indices, at)| Ok(((self.fetch)(indices, at.epoch)?, at))),
            _ => self.receive(),
        };
        self.waited += start.elapsed();
        let (batch, Ticket { position, weight, joint_examples, .. }) =
            fetched.inspect_err(|_| self.seek(self.position))?;
        (self.position, self.weight, self.joint_examples) = (position, weight, joint_examples);
        Ok(batch)
    }

    /// The batches that are left of this epoch. They end early with an error.
    pub fn epoch(&mut self) -> impl Iterator<Item = Result<B>> {
        let (epoch, mut failed) = (self.position.epoch, false);
        iter::from_fn(move || {
            let is_open = !failed && self.position.epoch == epoch;
            is_open.then(|| self.next_batch().inspect_err(|_| failed = true))
        })
    }

    /// Where the next batch starts, however far the workers have come.
    pub fn position(&self) -> Position {
        self.position
    }

    /// Carries on from `position`.
    pub fn seek(&mut self, position: Position) {
        self.workers.clear();
        self.cursor.seek(position);
        self.position = position;
    }

    fn receive(&mut self) -> Result<(B, Ticket)> {
        for turn in self.workers.len()..self.worker_count {
            let (cursor, fetch) = (self.cursor.clone(), self.fetch.clone());
            self.workers.push(Worker::start(cursor, fetch, turn, self.worker_count)?);
        }
        let fetched = self.workers[0].receive();
        self.workers.rotate_left(1);
        fetched
    }
}

impl<B> fmt::Debug for Loader<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("position", &self.position).finish_non_exhaustive()
    }
}

/// A thread that fetches one batch in every `turns`.
struct Worker<B> {
    /// Dropped first, which tells the thread to end.
    batches: Receiver<Result<(B, Ticket)>>,
    thread: JoinOnDrop,
}

/// Until a worker has ended, it holds the dataset and its batches, which may be device memory.
struct JoinOnDrop(Option<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        // A panic concerns only whoever asks for that batch.
        let _ = self.0.take().map(JoinHandle::join);
    }
}

impl<B: Send + 'static> Worker<B> {
    fn start(mut cursor: Cursor, fetch: Fetch<B>, turn: usize, turns: usize) -> Result<Self> {
        let (sender, batches) = mpsc::sync_channel(1);
        let work = move || {
            for whose in (0..turns).cycle() {
                let fetched = match cursor.advance() {
                    Ok(_) if whose != turn => continue,
                    chosen => chosen.and_then(|(indices, at)| Ok((fetch(indices, at.epoch)?, at))),
                };
                if sender.send(fetched).is_err() {
                    return;
                }
            }
        };
        let thread = thread::Builder::new().name("loader".into()).spawn(work);
        let thread = thread.map_err(|why| Error::Worker(why.to_string()))?;
        Ok(Self { batches, thread: JoinOnDrop(Some(thread)) })
    }

    fn receive(&mut self) -> Result<(B, Ticket)> {
        self.batches.recv().unwrap_or_else(|_| {
            let panic = self.thread.0.take().and_then(|thread| thread.join().err());
            let message = panic.and_then(|panic| {
                let literal = panic.downcast_ref::<&str>().map(|text| text.to_string());
                literal.or_else(|| panic.downcast_ref::<String>().cloned())
            });
            Err(Error::Worker(message.unwrap_or_else(|| "it panicked".into())))
        })
    }
}
