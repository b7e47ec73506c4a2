//! Where a model's weights come from: new, or from files, one at a time as the model asks for them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use gpu_tensor::{DType, Device, Parameter, Purpose, Tensor, attribute};

use super::Config;
use crate::safetensors::{Error, Reader, Result};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const HEAD: &str = "lm_head.weight";

/// How a new weight starts.
#[derive(Clone, Copy)]
pub(super) enum Start {
    Zeros,
    Ones,
    Normal,
}

pub(super) struct Weights {
    dtype: DType,
    device: Device,
    source: Source,
}

enum Source {
    Random { deviation: f64 },
    Files(Files),
}

struct Files {
    /// What errors name.
    path: PathBuf,
    readers: Vec<Reader>,
    /// The entries that have not been asked for yet, each with its file.
    left: BTreeMap<String, usize>,
    /// Files saved from a model with no head lack this part of each name.
    prefix: &'static str,
}

impl Weights {
    pub fn random(config: &Config, dtype: DType, device: &Device) -> Result<Self> {
        let deviation = config.positive("initializer_range", Some(0.02))?;
        Ok(Self { dtype, device: device.clone(), source: Source::Random { deviation } })
    }

    /// Opens a published folder. Every shard is opened now, so a missing one is found before any is read.
    pub fn in_folder(
        folder: &Path,
        prefix: &'static str,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let files = if folder.join(SINGLE).exists() {
            BTreeSet::from([folder.join(SINGLE)])
        } else if folder.join(INDEX).exists() {
            let index = Config::from_file(folder.join(INDEX))?.section("weight_map")?;
            let shard = |(name, file): (&String, &serde_json::Value)| {
                let file = file
                    .as_str()
                    .filter(|&file| Path::new(file).file_name().is_some_and(|last| last == file));
                file.map(|file| folder.join(file)).ok_or_else(|| {
                    index.invalid(format!("{name:?} is not mapped to a file in this folder"))
                })
            };
            index.entries().map(shard).collect::<Result<_>>()?
        } else {
            return Err(Error::invalid(
                folder,
                format!("it has neither {SINGLE} nor {INDEX}; other formats cannot be read"),
            ));
        };
        Self::in_files(folder, files, prefix, dtype, device)
    }

    pub fn in_files(
        path: &Path,
        files: impl IntoIterator<Item = PathBuf>,
        prefix: &'static str,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let (readers, mut left) =
            (files.into_iter().map(Reader::open).collect::<Result<Vec<_>>>()?, BTreeMap::new());
        for (file, reader) in readers.iter().enumerate() {
            if let Some(name) =
                reader.names().find(|&name| left.insert(name.to_owned(), file).is_some())
            {
                return Err(Error::invalid(
                    &reader.path,
                    format!("the entry {name:?} is in another shard too"),
                ));
            }
        }
        let source = Source::Files(Files { path: path.into(), readers, left, prefix });
        Ok(Self { dtype, device: device.clone(), source })
    }

    /// Whether the files have this entry left.
    pub fn has(&self, name: &str) -> bool {
        matches!(&self.source, Source::Files(files) if files.find(name).is_some())
    }

    #[track_caller]
    pub fn take(&mut self, name: &str, shape: &[usize], start: Start) -> Result<Parameter> {
        let Self { dtype, ref device, ref mut source } = *self;
        attribute(Purpose::Parameters, "models", || {
            let value = match (source, start) {
                (Source::Files(files), _) => {
                    Tensor::from_bytes(&files.take(name, shape, dtype)?, dtype, shape, device)?
                }
                (_, Start::Zeros) => Tensor::zeros(shape, dtype, device)?,
                (_, Start::Ones) => Tensor::ones(shape, dtype, device)?,
                (Source::Random { deviation }, Start::Normal) => {
                    (Tensor::randn(shape, dtype, device)? * *deviation)?
                }
            };
            Ok(Parameter::new(value)?)
        })
    }

    /// The table of tokens called `name`, and the head. Files of a model that ties them may hold either
    /// or both. If they differ, they are not tied, as in transformers.
    #[track_caller]
    pub fn take_tables(
        &mut self,
        name: &str,
        shape: &[usize],
        mut are_tied: bool,
    ) -> Result<[Parameter; 2]> {
        let name = if are_tied && !self.has(name) && self.has(HEAD) { HEAD } else { name };
        if let Source::Files(files) = &mut self.source
            && are_tied
            && name != HEAD
            && files.left.contains_key(HEAD)
        {
            are_tied =
                files.read(name, shape, self.dtype)? == files.read(HEAD, shape, self.dtype)?;
            files.left.retain(|entry, _| !are_tied || entry != HEAD);
        }
        let tokens = self.take(name, shape, Start::Normal)?;
        let head = if are_tied { tokens.clone() } else { self.take(HEAD, shape, Start::Normal)? };
        Ok([tokens, head])
    }

    /// An entry that is left over belongs to something that is not implemented, unless it is `needless`.
    pub fn finish(self, needless: impl Fn(&str) -> bool) -> Result<()> {
        let Source::Files(Files { path, left, .. }) = self.source else { return Ok(()) };
        match left.keys().find(|name| !needless(name)) {
            Some(name) => {
                Err(Error::invalid(&path, format!("the entry {name:?} has no place in the model")))
            }
            None => Ok(()),
        }
    }
}

impl Files {
    fn find<'a>(&self, name: &'a str) -> Option<(&'a str, usize)> {
        [Some(name), name.strip_prefix(self.prefix)]
            .into_iter()
            .flatten()
            .find_map(|name| Some((name, *self.left.get(name)?)))
    }

    fn take(&mut self, name: &str, shape: &[usize], dtype: DType) -> Result<Vec<u8>> {
        let bytes = self.read(name, shape, dtype)?;
        self.find(name).and_then(|(entry, _)| self.left.remove(entry));
        Ok(bytes)
    }

    fn read(&self, name: &str, shape: &[usize], dtype: DType) -> Result<Vec<u8>> {
        let (entry, file) = self
            .find(name)
            .ok_or_else(|| Error::invalid(&self.path, format!("the entry {name:?} is missing")))?;
        let (reader, given) = (&self.readers[file], self.readers[file].shape(entry)?);
        if given != shape {
            return Err(Error::invalid(
                &reader.path,
                format!("the entry {entry:?} is {given:?}, but the config needs {shape:?}"),
            ));
        }
        reader.converted(entry, dtype)
    }
}
