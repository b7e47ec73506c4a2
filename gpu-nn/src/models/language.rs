//! What every language model can do.

use gpu_tensor::fused::{self, linear};
use gpu_tensor::{Parameter, Result, Tensor};

use super::cache::Cache;
use super::projection::Projection;
use super::{Generation, Sampling};
use crate::{Module, linear_cross_entropy};

/// The target that transformers gives a token that has no loss.
const IGNORED: i64 = -100;

/// What differs between models.
pub trait Decoder: Module {
    /// From tokens, `[batch, length]`, which follow those in `cache`, to what the head reads.
    fn hidden(&self, tokens: &Tensor, cache: &mut Cache) -> Result<Tensor>;

    /// `[vocabulary, width]`
    fn head(&self) -> &Parameter;

    fn projections(&mut self) -> Vec<&mut Projection>;

    /// The longest text that it can take, if it has a limit.
    fn max_length(&self) -> Option<usize>;

    fn end_tokens(&self) -> &[i64];
}

/// A model that predicts each token from those before it: a [`Gpt2`](super::Gpt2) or a
/// [`Llama`](super::Llama). Tokens are integers, `[batch, length]`, with any padding at the end.
pub trait LanguageModel: Decoder {
    /// The logits of the token after each, `[batch, length, vocabulary]`.
    #[track_caller]
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        linear(&self.hidden(checked(tokens)?, &mut Cache::default())?, &self.head().tensor(), None)
    }

    /// The mean cross-entropy, which never holds all the logits. `targets` has the token after each of
    /// `tokens`, or -100 where there is to be no loss.
    #[track_caller]
    fn loss(&self, tokens: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let hidden = self.hidden(checked(tokens)?, &mut Cache::default())?;
        linear_cross_entropy(&hidden, &self.head().tensor(), None, targets, Some(IGNORED))
    }

    /// [`loss`](Self::loss) for rows that each hold several documents, none of which sees another.
    /// `positions` has each token's place in its own, from 0. It gives the sum and the number of targets.
    #[track_caller]
    fn packed_loss(
        &self,
        tokens: &Tensor,
        targets: &Tensor,
        positions: &Tensor,
    ) -> Result<(Tensor, Tensor)> {
        let shapes = [checked(tokens)?, targets, positions].map(Tensor::shape);
        ensure!(
            shapes == [shapes[0]; 3],
            "LanguageModel",
            "the tokens, targets and positions differ in shape: {shapes:?}"
        );
        let hidden = self.hidden(tokens, &mut Cache::packed(positions)?)?.flatten(0, 1)?;
        let (head, targets) = (self.head().tensor(), targets.flatten(0, 1)?);
        let sum = fused::linear_cross_entropy(&hidden, &head, None, &targets, Some(IGNORED))?;
        Ok((sum, targets.ne(IGNORED)?.sum(..)?))
    }

    /// The tokens that follow `prompt`, each computed when it is asked for, in evaluation mode. They
    /// stop after the config's `eos_token_id`.
    #[track_caller]
    fn generate(&self, prompt: &[i64], sampling: Sampling) -> Result<Generation<'_>>;
}

impl<M: Decoder> LanguageModel for M {
    fn generate(&self, prompt: &[i64], sampling: Sampling) -> Result<Generation<'_>> {
        Generation::new(self, prompt, sampling)
    }
}

#[track_caller]
fn checked(tokens: &Tensor) -> Result<&Tensor> {
    ensure!(
        tokens.rank() == 2,
        "LanguageModel",
        "the tokens must be [batch, length], not {:?}",
        tokens.shape()
    );
    Ok(tokens)
}
