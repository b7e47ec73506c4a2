//! A finished run, opened to be used.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use clap::Args;
use gpu_nn::Module;
use gpu_tensor::{Device, DeviceKind};
use gpu_train::{Checkpoint, Error, Result, State};

use crate::flags::RECIPE;
use crate::recipes::{self, Trained};

#[derive(Args)]
pub struct Location {
    /// The --out of a run, or one of its checkpoints
    #[arg(value_name = "DIR")]
    run: PathBuf,

    /// The published model that the run started from, if it has moved
    #[arg(long, value_name = "FOLDER|NAME")]
    model: Option<String>,
}

pub struct Saved {
    pub checkpoint: Checkpoint,
    pub device: Device,
}

impl Location {
    /// With the recipe, which has the run's flags. `out` is where the result will be written.
    pub fn open(
        &self,
        out: Option<&Path>,
        device: impl FnOnce() -> Result<Device>,
    ) -> Result<(Box<dyn Trained>, Saved)> {
        let checkpoint = Checkpoint::open(&self.run)?;
        let foreign = || Error::data(checkpoint.path(), "it is not from a recipe of this command");
        let entry = checkpoint.metadata(RECIPE).and_then(|name| recipes::named(name).ok());
        let moved = Vec::from_iter(self.model.iter().map(|model| format!("--model={model}")));
        let recipe = (entry.ok_or_else(foreign)?.trained)(&checkpoint, moved)?;
        let real = |path: &Path| fs::canonicalize(path).ok();
        if out.and_then(real).is_some_and(|out| Some(out) == real(checkpoint.path())) {
            return Err(Error::Usage("--out is the checkpoint itself".into()));
        }
        let device = device()?;
        if device.kind() == DeviceKind::DryRun {
            return Err(Error::Usage(
                "a dry run computes nothing, so it has nothing to show".into(),
            ));
        }
        Ok((recipe, Saved { checkpoint, device }))
    }
}

impl Saved {
    /// A value that the recipe left in the checkpoint's metadata.
    pub fn value<T: FromStr>(&self, key: &str) -> Result<T> {
        let value = self.checkpoint.metadata(key).and_then(|text| text.parse().ok());
        value.ok_or_else(|| self.fault(format!("it has no valid {key}")))
    }

    /// Loads `model` from what was saved under `name`, in evaluation mode.
    pub fn restored<M: Module>(&self, name: &str, model: M) -> Result<M> {
        self.checkpoint.restore(&State::new().module(name, &model))?;
        model.set_training(false);
        Ok(model)
    }

    pub fn fault(&self, reason: impl ToString) -> Error {
        Error::data(self.checkpoint.path(), reason)
    }
}

pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    fs::write(path, contents).map_err(|error| unwritable(path, error))
}

pub fn unwritable(path: &Path, error: std::io::Error) -> Error {
    Error::data(path, format!("cannot write it: {error}"))
}
