//! A causal character transformer, trained in about the smallest budget that it fits.
//!
//! `cargo run --release --example transformer -- TEXT_FILE RUN_FOLDER` trains it and prints a sample.
//! After Ctrl-C, the same command carries on.

use std::process::ExitCode;

use gpu_nn::functional::{gelu, linear};
use gpu_nn::{
    AdamW, AttentionOptions, Dropout, Embedding, Linear, Module, MultiheadAttention, RmsNorm,
    evaluate, linear_cross_entropy,
};
use gpu_tensor::{DType, Device, Result, Tensor};
use gpu_train::formats::{Text, Vocabulary};
use gpu_train::{Earlier, Error, Interrupt, Loader, Planner, Sampler, State, Trainer, schedule};

const CONTEXT: usize = 32;
const WIDTH: usize = 64;
const HEADS: usize = 4;
const LAYERS: usize = 3;

#[derive(Module)]
struct Block {
    attention_norm: RmsNorm,
    attention: MultiheadAttention,
    mlp_norm: RmsNorm,
    up: Linear,
    down: Linear,
    dropout: Dropout,
}

impl Block {
    fn new(device: &Device) -> Result<Self> {
        Ok(Self {
            attention_norm: RmsNorm::new(WIDTH, device)?,
            attention: MultiheadAttention::builder(WIDTH, HEADS)
                .batch_first(true)
                .dropout(0.1)
                .build(device)?,
            mlp_norm: RmsNorm::new(WIDTH, device)?,
            up: Linear::new(WIDTH, 4 * WIDTH, device)?,
            down: Linear::new(4 * WIDTH, WIDTH, device)?,
            dropout: Dropout::new(0.1)?,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let own = self.attention_norm.forward(x)?;
        let attended =
            self.attention.forward(&own, &own, &own, &AttentionOptions::new().causal(true))?;
        let x = (x + self.dropout.forward(&attended)?)?;
        let hidden = gelu(&self.up.forward(&self.mlp_norm.forward(&x)?)?)?;
        x + self.dropout.forward(&self.down.forward(&hidden)?)?
    }
}

#[derive(Module)]
struct Transformer {
    tokens: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    norm: RmsNorm,
}

impl Transformer {
    fn new(characters: usize, device: &Device) -> Result<Self> {
        let tokens = Embedding::new(characters, WIDTH, device)?;
        let positions = Embedding::new(CONTEXT, WIDTH, device)?;
        // With the head tied to them, standard normal vectors would start the logits far apart.
        for weight in [&tokens.weight, &positions.weight] {
            weight.assign((weight.tensor() * 0.02)?)?;
        }
        Ok(Self {
            tokens,
            positions,
            blocks: (0..LAYERS).map(|_| Block::new(device)).collect::<Result<_>>()?,
            norm: RmsNorm::new(WIDTH, device)?,
        })
    }

    /// From tokens, `[batch, steps]`, to vectors that are like those of the tokens that follow them.
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        let positions =
            self.positions.forward(&Tensor::arange(tokens.size(1)?, tokens.device())?)?;
        let x = (self.tokens.forward(tokens)? + positions)?;
        self.norm.forward(&self.blocks.iter().try_fold(x, |x, block| block.forward(&x))?)
    }

    /// Draws the token that follows `tokens`.
    fn sample(&self, tokens: &[i32], device: &Device) -> Result<i32> {
        let recent = &tokens[tokens.len().saturating_sub(CONTEXT)..];
        let recent = Tensor::from_slice(recent, &[1, recent.len()], device)?;
        let logits = evaluate(self, || {
            linear(&self.forward(&recent)?.select(1, -1)?, &self.tokens.weight.tensor(), None)
        })?;
        logits.softmax(-1)?.multinomial(1)?.to_dtype(DType::I32)?.item()
    }
}

fn tokenize(text: &str) -> Result<(Vocabulary, Vec<i32>), Error> {
    let vocabulary = Vocabulary::of(text);
    vocabulary.encode(text).map(|tokens| (vocabulary, tokens))
}

/// Trains a new model on every passage of `text`, in a trainer that `configure` may add to.
fn train(
    (vocabulary, text): &(Vocabulary, Vec<i32>),
    device: &Device,
    batch: usize,
    steps: usize,
    configure: impl FnOnce(Trainer) -> Trainer,
) -> Result<Transformer, Error> {
    let model = Transformer::new(vocabulary.characters().len(), device)?;
    let mut adamw = AdamW::new(model.parameters(), 3e-3)?;
    let loss = |starts: Vec<usize>| {
        let passages: Vec<_> = starts.iter().map(|&start| &text[start..=start + CONTEXT]).collect();
        let passages =
            Tensor::from_slice(&passages.concat(), &[starts.len(), CONTEXT + 1], device)?;
        let (inputs, targets) = (passages.narrow(1, 0, CONTEXT)?, passages.narrow(1, 1, CONTEXT)?);
        linear_cross_entropy(
            &model.forward(&inputs)?,
            &model.tokens.weight.tensor(),
            None,
            &targets,
            None,
        )
    };
    let starts = 0..text.len().saturating_sub(CONTEXT);
    let mut loader = Loader::new(starts, Sampler::batches_of(batch).shuffle(0))?;
    let state = State::new().module("model", &model).optimizer("adamw", &adamw);
    configure(Trainer::new(device, state, steps).schedule(schedule::cosine(5, steps)).clip(1.0))
        .run(&mut loader, |step| step.update(&mut adamw, loss))?;
    Ok(model)
}

fn run() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [file, folder] = &arguments[..] else {
        return Err("usage: transformer TEXT_FILE RUN_FOLDER".into());
    };
    let corpus @ (vocabulary, text) = &tokenize(&Text::read(file)?.contents)?;
    if text.len() <= CONTEXT {
        return Err(format!("{}: it needs over {CONTEXT} characters", file.display()).into());
    }

    let (device, batch) = (Device::auto().open()?, 32);
    let kind = if device.why_no_gpu().is_some() { Device::cpu() } else { Device::cuda(0) };
    let planner = Planner::new(kind, batch, |device, batch| {
        train(corpus, device, batch, 3, |trainer| trainer).map(drop)
    });
    let budget = planner.smallest_budget()?.budget;
    eprintln!("training in {budget}; with no budget it would take {}", planner.peak()?.bytes);
    device.set_budget(Some(budget))?;

    let ctrl_c = Interrupt::on_signals()?;
    let model = train(corpus, &device, batch, 500, |trainer| {
        trainer.folder(folder, Earlier::Resume).stop_on(&ctrl_c)
    })?;

    let mut tokens = vec![text[0]];
    for _ in 0..400 {
        tokens.push(model.sample(&tokens, &device)?);
    }
    println!("{}", vocabulary.decode(&tokens)?);
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("{error}");
    ExitCode::FAILURE
}

#[cfg(test)]
mod tests {
    use gpu_tensor::{ByteSize, Parameter, Precision};
    use gpu_train::checksum;

    use super::*;

    fn corpus() -> (Vocabulary, Vec<i32>) {
        tokenize(&"abacad".repeat(20)).unwrap()
    }

    /// What follows an `a` depends on the character before it, so this takes attention.
    #[test]
    fn it_learns_from_what_came_before() -> Result<(), Error> {
        let (corpus, device) = (corpus(), Device::cpu().open()?);
        let model = train(&corpus, &device, 4, 120, |trainer| trainer.quiet(true))?;
        let mut tokens = corpus.1[..4].to_vec();
        while tokens.len() < 16 {
            tokens.push(model.sample(&tokens, &device)?);
        }
        assert_eq!(tokens, corpus.1[..16]);
        Ok(())
    }

    #[test]
    fn a_tight_budget_changes_no_bit() -> Result<(), Error> {
        let weights = |device: &Device| {
            let model = train(&corpus(), device, 24, 2, |trainer| trainer.quiet(true))?;
            Ok::<_, Error>(checksum(model.parameters().iter().map(Parameter::tensor))?)
        };
        for precision in [Precision::F32, Precision::Bf16] {
            let free = Device::cpu().precision(precision).open()?;
            let expected = weights(&free)?;
            let budget = ByteSize(free.memory().peak_live * 2 / 3);
            let tight = Device::cpu().precision(precision).budget(budget).open()?;
            assert_eq!(weights(&tight)?, expected);
            assert!(tight.activity().recomputed_ops > 0);
        }
        Ok(())
    }
}
