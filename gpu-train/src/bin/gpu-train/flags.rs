//! The flags that a checkpoint keeps: the [`Settings`] and the recipe's own.

use std::path::Path;

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command};
use gpu_train::{Checkpoint, Error, Result};

use crate::options::Settings;
use crate::recipes::Recipe;

/// The keys of a checkpoint's metadata that every recipe has.
pub const RECIPE: &str = "recipe";
/// Each as `--flag=value`, with spaces between. A value's own are `%20`, and its `%` is `%25`.
pub const FLAGS: &str = "flags";
/// If there is a `--model`, the whole path of its folder.
pub const MODEL_FOLDER: &str = "model_folder";

/// Adds them, with this recipe's defaults.
pub fn augment<R: Recipe>(command: Command) -> Command {
    R::augment_args(Settings::augment_args(command))
        .mut_arg("batch", |batch| batch.default_value(R::BATCH))
        .mut_arg("learning_rate", |rate| rate.default_value(R::LEARNING_RATE))
}

/// Those that have a value from a source that is `wanted`.
fn list<R: Recipe>(matches: &ArgMatches, wanted: fn(ValueSource) -> bool) -> Vec<String> {
    let kept = augment::<R>(Command::new(R::NAME));
    let flags = kept.get_arguments().filter_map(|flag| {
        let id = flag.get_id().as_str();
        matches.value_source(id).filter(|&source| wanted(source))?;
        let value = matches.get_raw(id)?.next()?.to_string_lossy();
        Some(format!("--{}={}", flag.get_long()?, value.trim()))
    });
    flags.collect()
}

pub fn given<R: Recipe>(matches: &ArgMatches) -> Vec<String> {
    list::<R>(matches, |source| source == ValueSource::CommandLine)
}

pub fn to_text<R: Recipe>(matches: &ArgMatches) -> String {
    let escaped = |flag: String| flag.replace('%', "%25").replace(' ', "%20");
    Vec::from_iter(list::<R>(matches, |_| true).into_iter().map(escaped)).join(" ")
}

/// Later flags overrule earlier ones.
pub fn parse<R: Recipe>(flags: impl Iterator<Item = String>) -> clap::error::Result<ArgMatches> {
    let command = Command::new(R::NAME).no_binary_name(true).args_override_self(true);
    augment::<R>(command).try_get_matches_from(flags)
}

/// Those of a checkpoint, overruled by those that are `given`.
pub fn inherited<R: Recipe>(checkpoint: &Checkpoint, given: Vec<String>) -> Result<ArgMatches> {
    let saved = checkpoint.metadata(FLAGS).filter(|_| checkpoint.metadata(RECIPE) == Some(R::NAME));
    let other = || Error::data(checkpoint.path(), format!("it is not from the {} recipe", R::NAME));
    let saved = R::FORMER_DEFAULTS.iter().copied().chain(saved.ok_or_else(other)?.split(' '));
    let saved = saved.map(|flag| flag.replace("%20", " ").replace("%25", "%"));
    // The path as it was typed may be relative, and a name may have come to mean a newer model.
    let folder = checkpoint.metadata(MODEL_FOLDER).filter(|folder| Path::new(folder).is_dir());
    parse::<R>(saved.chain(folder.map(|folder| format!("--model={folder}"))).chain(given)).map_err(
        |error| {
            Error::data(checkpoint.path(), format!("its flags cannot be used: {}", error.kind()))
        },
    )
}
