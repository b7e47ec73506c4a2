//! What goes into a checkpoint, and writing it.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::path::Path;

use gpu_nn::safetensors::{self, Writer};
use gpu_nn::{Module, Optimizer};
use gpu_tensor::{Generator, GeneratorState, Parameter, Role, Tensor};

use super::finite::{check_no_worse, least_finite};
use super::format::{Digest, VERSION, key};
use super::owners::Names;
use crate::data::Position;
use crate::error::{Error, Result};

/// Everything that a run needs in order to carry on. It holds parameters and generators by
/// reference, so each save takes their values of that moment.
///
/// ```
/// use gpu_nn::{Adam, Linear, Module};
/// use gpu_train::{Checkpoint, State};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("checkpoint.safetensors");
/// let device = gpu_tensor::Device::cpu().open()?;
/// let model = Linear::new(3, 2, &device)?;
/// let adam = Adam::new(model.parameters(), 1e-3)?;
/// let state = State::new().module("model", &model).optimizer("adam", &adam);
/// state.clone().metadata("note", "first try").save(&path)?;
///
/// let checkpoint = Checkpoint::open(&path)?;
/// checkpoint.restore(&state)?;
/// assert_eq!(checkpoint.metadata("note"), Some("first try"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct State {
    pub(super) parts: Vec<(String, Vec<(String, Parameter)>)>,
    /// The parameters of those parts that are optimizers, in order.
    pub(super) optimized: BTreeMap<String, Vec<Parameter>>,
    pub(super) tensors: BTreeMap<String, Tensor>,
    pub(super) generators: BTreeMap<String, Generator>,
    metadata: BTreeMap<String, String>,
}

impl State {
    /// Nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a module's weights and buffers, after `name` and a dot. A [`Parameter`] is a module too,
    /// which is the way to keep a tensor that changes.
    pub fn module(mut self, name: &str, module: &(impl Module + ?Sized)) -> Self {
        self.parts.push((name.into(), module.named_state()));
        self
    }

    /// Adds the state of the groups that an optimizer has now. Its settings are left to the program.
    ///
    /// Each parameter gets its own state back, by its name, even if their order has changed.
    pub fn optimizer(mut self, name: &str, optimizer: &(impl Optimizer + ?Sized)) -> Self {
        self.parts.push((name.into(), optimizer.named_state()));
        let parameters = optimizer.groups().iter().flat_map(|group| group.parameters.clone());
        self.optimized.insert(name.into(), parameters.collect());
        self
    }

    /// Adds a tensor, for [`Checkpoint::tensor`](super::Checkpoint::tensor) to read.
    pub fn tensor(mut self, name: &str, tensor: &Tensor) -> Self {
        self.tensors.insert(name.into(), tensor.clone());
        self
    }

    /// Adds a generator. A [`Trainer`](crate::Trainer) adds its device's, as `device`.
    pub fn generator(mut self, name: &str, generator: &Generator) -> Self {
        self.generators.insert(name.into(), generator.clone());
        self
    }

    /// Sets a piece of text, for [`Checkpoint::metadata`](super::Checkpoint::metadata) to read.
    pub fn metadata(self, key: &str, value: impl Into<String>) -> Self {
        self.with(&key::user(key), value.into())
    }

    /// Sets the steps done and where the loader stands, for a loop of your own.
    pub fn progress(self, steps: usize, Position { epoch, examples }: Position) -> Self {
        self.with(key::STEPS, steps.to_string()).with(key::POSITION, format!("{epoch} {examples}"))
    }

    pub(crate) fn losses(self, first: f32, latest: f32) -> Self {
        self.with(key::LOSSES, format!("{first} {latest}"))
    }

    pub(crate) fn best(self, metric: &str, value: f64) -> Self {
        self.with(&key::best(metric), value.to_string())
    }

    fn with(mut self, key: &str, value: String) -> Self {
        self.metadata.insert(key.into(), value);
        self
    }

    /// Writes a checkpoint, with no memory of the device and one tensor at a time on the host. Even
    /// after a kill or a full disk, `path` holds the old file or the new one.
    ///
    /// It refuses to replace an entry that is finite by one that is not.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let mut metadata = self.metadata.clone();
        metadata.insert(key::VERSION.into(), VERSION.into());
        for (name, generator) in &self.generators {
            let GeneratorState { seed, draws } = generator.state();
            metadata.insert(key::generator(name), format!("{seed} {draws}"));
        }
        let names = Names::of(self);
        for (name, parameters) in &self.optimized {
            let list: Vec<_> = parameters.iter().map(|parameter| names.first(parameter)).collect();
            metadata.insert(key::optimizer(name), serde_json::json!(list).to_string());
        }
        let mut writer = Writer::new();
        for (name, parameters) in &self.parts {
            writer = writer.parameters(name, parameters.iter().cloned());
        }
        for (name, tensor) in &self.tensors {
            writer = writer.tensor(name, tensor);
        }

        // The checksum goes in the header, so each tensor is read once for it and once to be written.
        let mut digest = Digest::new(&metadata);
        for (name, tensor) in writer.entries().collect::<BTreeMap<_, _>>() {
            let bytes = tensor.to_bytes()?;
            if let Some(value) = least_finite(tensor.dtype(), &bytes) {
                check_no_worse(path, name, value)?;
            }
            digest.entry(name, tensor.dtype(), tensor.shape(), &bytes);
        }
        metadata.insert(key::CHECKSUM.into(), digest.finish());
        for (key, value) in metadata {
            writer = writer.metadata(key, value);
        }
        writer.save(path).map_err(|error| match error {
            safetensors::Error::Tensor(error) => error.into(),
            safetensors::Error::Io { error, .. } => Error::write(path, error),
            safetensors::Error::Invalid { reason, .. } => Error::write(path, reason),
            other => Error::write(path, other),
        })
    }

    /// Under the names that they have in a checkpoint.
    pub(crate) fn named_parameters(&self) -> impl Iterator<Item = (String, &Parameter)> {
        self.parts.iter().flat_map(|(part, named)| {
            named.iter().map(move |(name, parameter)| {
                let dot = if part.is_empty() || name.is_empty() { "" } else { "." };
                (format!("{part}{dot}{name}"), parameter)
            })
        })
    }

    pub(crate) fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.parts.iter().flat_map(|(_, named)| named).map(|(_, parameter)| parameter)
    }

    pub(crate) fn weights(&self) -> impl Iterator<Item = &Parameter> {
        self.parameters().filter(|parameter| parameter.role() == Role::Weight)
    }

    pub(crate) fn generators(&self) -> impl Iterator<Item = &Generator> {
        self.generators.values()
    }

    /// Its names and its metadata.
    pub(crate) fn outline(&self) -> impl Hash {
        let parts = self.parts.iter().map(|(name, _)| name);
        (parts.chain(self.generators.keys()).collect::<Vec<_>>(), &self.metadata)
    }
}
