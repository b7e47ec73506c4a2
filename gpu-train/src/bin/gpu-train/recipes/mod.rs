//! The recipes, and what the command needs of each.

mod audio;
mod classify;
mod corpus;
mod dynamics;
mod equations;
mod gan;
mod language;
mod text;

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::{ArgMatches, Args, Command};
use gpu_train::formats::{ImageSet, Images};
use gpu_train::{Checkpoint, Error, Goal, Metrics, Rank, Result};
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::Xxh3Default;

use crate::export::Export;
use crate::failure::Failure;
use crate::job::{self, Job};
use crate::options::parsed;
use crate::outcome::Outcome;
use crate::plan;
use crate::predict::Prediction;
use crate::run::Run;
use crate::sample::{Request, Sample};
use crate::saved::Saved;
use crate::{flags, note};

pub const RECIPES: [Entry; 6] = [
    Entry::of::<language::Language>(),
    Entry::of::<text::Text>(),
    Entry::of::<audio::Audio>(),
    Entry::of::<gan::Gan>(),
    Entry::of::<classify::Classify>(),
    Entry::of::<dynamics::Dynamics>(),
];

/// A model and the way to train it. The type holds its own flags.
///
/// So that a plan is exact, nothing in it may depend on the device or on a value that was read back,
/// and all its steps must have the same shapes.
pub trait Recipe: Args + Trained + Sync + 'static {
    const NAME: &str;
    const ABOUT: &str;
    /// The defaults of `--batch` and `--learning-rate`.
    const BATCH: &str;
    const LEARNING_RATE: &str;
    /// For flags that are newer than some checkpoints, the values that those were trained with.
    const FORMER_DEFAULTS: &[&str] = &[];

    /// What decides which validation is the best.
    const MEASURE: (&str, Goal) = ("held_out_loss", Goal::Lowest);

    type Data: Send + Sync;

    /// Flags for a new run that depend on its other flags or on the card, and yield to those given.
    fn defaults(&self, _has_bf16: impl FnOnce() -> bool) -> Vec<&'static str> {
        Vec::new()
    }

    /// Makes `--help` tell of those.
    fn describe(command: Command) -> Command {
        command
    }

    fn read(&self, path: &Path, batch: usize) -> Result<Input<Self::Data>>;

    /// Stands in for the data in a plan that is given none.
    fn imagine(&self, _batch: usize) -> Result<Input<Self::Data>> {
        Err(Error::Usage(format!("a plan of {} needs --data", Self::NAME)))
    }

    /// For what the data's fingerprint does not cover.
    fn check_resumable(&self, _data: &Self::Data, _earlier: &Checkpoint) -> Result<()> {
        Ok(())
    }

    fn train(&self, data: &Arc<Self::Data>, run: &Run<'_>) -> Result<Outcome>;
}

/// What a recipe does with a run that it has saved.
pub trait Trained {
    fn takes_prompt(&self) -> bool {
        false
    }

    fn sample(&self, saved: &Saved, request: &Request) -> Result<Sample>;

    fn predict(&self, saved: &Saved, _data: &Path, _batch: usize) -> Result<Vec<Prediction>> {
        Err(saved.fault("it is no classifier: use `sample`"))
    }

    fn export(&self, export: &Export<'_>) -> Result<()>;
}

/// A recipe's data, which is read once however often it is dry-run.
pub struct Input<D> {
    pub data: Arc<D>,
    pub largest_batch: usize,
    /// Tells whether a run is resumed on its own data, however that was saved.
    pub fingerprint: String,
}

/// A recipe, whatever its type.
pub struct Entry {
    name: &'static str,
    pub about: &'static str,
    pub command: fn() -> Command,
    pub train: fn(&ArgMatches) -> Result<Option<String>, Failure>,
    pub plan: fn(&ArgMatches) -> Result<String>,
    pub trained: Reopen,
}

/// Gives a recipe the flags of a checkpoint, overruled by others.
type Reopen = fn(&Checkpoint, Vec<String>) -> Result<Box<dyn Trained>>;

impl Entry {
    const fn of<R: Recipe>() -> Self {
        Self {
            name: R::NAME,
            about: R::ABOUT,
            command: job::command::<R>,
            train: |matches| Job::<R>::new(matches, Rank::from_env()?, false)?.train(),
            plan: plan::run::<R>,
            trained: |checkpoint, given| {
                Ok(Box::new(parsed::<R>(&flags::inherited::<R>(checkpoint, given)?)?))
            },
        }
    }
}

pub fn named(name: &str) -> Result<Entry> {
    let found = RECIPES.into_iter().find(|recipe| recipe.name == name);
    found.ok_or_else(|| Error::Usage(format!("{name:?} is not a recipe")))
}

fn fingerprint(parts: &[&[u8]]) -> String {
    let mut hasher = Xxh3Default::new();
    parts.iter().for_each(|part| hasher.update(part));
    format!("{:016x}", hasher.digest())
}

/// For a [`fingerprint`], since the same pixels in rows of another width are other images.
fn shape_bytes(&Images { height, width, .. }: &Images) -> Vec<u8> {
    [height, width].map(|side| (side as u64).to_le_bytes()).concat()
}

/// Counts the `files` of `folder` that were not read, and names the first of them.
fn note_skipped(folder: &Path, files: &[PathBuf], why: &str) {
    const NAMED: usize = 20;
    let names = files.iter().take(NAMED).map(|file| file.strip_prefix(folder).unwrap_or(file));
    let (count, names) = (files.len(), names.collect::<Vec<_>>());
    let (plural, more) = (if count == 1 { "" } else { "s" }, count - names.len());
    let more = if more > 0 { format!(" and {more} more") } else { String::new() };
    if count > 0 {
        note(format_args!("skipped {count} file{plural}, {why}: {names:?}{more}"));
    }
}

/// For [`flags::MODEL_FOLDER`].
fn whole_path(folder: &Path) -> String {
    std::path::absolute(folder).unwrap_or(folder.into()).to_string_lossy().into()
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let file =
        File::open(path).map_err(|error| Error::data(path, format!("cannot read it: {error}")))?;
    serde_json::from_reader(BufReader::new(file)).map_err(|error| Error::data(path, error))
}

fn note_skipped_images(path: &Path) -> Result<()> {
    if path.is_dir() {
        note_skipped(path, &ImageSet::skipped(path)?, "not of the training or test set");
    }
    Ok(())
}

fn metrics<const N: usize>(values: [(&str, f64); N]) -> Metrics {
    values.into_iter().map(|(name, value)| (name.into(), value)).collect()
}
