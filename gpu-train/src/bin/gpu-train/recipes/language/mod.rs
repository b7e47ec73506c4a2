//! `language`: tunes a published language model, whole or with LoRA. Losses are in nats a token.

mod base;
mod trained;

use std::path::Path;
use std::sync::Arc;

use clap::{Args, Command};
use gpu_nn::models::Lora;
use gpu_nn::{AdamW, Module, evaluate};
use gpu_tensor::{DType, Device, Precision, Tensor};
use gpu_train::formats::{PackedRow, PackedText, Tokenizer};
use gpu_train::{Checkpoint, Dataset, Error, Loader, Result, State};

use super::corpus::{MAX_BATCH_TOKENS, MAX_HELD_OUT, check_batch};
use super::{Input, Recipe, metrics, note_skipped, whole_path};
use crate::flags::MODEL_FOLDER;
use crate::note;
use crate::options::up_to;
use crate::outcome::Outcome;
use crate::run::Run;
use base::Base;

const LENGTH: usize = 1024;
/// How often a corpus is read by default. A large one is read once.
const PASSES: usize = 3;
const IMAGINED_ROWS: usize = 1 << 17;

/// The names of what a checkpoint holds.
const ADAPTERS: &str = "lora";
const WHOLE_MODEL: &str = "model";
const WEIGHT_TYPE: &str = "weight_type";
const HAS_CHATS: &str = "has_chats";

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct Language {
    /// A GPT-2, Llama, Qwen2 or Qwen3: its folder, or its name in the Hugging Face cache
    #[arg(long, value_name = "FOLDER|NAME")]
    model: Option<String>,

    /// Train only adapters of this rank, such as 16 [default: every weight is trained]
    #[arg(long, value_name = "RANK", value_parser = up_to(1 << 12))]
    lora: Option<usize>,

    /// Tokens in each row of a batch [default: 1024, or all that the model takes]
    #[arg(long, value_name = "N", value_parser = up_to(1 << 20))]
    length: Option<usize>,

    /// The data's encoding, such as windows-1252 or shift_jis [default: UTF-8]
    #[arg(long, value_name = "LABEL")]
    encoding: Option<String>,
}

pub struct Data {
    base: Base,
    length: usize,
    /// A plan may have none.
    text: Option<PackedText>,
    training: Vec<usize>,
    held_out: Vec<usize>,
}

/// Tokens, targets and positions.
type Batch = [Vec<i32>; 3];

impl Data {
    /// Holds out up to a tenth of the rows, evenly spaced.
    fn new(base: Base, length: usize, rows: usize, text: Option<PackedText>) -> Self {
        let spacing = (rows * length / MAX_HELD_OUT).max(10);
        let (held_out, training) = (0..rows).partition(|row| row % spacing == 1);
        Self { base, length, text, training, held_out }
    }

    fn batch(&self, rows: impl ExactSizeIterator<Item = usize>) -> Result<Batch> {
        let Some(text) = &self.text else {
            return Ok([(); 3].map(|()| vec![0; rows.len() * self.length]));
        };
        let mut batch = Batch::default();
        for row in rows {
            let PackedRow { tokens, targets, positions, .. } = text.get(row)?;
            batch
                .iter_mut()
                .zip([tokens, targets, positions])
                .for_each(|(all, own)| all.extend(own));
        }
        Ok(batch)
    }
}

impl Language {
    /// With the length of a row and the size of its vocabulary. It refuses a model that cannot be built before any data is read.
    fn base(&self, batch: usize) -> Result<(Base, usize, usize)> {
        let base = Base::find(self.model.as_deref())?;
        let vocabulary = base.blank(DType::Bf16, &Device::dry_run().open()?)?.head().shape()[0];
        let most = base.positions().unwrap_or(usize::MAX);
        let length = self.length.unwrap_or(LENGTH.min(most));
        if length > most {
            return Err(Error::Usage(format!(
                "--length {length} is more than the model's {most} positions"
            )));
        }
        check_batch(batch, length).map(|()| (base, length, vocabulary))
    }
}

impl Recipe for Language {
    const NAME: &str = "language";
    const ABOUT: &str =
        "A published language model, tuned on text or JSON Lines, whole or with LoRA";
    const BATCH: &str = "8";
    const LEARNING_RATE: &str = "0.00002";

    type Data = Data;

    fn defaults(&self, has_bf16: impl FnOnce() -> bool) -> Vec<&'static str> {
        let rate = self.lora.map(|_| "--learning-rate=0.0002");
        [Some("--clip=1"), rate, has_bf16().then_some("--precision=bf16")]
            .into_iter()
            .flatten()
            .collect()
    }

    fn describe(command: Command) -> Command {
        let helps = [
            (
                "learning_rate",
                "The learning rate at its highest [default: 0.00002, or 0.0002 with --lora]",
            ),
            (
                "precision",
                "The arithmetic of matrix products: f32, tf32 or bf16 [default: bf16 if the card has it]",
            ),
            ("clip", "The largest norm of an update's gradients [default: 1]"),
        ];
        helps.into_iter().fold(command, |all, (id, help)| {
            all.mut_arg(id, |it| it.hide_default_value(true).help(help))
        })
    }

    fn read(&self, path: &Path, batch: usize) -> Result<Input<Data>> {
        let (base, length, vocabulary) = self.base(batch)?;
        let tokenizer = Tokenizer::read(&base.folder)?;
        note("reading the data: tokenising it takes some minutes for each GiB, the first time");
        let text = PackedText::read(path, &tokenizer, length, self.encoding.as_deref())?;
        note_skipped(path, &text.skipped, "hidden or of another kind");
        let (PackedText { tokens, highest_token, divided, fingerprint, .. }, rows) =
            (&text, text.len());
        if *highest_token as usize >= vocabulary {
            let reason = format!(
                "its tokenizer gives token {highest_token}, and the model has {vocabulary}"
            );
            return Err(Error::data(&base.folder, reason));
        }
        if rows < 2 {
            return Err(Error::data(
                path,
                "it is too short: it needs one sample to train on, and one to hold out",
            ));
        }
        if *divided > 0 {
            note(format_args!(
                "{divided} samples are longer than --length {length}, so their later parts lose their prompts"
            ));
        }
        let (tokens, fingerprint) = (*tokens, format!("{fingerprint:016x}"));
        let data = Data::new(base, length, rows, Some(text));
        note(format_args!(
            "data: {tokens} tokens in {rows} rows of {length}, {} of them held out",
            data.held_out.len()
        ));
        Ok(Input {
            largest_batch: data.training.len().min(MAX_BATCH_TOKENS / length),
            data: data.into(),
            fingerprint,
        })
    }

    fn imagine(&self, batch: usize) -> Result<Input<Data>> {
        let (base, length, _) = self.base(batch)?;
        let largest_batch = (MAX_BATCH_TOKENS / length).min(IMAGINED_ROWS / 2);
        let data = Data::new(base, length, IMAGINED_ROWS, None).into();
        Ok(Input { data, largest_batch, fingerprint: String::new() })
    }

    fn check_resumable(&self, data: &Data, earlier: &Checkpoint) -> Result<()> {
        self.lora.map_or(Ok(()), |_| data.base.check_is_that_of(earlier))
    }

    fn train(&self, data: &Arc<Data>, run: &Run<'_>) -> Result<Outcome> {
        let (Data { base, length, text, training, held_out }, device) = (&**data, run.device);
        let is_rounded = self.lora.is_some() && run.settings.precision == Precision::Bf16;
        let dtype = if is_rounded { DType::Bf16 } else { DType::F32 };
        let mut model =
            if run.is_real() { base.load(dtype, device) } else { base.blank(dtype, device) }?;
        let lora = self.lora.map(|rank| Lora::builder(rank).build(&mut *model)).transpose()?;
        model.set_training(true);
        let (name, trained): (_, &dyn Module) = match &lora {
            Some(lora) => (ADAPTERS, lora),
            None => (WHOLE_MODEL, &*model),
        };
        let adam = AdamW::builder(run.settings.learning_rate).weight_decay(0.0);
        let mut adam = adam.build(trained.parameters())?;
        let mut state = State::new().module(name, trained).optimizer("adam", &adam);
        if let Some(text) = text.as_ref().filter(|_| run.is_real()) {
            state = state
                .metadata(MODEL_FOLDER, whole_path(&base.folder))
                .metadata(base::FINGERPRINT, base.fingerprint())
                .metadata(WEIGHT_TYPE, dtype.to_string())
                .metadata(HAS_CHATS, text.has_chats.to_string());
        }

        let loss = |batch: Batch| {
            let upload =
                |all: Vec<i32>| Tensor::from_slice(&all, &[all.len() / length, *length], device);
            let [tokens, targets, positions] = batch.map(upload);
            model.packed_loss(&tokens?, &targets?, &positions?)
        };
        let validate = || {
            let [sum, count] = evaluate(&*model, || {
                run.mean_over(held_out.len(), |rows| {
                    let (sum, count) = loss(data.batch(held_out[rows.clone()].iter().copied())?)?;
                    let rows = (rows.end - rows.start) as f64;
                    Ok([(sum / rows)?, (count.to_dtype(DType::F32)? / rows)?])
                })
            })?;
            Ok(metrics([("held_out_loss", sum / count)]))
        };
        let shared = Arc::clone(data);
        let collate = move |places: Vec<usize>| {
            shared.batch(places.into_iter().map(|at| shared.training[at]))
        };
        let mut loader = Loader::collating(0..training.len(), run.sampler(), collate)?
            .prefetch(run.is_real().into());
        let one_pass = training.len() / (run.joint_batch() * run.settings.accumulate);
        let steps = (PASSES * one_pass).clamp(20, one_pass.max(1000));
        let history = run
            .trainer(state, steps, validate)
            .run(&mut loader, |step| step.update_counted(&mut adam, loss))?;
        Ok(Outcome::new(history, trained))
    }
}
