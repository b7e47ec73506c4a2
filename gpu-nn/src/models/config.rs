//! The settings that come with a published model.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::safetensors::{Error, Result};

/// The most that a count can be, so that no arithmetic on counts overflows.
const MAX_COUNT: u64 = 1 << 24;
const MAX_FILE_BYTES: u64 = 100_000_000;
const END_TOKENS: &str = "eos_token_id";

/// A model's `config.json`, as transformers writes it.
#[derive(Clone, Debug)]
pub struct Config {
    path: PathBuf,
    settings: Map<String, Value>,
}

impl Config {
    /// Reads `config.json` in `folder`. The tokens that end a text are those of `generation_config.json`,
    /// if that is there and has any.
    pub fn read(folder: impl AsRef<Path>) -> Result<Self> {
        let [own, for_generating] =
            ["config.json", "generation_config.json"].map(|name| folder.as_ref().join(name));
        let mut config = Self::from_file(own)?;
        if for_generating.exists() {
            let ends = Some(Self::from_file(for_generating)?.end_tokens()?)
                .filter(|ends| !ends.is_empty());
            config.settings.extend(ends.map(|ends| (END_TOKENS.into(), ends.into())));
        }
        Ok(config)
    }

    /// Takes the text of such a file.
    pub fn parse(json: &str) -> Result<Self> {
        Self::from_json("the config".into(), json.as_bytes())
    }

    /// Its `model_type`, such as `gpt2`, `llama`, `qwen2` or `qwen3`.
    pub fn model_type(&self) -> Option<&str> {
        self.get("model_type")?.as_str()
    }

    pub(super) fn from_file(path: PathBuf) -> Result<Self> {
        let file = fs::metadata(&path).map_err(Error::io(&path))?;
        if !file.is_file() || file.len() > MAX_FILE_BYTES {
            return Err(Error::invalid(
                &path,
                format!("not a file of up to {MAX_FILE_BYTES} bytes"),
            ));
        }
        let json = fs::read(&path).map_err(Error::io(&path))?;
        Self::from_json(path, &json)
    }

    fn from_json(path: PathBuf, json: &[u8]) -> Result<Self> {
        let settings = serde_json::from_slice(json)
            .map_err(|error| Error::invalid(&path, format!("not a JSON object: {error}")))?;
        Ok(Self { path, settings })
    }

    /// A null counts as absent.
    pub(super) fn get(&self, name: &str) -> Option<&Value> {
        self.settings.get(name).filter(|value| !value.is_null())
    }

    pub(super) fn invalid(&self, reason: String) -> Error {
        Error::invalid(&self.path, reason)
    }

    fn setting<T>(
        &self,
        name: &str,
        default: Option<T>,
        kind: &str,
        read: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<T> {
        match self.get(name) {
            Some(value) => read(value)
                .ok_or_else(|| self.invalid(format!("{name} must be {kind}, not {value}"))),
            None => default.ok_or_else(|| self.invalid(format!("{name} is missing"))),
        }
    }

    pub(super) fn count(&self, name: &str, default: Option<usize>) -> Result<usize> {
        let count = |value: &Value| {
            Some(value.as_u64().filter(|count| (1..=MAX_COUNT).contains(count))? as usize)
        };
        self.setting(name, default, "a whole number from 1 to 2^24", count)
    }

    pub(super) fn positive(&self, name: &str, default: Option<f64>) -> Result<f64> {
        self.setting(name, default, "a number above 0", |value| {
            value.as_f64().filter(|&number| number > 0.0)
        })
    }

    pub(super) fn probability(&self, name: &str, default: f64) -> Result<f64> {
        self.setting(name, Some(default), "from 0 to 1", |value| {
            value.as_f64().filter(|number| (0.0..=1.0).contains(number))
        })
    }

    pub(super) fn switch(&self, name: &str, default: bool) -> Result<bool> {
        self.setting(name, Some(default), "true or false", Value::as_bool)
    }

    /// The settings under `name`, of which there are none if it is absent.
    pub(super) fn section(&self, name: &str) -> Result<Self> {
        let settings =
            self.setting(name, Some(Map::new()), "an object", |value| value.as_object().cloned())?;
        Ok(Self { path: self.path.clone(), settings })
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.settings.iter()
    }

    /// Refuses each setting that is given, and is not among the values that `implemented` lists for it.
    pub(super) fn require(&self, implemented: &Value) -> Result<()> {
        for (name, allowed) in implemented.as_object().into_iter().flatten() {
            let is_allowed =
                |given: &Value| allowed.as_array().is_some_and(|all| all.contains(given));
            if let Some(given) = self.get(name).filter(|given| !is_allowed(given)) {
                return Err(self.invalid(format!("{name} = {given} is not implemented")));
            }
        }
        Ok(())
    }

    /// The tokens that end a text: one, or a list.
    pub(super) fn end_tokens(&self) -> Result<Vec<i64>> {
        self.setting(END_TOKENS, Some(Vec::new()), "a token or a list of them", |given| {
            given
                .as_array()
                .map_or(std::slice::from_ref(given), Vec::as_slice)
                .iter()
                .map(Value::as_i64)
                .collect()
        })
    }
}
