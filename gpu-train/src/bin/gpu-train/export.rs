//! `gpu-train export`: a run's model, in files that other programs load.

use std::fs;
use std::path::{Path, PathBuf};

use clap::Args;
use gpu_nn::safetensors::{Reader, Writer};
use gpu_tensor::Device;
use gpu_train::{Error, Result};
use serde_json::{Map, Value, json};

use crate::flags::RECIPE;
use crate::saved::{self, Location, Saved};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    location: Location,

    /// The folder to write, which must be new or empty
    #[arg(long, value_name = "DIR")]
    out: PathBuf,

    /// Write a whole model with the adapters added in, in place of the adapters alone
    #[arg(long)]
    merge: bool,
}

/// Where a recipe exports to.
pub struct Export<'a> {
    pub saved: &'a Saved,
    pub folder: &'a Path,
    pub merge: bool,
}

pub fn run(Options { location, out, merge }: &Options) -> Result<String> {
    let (recipe, saved) = location.open(None, || Ok(Device::cpu().open()?))?;
    let entries = || fs::read_dir(out).into_iter().flatten().flatten();
    if entries().next().is_some() {
        return Err(Error::data(out, "it is not empty: choose a new folder"));
    }
    fs::create_dir_all(out).map_err(|error| saved::unwritable(out, error))?;
    let exported = recipe.export(&Export { saved: &saved, folder: out, merge: *merge });
    // Half a model could be taken for a whole one.
    exported.inspect_err(|_| entries().for_each(|entry| drop(fs::remove_file(entry.path()))))?;
    Ok(format!("wrote {}", out.display()))
}

impl Export<'_> {
    /// Writes what the checkpoint holds under the name `part`, and returns the shapes.
    pub fn weights_of(&self, part: &str) -> Result<Map<String, Value>> {
        let Saved { checkpoint, device } = self.saved;
        let (file, mut writer, mut shapes) =
            (Reader::open(checkpoint.path())?, Writer::new(), Map::new());
        for entry in file.names() {
            if let Some(name) = entry.strip_prefix(part).and_then(|rest| rest.strip_prefix('.')) {
                shapes.insert(name.into(), file.shape(entry)?.into());
                writer = writer.tensor(name, &file.tensor(entry, device)?);
            }
        }
        self.weights(writer).map(|()| shapes)
    }

    pub fn weights(&self, writer: Writer) -> Result<()> {
        Ok(writer.metadata("format", "pt").save(self.folder.join("model.safetensors"))?)
    }

    pub fn json(&self, name: &str, value: &Value) -> Result<()> {
        saved::write(&self.folder.join(name), format!("{value:#}\n"))
    }

    /// For a model of our own: `part`, with a config that has its shapes and the fields of `config`.
    pub fn plain(&self, part: &str, mut config: Value) -> Result<()> {
        config["recipe"] = json!(self.saved.checkpoint.metadata(RECIPE));
        config["shapes"] = self.weights_of(part)?.into();
        self.json("config.json", &config)
    }
}
