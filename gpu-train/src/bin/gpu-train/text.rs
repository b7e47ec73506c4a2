//! The `text` recipe: an LSTM that predicts the next character. Losses are in nats a character.

use clap::Args;
use gpu_nn::{Adam, Embedding, Linear, Lstm, LstmState, Module, Optimizer, cross_entropy};
use gpu_tensor::{Device, Generator, Tensor, no_grad};
use gpu_train::formats::{Text, Vocabulary};
use gpu_train::{Error, Result, train, warm_up_and_decay};

use crate::note;
use crate::options::{Options, positive, up_to};
use crate::report::Report;

const EMBEDDING: usize = 64;
/// How often the text is read by default, within limits on the number of steps.
const PASSES: usize = 10;
const WARM_UP_STEPS: usize = 20;
/// A batch is put together on the host, where running out of memory cannot be caught.
const MAX_BATCH_CHARACTERS: usize = 1 << 26;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct Recipe {
    /// Passages in a batch
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = up_to(1 << 20))]
    batch: usize,

    /// Characters in a passage
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = up_to(1 << 20))]
    length: usize,

    /// Units in each layer of the LSTM [default: 128, or 256 from 500,000 characters]
    #[arg(long, value_name = "N", value_parser = up_to(1 << 20))]
    hidden: Option<usize>,

    /// Layers of the LSTM
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = up_to(64))]
    layers: usize,

    /// Adam's learning rate at its highest
    #[arg(long, value_name = "RATE", default_value_t = 0.01, value_parser = positive)]
    learning_rate: f64,

    /// Characters to draw from the trained model
    #[arg(long, value_name = "N", default_value_t = 400)]
    sample_length: u16,

    /// How freely they are drawn: lower is more cautious
    #[arg(long, value_name = "T", default_value_t = 0.7, value_parser = positive)]
    temperature: f64,
}

#[derive(Module)]
struct Model {
    embedding: Embedding,
    lstm: Lstm,
    head: Linear,
}

impl Model {
    fn new(corpus: &Corpus, recipe: &Recipe, device: &Device) -> gpu_tensor::Result<Self> {
        let characters = corpus.vocabulary.characters().len();
        let hidden = recipe.hidden.unwrap_or(if corpus.len() < 500_000 { 128 } else { 256 });
        Ok(Self {
            embedding: Embedding::new(characters, EMBEDDING, device)?,
            lstm: Lstm::builder(EMBEDDING, hidden).layers(recipe.layers).build(device)?,
            head: Linear::new(hidden, characters, device)?,
        })
    }

    /// From `[length, batch]` tokens to the logits of those that follow, a row for each.
    fn forward(
        &self,
        tokens: &Tensor,
        state: Option<&LstmState>,
    ) -> gpu_tensor::Result<(Tensor, LstmState)> {
        let (outputs, state) = self.lstm.forward(&self.embedding.forward(tokens)?, state)?;
        Ok((self.head.forward(&outputs.flatten(0, 1)?)?, state))
    }

    /// The mean loss of each character but the first, in passages of one length.
    fn loss(&self, passages: &[&[i32]], device: &Device) -> gpu_tensor::Result<Tensor> {
        let length = passages[0].len() - 1;
        let by_time: Vec<i32> =
            (0..=length).flat_map(|t| passages.iter().map(move |passage| passage[t])).collect();
        let tokens = Tensor::from_slice(&by_time, &[length + 1, passages.len()], device)?;
        let (logits, _) = self.forward(&tokens.narrow(0, 0, length)?, None)?;
        cross_entropy(&logits, &tokens.narrow(0, 1, length)?.flatten(0, 1)?)
    }
}

impl Recipe {
    pub fn train(&self, options: &Options) -> Result<Report> {
        let corpus = self.read(options)?;
        let device = options.open_device()?;
        let model = Model::new(&corpus, self, &device)?;
        let mut adam = Adam::new(model.parameters(), self.learning_rate)?;

        let steps_for_passes = PASSES * corpus.len() / (self.batch * self.length);
        let steps = options.steps.unwrap_or(steps_for_passes.clamp(150, 2000));
        let mut random = fastrand::Rng::with_seed(options.seed);
        let history = train(&device, steps, |step| {
            let starts =
                (0..self.batch).map(|_| random.usize(..corpus.training.len() - self.length));
            let passages: Vec<_> =
                starts.map(|start| &corpus.training[start..=start + self.length]).collect();
            let loss = model.loss(&passages, &device)?;
            adam.set_learning_rate(
                self.learning_rate * warm_up_and_decay(step, WARM_UP_STEPS, steps),
            )?;
            adam.step(loss.backward()?)?;
            Ok(loss)
        })?;

        let held_out_loss = no_grad(|| self.held_out_loss(&model, &corpus, &device))?;
        let sample = no_grad(|| self.sample(&model, &corpus, options.seed, &device))?;
        Report::new(&device, &model.parameters(), history, held_out_loss, &sample)
    }

    fn read(&self, options: &Options) -> Result<Corpus> {
        if self.batch * self.length > MAX_BATCH_CHARACTERS {
            let message = format!("--batch times --length must be at most {MAX_BATCH_CHARACTERS}");
            return Err(Error::Usage(message));
        }
        let Text { contents, encoding, .. } = Text::read(&options.data)?;
        let (vocabulary, tokens) = Vocabulary::encode(&contents);
        let (length, total, least) = (self.length, tokens.len(), 10 * (self.length + 1));
        if total < least {
            let reason = format!(
                "it is too short: --length {length} needs {least} characters, and it has {total}"
            );
            return Err(Error::data(&options.data, reason));
        }
        let corpus = Corpus::new(vocabulary, &tokens, length + 1);
        let (distinct, held_out) = (corpus.vocabulary.characters().len(), corpus.held_out.len());
        note(format_args!(
            "data: {total} characters in {encoding}, {distinct} distinct, {held_out} held out"
        ));
        Ok(corpus)
    }

    fn held_out_loss(&self, model: &Model, corpus: &Corpus, device: &Device) -> Result<f64> {
        let passages: Vec<_> = corpus.held_out.chunks(self.length + 1).collect();
        let mut total = 0.0;
        for batch in passages.chunks(self.batch) {
            total += f64::from(model.loss(batch, device)?.item::<f32>()?) * batch.len() as f64;
        }
        Ok(total / passages.len() as f64)
    }

    /// Carries on from the first character of the text, with a generator of its own.
    fn sample(&self, model: &Model, corpus: &Corpus, seed: u64, device: &Device) -> Result<String> {
        let generator = Generator::new(seed);
        let mut token = Tensor::from_slice(&[i64::from(corpus.training[0])], &[1, 1], device)?;
        let (mut state, mut sample) = (None, String::new());
        for _ in 0..self.sample_length {
            let (logits, next) = model.forward(&token, state.as_ref())?;
            // With the largest logit at 0, no temperature can make one infinite.
            let scaled = (&logits - logits.max(..))? / self.temperature.max(1e-6);
            token = generator.multinomial(&scaled?.softmax(1)?, 1)?;
            sample.push(corpus.vocabulary.characters()[token.item::<i64>()? as usize]);
            state = Some(next);
        }
        Ok(sample)
    }
}

struct Corpus {
    vocabulary: Vocabulary,
    training: Vec<i32>,
    /// A whole number of passages.
    held_out: Vec<i32>,
}

impl Corpus {
    /// About the most characters that are worth the time to score.
    const MAX_HELD_OUT: usize = 1 << 18;

    /// Holds out up to a tenth of the tokens, which must make ten passages. It takes them in up
    /// to 100 stretches, evenly spaced, since the end of a text is often unlike the rest.
    fn new(vocabulary: Vocabulary, tokens: &[i32], passage: usize) -> Self {
        let passages = ((tokens.len() / 10).min(Self::MAX_HELD_OUT) / passage).max(1);
        let stretches = passages.min(100);
        let (spacing, stretch) = (tokens.len() / stretches, passages / stretches * passage);
        let (mut training, mut held_out) = (Vec::with_capacity(tokens.len()), Vec::new());
        let (spaced, rest) = tokens.split_at(spacing * stretches);
        for part in spaced.chunks(spacing) {
            let (kept, held) = part.split_at(spacing - stretch);
            training.extend(kept);
            held_out.extend(held);
        }
        training.extend(rest);
        Self { vocabulary, training, held_out }
    }

    fn len(&self) -> usize {
        self.training.len() + self.held_out.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_character_is_either_trained_on_or_held_out() {
        for (len, passage) in [(20, 2), (650, 65), (5003, 65), (70_001, 9), (3_000_000, 300_000)] {
            let tokens: Vec<i32> = (0..len).collect();
            let Corpus { training, held_out, .. } =
                Corpus::new(Vocabulary::encode("").0, &tokens, passage);
            assert!((passage..=tokens.len() / 10).contains(&held_out.len()));
            assert!(held_out.chunks(passage).all(|p| p[passage - 1] - p[0] == passage as i32 - 1));
            let mut all = [training, held_out].concat();
            all.sort();
            assert!(all == tokens);
        }
    }
}
