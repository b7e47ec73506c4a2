//! Checkpoints: a [`State`] writes one, and a [`Checkpoint`] reads it.

mod finite;
mod format;
mod owners;
mod state;

use std::path::{Path, PathBuf};

use gpu_nn::safetensors::{self, Reader};
use gpu_tensor::{Device, GeneratorState, Tensor};

use crate::data::Position;
use crate::error::{Error, Result};
pub(crate) use finite::{is_worse, least_finite};
use format::{Digest, VERSION, key, pair};
use owners::{Names, saved_name};
pub use state::State;

/// An open checkpoint whose contents have been verified. Every later release reads this one's.
#[derive(Debug)]
pub struct Checkpoint {
    path: PathBuf,
    file: Reader,
}

impl Checkpoint {
    /// The name of the checkpoint in a run's folder.
    pub const FILE_NAME: &str = "checkpoint.safetensors";

    /// Opens a checkpoint, or the one in a run's folder, and reads it through to check it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let mut path = path.as_ref().to_owned();
        if path.is_dir() {
            path.push(Self::FILE_NAME);
        }
        let file = Reader::open(&path).map_err(|error| unreadable(&path, error))?;
        let fault = match file.metadata().get(key::VERSION) {
            None => "it is a safetensors file, but not a checkpoint".into(),
            Some(version) if version != VERSION => {
                format!("its format is version {version:?}, and this release reads {VERSION}")
            }
            Some(_) if is_intact(&file).map_err(|error| unreadable(&path, error))? => {
                return Ok(Self { path, file });
            }
            Some(_) => "it is damaged: its contents do not match its checksum".into(),
        };
        Err(Error::data(&path, fault))
    }

    /// Sets the modules, optimizers and generators of `state`, all of them or none, with no memory
    /// of the device. Each must match what was saved under its name; the file may hold others too.
    pub fn restore(&self, state: &State) -> Result<()> {
        let mut generators = Vec::new();
        for (name, generator) in &state.generators {
            let missing = || Error::data(&self.path, format!("it has no generator {name:?}"));
            let (seed, draws) =
                self.text(&key::generator(name)).and_then(pair).ok_or_else(missing)?;
            generators.push((generator, GeneratorState { seed, draws }));
        }
        let is_within = |entry: &str, part: &str| {
            let rest = entry.strip_prefix(part);
            rest.is_some_and(|rest| part.is_empty() || rest.is_empty() || rest.starts_with('.'))
        };
        let mut load = self.file.load().filter(|entry| {
            !state.tensors.contains_key(entry)
                && state.parts.iter().any(|(part, _)| is_within(entry, part))
        });
        let names = Names::of(state);
        for (part, parameters) in &state.parts {
            let positions = self.saved_positions(state, part, &names)?;
            let renamed =
                parameters.iter().map(|(name, it)| (saved_name(name, &positions), it.clone()));
            load = load.parameters(part, renamed);
        }
        load.run().map_err(|error| unreadable(&self.path, error))?;
        generators.into_iter().for_each(|(generator, saved)| generator.set_state(saved));
        Ok(())
    }

    /// Any entry, as a new tensor.
    #[track_caller]
    pub fn tensor(&self, name: &str, device: &Device) -> Result<Tensor> {
        self.file.tensor(name, device).map_err(|error| unreadable(&self.path, error))
    }

    /// The text that [`State::metadata`] set.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.text(&key::user(key))
    }

    /// The steps that were done, or 0 if it does not say.
    pub fn steps(&self) -> usize {
        self.text(key::STEPS).and_then(|steps| steps.parse().ok()).unwrap_or(0)
    }

    /// Where the loader stood, or the start if it does not say.
    pub fn position(&self) -> Position {
        let (epoch, examples) = self.text(key::POSITION).and_then(pair).unwrap_or_default();
        Position { epoch, examples }
    }

    /// The file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The first and the latest.
    pub(crate) fn losses(&self) -> Option<(f32, f32)> {
        self.text(key::LOSSES).and_then(pair)
    }

    pub(crate) fn best(&self, metric: &str) -> Option<f64> {
        self.text(&key::best(metric))?.parse().ok()
    }

    /// Where each parameter of the optimizer `part` stood when it was saved. It is empty for a
    /// module, and for a checkpoint that lists no names: their entries are taken as they are named.
    fn saved_positions(&self, state: &State, part: &str, names: &Names<'_>) -> Result<Vec<usize>> {
        let listed = self.text(&key::optimizer(part)).map(serde_json::from_str::<Vec<String>>);
        let (Some(parameters), Some(saved)) = (state.optimized.get(part), listed) else {
            return Ok(Vec::new());
        };
        let saved = saved.map_err(|error| Error::data(&self.path, error))?;
        names.positions(parameters, &saved, |name| self.file.shape(name).is_ok()).map_err(|name| {
            let name = if name.is_empty() { "a parameter with no name" } else { &name };
            let reason = format!("it does not match the model: {part:?} has no state for {name}");
            Error::data(&self.path, reason)
        })
    }

    fn text(&self, key: &str) -> Option<&str> {
        self.file.metadata().get(key).map(String::as_str)
    }
}

fn is_intact(file: &Reader) -> safetensors::Result<bool> {
    let mut digest = Digest::new(file.metadata());
    for name in file.names() {
        digest.entry(name, file.dtype(name)?, file.shape(name)?, &file.bytes(name)?);
    }
    Ok(file.metadata().get(key::CHECKSUM) == Some(&digest.finish()))
}

fn unreadable(path: &Path, error: safetensors::Error) -> Error {
    match error {
        safetensors::Error::Tensor(error) => error.into(),
        safetensors::Error::Io { error, .. } => {
            Error::data(path, format!("cannot read it: {error}"))
        }
        safetensors::Error::Invalid { reason, .. } => Error::data(path, reason),
        safetensors::Error::Mismatch { mut report, .. } => {
            report.skipped.clear();
            Error::data(path, format!("it does not match the model: {report}"))
        }
        other => Error::data(path, other),
    }
}
