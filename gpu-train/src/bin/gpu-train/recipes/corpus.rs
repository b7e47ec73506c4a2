//! One long sequence of tokens, cut into passages.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use gpu_train::{Error, Loader, Result};

use super::{Input, fingerprint};
use crate::run::Run;

/// A batch is put together on the host, where running out of memory cannot be caught.
pub const MAX_BATCH_TOKENS: usize = 1 << 26;
/// About the most tokens that are worth the time to score.
pub const MAX_HELD_OUT: usize = 1 << 18;

/// Passages are `length + 1` tokens: each but the last is an input, each but the first a target.
pub struct Corpus<T> {
    pub training: Vec<i32>,
    /// A whole number of passages.
    pub held_out: Vec<i32>,
    pub length: usize,
    /// What the recipe knows about the tokens.
    pub about: T,
}

pub fn check_batch(batch: usize, length: usize) -> Result<()> {
    let limit = || format!("--batch times --length must be at most {MAX_BATCH_TOKENS}");
    if batch * length > MAX_BATCH_TOKENS { Err(Error::Usage(limit())) } else { Ok(()) }
}

impl<T: Send + Sync + 'static> Corpus<T> {
    /// Holds out up to a tenth of the tokens, which must make ten passages. It takes them in up
    /// to 100 stretches, evenly spaced, since the end of a sequence is often unlike the rest.
    pub fn new(path: &Path, unit: &str, tokens: &[i32], length: usize, about: T) -> Result<Self> {
        let (total, passage, least) = (tokens.len(), length + 1, 10 * (length + 1));
        if total < least {
            let needs = format!("--length {length} needs {least} {unit}, and it has {total}");
            return Err(Error::data(path, format!("it is too short: {needs}")));
        }
        let passages = ((total / 10).min(MAX_HELD_OUT) / passage).max(1);
        let stretches = passages.min(100);
        let (spacing, stretch) = (total / stretches, passages / stretches * passage);
        let (mut training, mut held_out) = (Vec::with_capacity(total), Vec::new());
        let (spaced, rest) = tokens.split_at(spacing * stretches);
        for part in spaced.chunks(spacing) {
            let (kept, held) = part.split_at(spacing - stretch);
            training.extend(kept);
            held_out.extend(held);
        }
        training.extend(rest);
        Ok(Self { training, held_out, length, about })
    }

    /// `tokens` are those that it was made from, and `meaning` is whatever else the data is.
    pub fn into_input(self, tokens: &[i32], meaning: &[u8]) -> Input<Self> {
        Input {
            largest_batch: self.starts().min(MAX_BATCH_TOKENS / self.length),
            fingerprint: fingerprint(&[bytemuck::cast_slice(tokens), meaning]),
            data: Arc::new(self),
        }
    }

    pub fn len(&self) -> usize {
        self.training.len() + self.held_out.len()
    }

    /// Batches of passages, one after another, that start anywhere.
    pub fn loader(self: &Arc<Self>, run: &Run<'_>) -> Result<Loader<Vec<i32>>> {
        let corpus = Arc::clone(self);
        run.loader(self.starts(), move |starts| {
            let passage = |start: usize| &corpus.training[start..=start + corpus.length];
            starts.into_iter().map(passage).collect::<Vec<_>>().concat()
        })
    }

    /// The mean of `loss`, which takes such a batch, over the held-out passages.
    pub fn held_out_loss(
        &self,
        run: &Run<'_>,
        loss: impl Fn(&[i32]) -> gpu_tensor::Result<gpu_tensor::Tensor>,
    ) -> Result<f64> {
        let passage = self.length + 1;
        let [mean] = run.mean_over(self.held_out.len() / passage, |Range { start, end }| {
            Ok([loss(&self.held_out[start * passage..end * passage])?])
        })?;
        Ok(mean)
    }

    fn starts(&self) -> usize {
        self.training.len() - self.length
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_token_is_either_trained_on_or_held_out() {
        for (len, passage) in [(20, 2), (650, 65), (5003, 65), (70_001, 9), (3_000_000, 300_000)] {
            let tokens: Vec<i32> = (0..len).collect();
            let Corpus { training, held_out, .. } =
                Corpus::new(Path::new(""), "", &tokens, passage - 1, ()).unwrap();
            assert!((passage..=tokens.len() / 10).contains(&held_out.len()));
            assert!(held_out.chunks(passage).all(|p| p[passage - 1] - p[0] == passage as i32 - 1));
            let mut all = [training, held_out].concat();
            all.sort();
            assert!(all == tokens);
        }
    }
}
