//! `text`: an LSTM that predicts the next character. Losses are in nats a character.

use std::path::Path;
use std::sync::Arc;

use clap::Args;
use gpu_nn::{Adam, Embedding, Linear, Lstm, LstmState, Module, cross_entropy};
use gpu_tensor::{Device, Generator, Result, Tensor, no_grad};
use gpu_train::State;
use gpu_train::formats::{self, Vocabulary};
use serde_json::json;

use super::corpus::{Corpus, check_batch};
use super::{Input, Recipe, Trained, metrics};
use crate::export::Export;
use crate::note;
use crate::options::{positive, up_to};
use crate::outcome::Outcome;
use crate::run::Run;
use crate::sample::{Request, Sample, draw};
use crate::saved::Saved;

const EMBEDDING: usize = 64;
/// How often the text is read by default, within limits on the number of steps.
const PASSES: usize = 10;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct Text {
    /// Characters in a passage
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = up_to(1 << 20))]
    length: usize,

    /// Units in each layer of the LSTM [default: 128, or 256 from 500,000 characters]
    #[arg(long, value_name = "N", value_parser = up_to(1 << 20))]
    hidden: Option<usize>,

    /// Layers of the LSTM
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = up_to(64))]
    layers: usize,

    /// Characters to draw from the trained model
    #[arg(long, value_name = "N", default_value_t = 400)]
    sample_length: u16,

    /// How freely they are drawn: lower is more cautious
    #[arg(long, value_name = "T", default_value_t = 0.7, value_parser = positive)]
    temperature: f64,

    /// The file's encoding, such as windows-1251 or shift_jis [default: UTF-8, else windows-1252]
    #[arg(long, value_name = "LABEL")]
    encoding: Option<String>,
}

#[derive(Module)]
struct Model {
    embedding: Embedding,
    lstm: Lstm,
    head: Linear,
    #[module(skip)]
    characters: Vec<char>,
}

impl Model {
    fn new(characters: &[char], hidden: usize, layers: usize, device: &Device) -> Result<Self> {
        Ok(Self {
            embedding: Embedding::new(characters.len(), EMBEDDING, device)?,
            lstm: Lstm::builder(EMBEDDING, hidden).layers(layers).build(device)?,
            head: Linear::new(hidden, characters.len(), device)?,
            characters: characters.into(),
        })
    }

    /// From `[length, batch]` tokens to the logits of those that follow, a row for each.
    fn forward(&self, tokens: &Tensor, state: Option<&LstmState>) -> Result<(Tensor, LstmState)> {
        let (outputs, state) = self.lstm.forward(&self.embedding.forward(tokens)?, state)?;
        Ok((self.head.forward(&outputs.flatten(0, 1)?)?, state))
    }

    fn loss(&self, passages: &[i32], length: usize, device: &Device) -> Result<Tensor> {
        let shape = [passages.len() / (length + 1), length + 1];
        let tokens = Tensor::from_slice(passages, &shape, device)?.t()?.contiguous()?;
        let (logits, _) = self.forward(&tokens.narrow(0, 0, length)?, None)?;
        cross_entropy(&logits, &tokens.narrow(0, 1, length)?.flatten(0, 1)?)
    }

    /// The `count` characters that follow the tokens of `prompt`.
    fn write(&self, prompt: &[i32], count: usize, heat: f64, seed: u64) -> Result<String> {
        let mut token = Tensor::from_slice(prompt, &[prompt.len(), 1], &self.head.weight.device())?;
        let generator = &Generator::new(seed);
        let (mut state, mut text) = (None, String::new());
        for _ in 0..count {
            let (logits, next) = self.forward(&token, state.as_ref())?;
            (token, state) =
                (draw(generator, &logits.narrow(0, token.len() - 1, 1)?, heat)?, Some(next));
            text.push(self.characters[token.item::<i64>()? as usize]);
        }
        Ok(text)
    }
}

impl Recipe for Text {
    const NAME: &str = "text";
    const ABOUT: &str = "A character LSTM, on a text file";
    const BATCH: &str = "32";
    const LEARNING_RATE: &str = "0.01";

    type Data = Corpus<Vocabulary>;

    fn read(&self, path: &Path, batch: usize) -> gpu_train::Result<Input<Self::Data>> {
        check_batch(batch, self.length)?;
        let formats::Text { contents, encoding, .. } =
            formats::Text::read_in(path, self.encoding.as_deref())?;
        if self.encoding.is_none() && !encoding.starts_with("UTF") {
            note(format_args!(
                "the text is not UTF-8, so it is read as {encoding}: if that is wrong, give its --encoding"
            ));
        }
        let vocabulary = Vocabulary::of(&contents);
        let tokens = vocabulary.encode(&contents)?;
        let alphabet = String::from_iter(vocabulary.characters());
        let corpus = Corpus::new(path, "characters", &tokens, self.length, vocabulary)?;
        let (distinct, held_out) = (corpus.about.characters().len(), corpus.held_out.len());
        note(format_args!(
            "data: {} characters in {encoding}, {distinct} distinct, {held_out} held out",
            tokens.len()
        ));
        Ok(corpus.into_input(&tokens, alphabet.as_bytes()))
    }

    fn train(&self, corpus: &Arc<Self::Data>, run: &Run<'_>) -> gpu_train::Result<Outcome> {
        let hidden = self.hidden.unwrap_or(if corpus.len() < 500_000 { 128 } else { 256 });
        let model = Model::new(corpus.about.characters(), hidden, self.layers, run.device)?;
        let mut adam = Adam::new(model.parameters(), run.settings.learning_rate)?;
        let first = corpus.training[0];
        let state = State::new()
            .module("model", &model)
            .optimizer("adam", &adam)
            .metadata("characters", String::from_iter(&model.characters))
            .metadata("hidden", hidden.to_string())
            .metadata("first", first.to_string());

        let loss = |passages: &[i32]| model.loss(passages, self.length, run.device);
        let validate = || Ok(metrics([("held_out_loss", corpus.held_out_loss(run, loss)?)]));
        let steps = (PASSES * corpus.len() / (run.joint_batch() * self.length)).clamp(150, 2000);
        let history = run
            .trainer(state, steps, validate)
            .run(&mut corpus.loader(run)?, |step| step.update(&mut adam, |batch| loss(&batch)))?;

        let count = run.repeats(self.sample_length.into());
        let sample = no_grad(|| model.write(&[first], count, self.temperature, run.settings.seed))?;
        Ok(Outcome::new(history, &model).sample(&sample))
    }
}

impl Trained for Text {
    fn takes_prompt(&self) -> bool {
        true
    }

    fn sample(&self, saved: &Saved, request: &Request) -> gpu_train::Result<Sample> {
        let characters: Vec<char> = saved.value::<String>("characters")?.chars().collect();
        let model = Model::new(&characters, saved.value("hidden")?, self.layers, &saved.device);
        let token = |wanted: char| {
            let unknown = || saved.fault(format!("the text that it learned has no {wanted:?}"));
            characters
                .iter()
                .position(|&known| known == wanted)
                .map(|at| at as i32)
                .ok_or_else(unknown)
        };
        let prompt = match request.prompt.as_deref() {
            None | Some("") => vec![saved.value("first")?],
            Some(prompt) => prompt.chars().map(token).collect::<Result<_, _>>()?,
        };
        let (count, heat) =
            (request.count.unwrap_or(1000), request.temperature.unwrap_or(self.temperature));
        Ok(Sample::Text(saved.restored("model", model?)?.write(
            &prompt,
            count,
            heat,
            request.seed,
        )?))
    }

    fn export(&self, export: &Export<'_>) -> gpu_train::Result<()> {
        let characters = export.saved.value::<String>("characters")?;
        let input = "the place of each character in `characters`, as [length, batch]";
        export.plain("model", json!({ "input": input, "characters": characters }))
    }
}
