//! Drawing a text, a token at a time.

use gpu_tensor::fused::linear;
use gpu_tensor::{Generator, Result, Tensor};

use super::cache::Cache;
use super::language::Decoder;
use crate::evaluate;

const NAME: &str = "generate";

/// How [`generate`](super::LanguageModel::generate) chooses tokens.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sampling {
    max_tokens: usize,
    temperature: f64,
    top_k: Option<usize>,
    top_p: f64,
    seed: u64,
}

impl Sampling {
    /// At most this many tokens, each the likeliest. The cache takes room for them all at once.
    pub fn new(max_tokens: usize) -> Self {
        Self { max_tokens, temperature: 0.0, top_k: None, top_p: 1.0, seed: 0 }
    }

    setters! {
        /// What the logits are divided by before a token is drawn. At 0, the default, none is drawn.
        temperature: f64,
        /// Draws only from this many of the likeliest tokens.
        top_k: usize,
        /// Draws only from the fewest of those whose probabilities reach this share.
        top_p: f64,
        /// Seeds the draws, which leave the device's generator alone.
        seed: u64,
    }

    /// `logits` is `[vocabulary]`.
    fn choose(&self, logits: &Tensor, generator: &Generator) -> Result<i64> {
        if self.temperature == 0.0 {
            let best = logits.max(0)?;
            let token = best.eq(&best)?.if_else(logits.argmax(0)?, -1)?.item()?;
            ensure!(token >= 0, NAME, "the model's logits hold NaN");
            return Ok(token);
        }
        let (best, tokens) = logits.topk(self.top_k.unwrap_or(usize::MAX).min(logits.len()), 0)?;
        let below_best = (best.to_dtype(gpu_tensor::DType::F64)? - best.narrow(0, 0, 1))?;
        let shares = (below_best / self.temperature)?.softmax(0)?;
        let is_needed = (shares.cumsum(0)? - &shares)?.lt(self.top_p)?;
        tokens.index_select(0, &generator.multinomial(&is_needed.if_else(shares, 0)?, 1)?)?.item()
    }
}

/// An iterator of tokens. After an error it gives no more.
pub struct Generation<'a> {
    model: &'a dyn Decoder,
    sampling: Sampling,
    generator: Generator,
    cache: Cache,
    /// The tokens that the model has not seen yet. There are none once it has ended.
    unseen: Vec<i64>,
    left: usize,
}

impl<'a> Generation<'a> {
    #[track_caller]
    pub(super) fn new(model: &'a dyn Decoder, prompt: &[i64], sampling: Sampling) -> Result<Self> {
        let Sampling { max_tokens, temperature, top_k, top_p, seed } = sampling;
        ensure!(!prompt.is_empty(), NAME, "the prompt has no tokens");
        ensure!(
            temperature >= 0.0 && temperature.is_finite(),
            NAME,
            "the temperature must be finite and not negative, not {temperature}"
        );
        ensure!(top_k != Some(0), NAME, "top_k must be 1 or more");
        ensure!(
            top_p > 0.0 && top_p <= 1.0,
            NAME,
            "top_p must be above 0 and at most 1, not {top_p}"
        );
        // The last token is never fed back.
        let (fed, most) =
            (prompt.len().saturating_add(max_tokens) - 1, model.max_length().unwrap_or(usize::MAX));
        ensure!(
            fed <= most,
            NAME,
            "a prompt of {} and {max_tokens} more tokens do not fit the model's {most} positions",
            prompt.len()
        );
        let (generator, cache) = (Generator::new(seed), Cache::with_capacity(fed));
        Ok(Self { model, sampling, generator, cache, unseen: prompt.to_vec(), left: max_tokens })
    }

    fn after(&mut self, tokens: &[i64]) -> Result<i64> {
        let head = self.model.head();
        let hidden = self.model.hidden(
            &Tensor::from_slice(tokens, &[1, tokens.len()], &head.device())?,
            &mut self.cache,
        )?;
        self.cache.advance(tokens.len());
        let logits = linear(&hidden.select(1, -1)?, &head.tensor(), None)?;
        self.sampling.choose(&logits.squeeze(0)?, &self.generator)
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<i64>;

    fn next(&mut self) -> Option<Result<i64>> {
        let tokens = Some(std::mem::take(&mut self.unseen)).filter(|tokens| !tokens.is_empty())?;
        self.left = self.left.checked_sub(1)?;
        let token = evaluate(self.model, || self.after(&tokens));
        self.unseen.extend(token.iter().filter(|token| !self.model.end_tokens().contains(token)));
        Some(token)
    }
}

impl std::fmt::Debug for Generation<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Generation").field("sampling", &self.sampling).finish_non_exhaustive()
    }
}
