//! The published model that a run starts from.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use gpu_nn::models::{Config, Gpt2, LanguageModel, Llama};
use gpu_tensor::{DType, Device};
use gpu_train::formats::find_model;
use gpu_train::{Checkpoint, Error, Result};
use serde_json::Value;

use crate::recipes::{fingerprint, read_json};

/// The key of [`Base::fingerprint`] in a checkpoint's metadata.
pub const FINGERPRINT: &str = "model_fingerprint";
/// Hashing all the weights would take long. This many samples of each file meet every layer.
const SAMPLES: u64 = 4096;
const SAMPLE_BYTES: usize = 256;

pub struct Base {
    pub folder: PathBuf,
    pub json: Value,
    config: Config,
}

impl Base {
    pub fn find(name: Option<&str>) -> Result<Self> {
        let folder =
            find_model(name.ok_or_else(|| Error::Usage("language needs a --model".into()))?)?;
        Ok(Self {
            config: Config::read(&folder)?,
            json: read_json(&folder.join("config.json"))?,
            folder,
        })
    }

    /// Its name on the hub if it is in that cache, and else its folder.
    pub fn name(&self) -> String {
        let repository = self.folder.ancestors().nth(2).and_then(Path::file_name);
        match repository.and_then(|name| name.to_str()?.strip_prefix("models--")) {
            Some(name) => name.replacen("--", "/", 1),
            None => self.folder.to_string_lossy().into(),
        }
    }

    /// The longest text that it was made for.
    pub fn positions(&self) -> Option<usize> {
        let given = |key: &str| Some(self.json[key].as_u64()? as usize);
        given("n_positions").or(given("max_position_embeddings"))
    }

    pub fn load(&self, dtype: DType, device: &Device) -> Result<Box<dyn LanguageModel>> {
        Ok(match self.config.model_type() {
            Some("gpt2") => Box::new(Gpt2::load(&self.folder, dtype, device)?),
            _ => Box::new(Llama::load(&self.folder, dtype, device)?),
        })
    }

    /// The same with random weights, which needs only the config.
    pub fn blank(&self, dtype: DType, device: &Device) -> Result<Box<dyn LanguageModel>> {
        Ok(match self.config.model_type() {
            Some("gpt2") => Box::new(Gpt2::new(&self.config, dtype, device)?),
            _ => Box::new(Llama::new(&self.config, dtype, device)?),
        })
    }

    pub fn fingerprint(&self) -> String {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let is_weights = |name: &str| name.starts_with("model") && name.ends_with(".safetensors");
        let mut files =
            Vec::from_iter(entries.filter(|it| it.file_name().to_str().is_some_and(is_weights)));
        files.sort_by_key(|entry| entry.file_name());
        let mut samples = Vec::new();
        // Loading names a file that cannot be read.
        for file in files.iter().flat_map(|entry| File::open(entry.path())) {
            let spacing = file.metadata().map_or(0, |it| it.len()).div_ceil(SAMPLES);
            for place in 0..SAMPLES {
                let mut sample = [0; SAMPLE_BYTES];
                let length = file.read_at(&mut sample, place * spacing).unwrap_or(0);
                samples.extend(&sample[..length]);
            }
        }
        fingerprint(&[&samples])
    }

    /// Adapters mean nothing on other weights.
    pub fn check_is_that_of(&self, run: &Checkpoint) -> Result<()> {
        let other =
            || Error::data(&self.folder, "its weights are not those that the run started from");
        (run.metadata(FINGERPRINT) == Some(&self.fingerprint())).then_some(()).ok_or_else(other)
    }
}
