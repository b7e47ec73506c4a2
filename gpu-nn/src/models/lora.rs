//! Low-rank adapters (Hu et al., 2021), in PEFT's files.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use gpu_tensor::{DType, Parameter, Purpose, Result, Tensor, attribute};
use serde_json::json;

use super::projection::{Adapter, Projection};
use super::weights::{Start, Weights};
use super::{Config, LanguageModel};
use crate::safetensors::{self, Error, Writer};
use crate::{Dropout, Linear, Module, Visitor, init};

const NAME: &str = "Lora";
const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model";

/// The adapters of a model's projections. Its parameters are all that is trained, so give an optimizer
/// only those, and the frozen weights get no state. They are `f32`, or `f64` if the model is.
///
/// Their dropout follows the model's mode, and not that of this handle.
#[derive(Clone, Debug)]
pub struct Lora {
    options: LoraBuilder,
    /// Each with the name of its projection.
    adapters: Vec<(String, Adapter)>,
    are_transposed: bool,
}

impl Lora {
    /// Adapters of this rank, on every projection.
    pub fn builder(rank: usize) -> LoraBuilder {
        LoraBuilder { rank, alpha: 2.0 * rank as f64, dropout: 0.0, targets: Vec::new() }
    }

    /// Gives `model` the adapters that PEFT or [`Lora::save`] wrote to `folder`, freezes the rest,
    /// and puts it in evaluation mode. On an error it is as it was.
    pub fn load(
        folder: impl AsRef<Path>,
        model: &mut (impl LanguageModel + ?Sized),
    ) -> safetensors::Result<Self> {
        let (config, path) =
            (Config::from_file(folder.as_ref().join(CONFIG))?, folder.as_ref().join(WEIGHTS));
        config.require(&json!({
            "peft_type": ["LORA"], "bias": ["none"], "lora_bias": [false], "use_dora": [false], "use_rslora": [false],
            "use_qalora": [false], "rank_pattern": [{}], "alpha_pattern": [{}], "modules_to_save": [[]],
            "init_lora_weights": [true, false, "gaussian", "orthogonal"], "layer_replication": [], "alora_invocation_tokens": [],
        }))?;
        let (rank, alpha) =
            (config.count("r", Some(8))?, config.positive("lora_alpha", Some(8.0))?);
        let options =
            Self::builder(rank).alpha(alpha).dropout(config.probability("lora_dropout", 0.0)?);
        let (dtype, device) = (model.head().dtype().widened(), model.head().device());
        let (mut weights, mut adapters) =
            (Weights::in_files(&path, [path.clone()], "", dtype, &device)?, Vec::new());
        for projection in model.projections() {
            let ([inputs, outputs], name) = (projection.inputs_outputs(), |side| {
                format!("{PREFIX}.{}.lora_{side}.weight", projection.path)
            });
            if weights.has(&name("A")) {
                let down = weights.take(&name("A"), &[rank, inputs], Start::Zeros)?;
                let up = weights.take(&name("B"), &[outputs, rank], Start::Zeros)?;
                adapters.push((projection.path.clone(), options.adapter(down, up)?));
            }
        }
        weights.finish(|_| false)?;
        let lora = Self::attach(options, adapters, model)?;
        model.set_training(false);
        Ok(lora)
    }

    #[track_caller]
    fn attach(
        options: LoraBuilder,
        adapters: Vec<(String, Adapter)>,
        model: &mut (impl LanguageModel + ?Sized),
    ) -> Result<Self> {
        ensure!(!adapters.is_empty(), NAME, "there is no adapter for any projection");
        ensure!(
            model.projections().iter().all(|it| it.adapter.is_none()),
            NAME,
            "the model has adapters already"
        );
        model.set_frozen(true);
        let mut are_transposed = false;
        for projection in model.projections() {
            projection.adapter = adapters
                .iter()
                .find(|(path, _)| *path == projection.path)
                .map(|(_, adapter)| adapter.clone());
            are_transposed = projection.is_transposed;
        }
        Ok(Self { options, adapters, are_transposed })
    }

    /// Writes `adapter_model.safetensors` and `adapter_config.json` to `folder`, which it makes if need be.
    pub fn save(&self, folder: impl AsRef<Path>) -> safetensors::Result<()> {
        let (folder, LoraBuilder { rank, alpha, dropout, .. }) = (folder.as_ref(), &self.options);
        fs::create_dir_all(folder).map_err(Error::io(folder))?;
        Writer::new().metadata("format", "pt").module(PREFIX, self).save(folder.join(WEIGHTS))?;
        let config = json!({
            "peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": alpha, "lora_dropout": dropout,
            "fan_in_fan_out": self.are_transposed,
            "target_modules": BTreeSet::from_iter(self.adapters.iter().map(|(path, _)| path)),
        });
        let path = &folder.join(CONFIG);
        safetensors::replace(path, |file| writeln!(file, "{config:#}").map_err(Error::io(path)))
    }

    /// Replaces each adapted weight of `model` by a frozen one that includes its adapter. A clone of the
    /// model keeps its own. It takes one projection at a time, so after an error the model still
    /// computes the same, and it can be repeated.
    #[track_caller]
    pub fn merge(model: &mut (impl LanguageModel + ?Sized)) -> Result<()> {
        ensure!(
            model.projections().iter().any(|it| it.adapter.is_some()),
            NAME,
            "the model has no adapters"
        );
        attribute(Purpose::Parameters, "Lora::merge", || {
            model.projections().into_iter().try_for_each(Projection::merge)
        })
    }
}

/// The names are those that the adapters have in the model.
impl Module for Lora {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.adapters.iter().for_each(|(path, adapter)| visitor.child(path, adapter));
    }

    fn visit_mut(&mut self, visit: &mut dyn FnMut(&mut Parameter)) {
        self.adapters.iter_mut().for_each(|(_, adapter)| adapter.visit_mut(visit));
    }
}

/// The options of a [`Lora`].
#[derive(Clone, Debug)]
#[must_use]
pub struct LoraBuilder {
    rank: usize,
    alpha: f64,
    dropout: f64,
    targets: Vec<String>,
}

impl LoraBuilder {
    setters! {
        /// An adapter's result is scaled by this over the rank. By default it is twice the rank.
        alpha: f64,
        /// The probability of dropping each of an adapter's inputs in training mode, 0 by default.
        dropout: f64,
    }

    /// Adapts only the projections whose names end in one of these, such as `q_proj` or `0.attn.c_attn`.
    pub fn targets(self, targets: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { targets: targets.into_iter().map(Into::into).collect(), ..self }
    }

    /// Gives `model` adapters that change nothing yet, and freezes the rest. On an error it is as it was.
    #[track_caller]
    pub fn build(self, model: &mut (impl LanguageModel + ?Sized)) -> Result<Lora> {
        let Self { rank, alpha, .. } = self;
        ensure!(
            rank > 0 && alpha > 0.0 && alpha.is_finite(),
            NAME,
            "the rank and alpha must be above 0, not {rank} and {alpha}"
        );
        let (dtype, device): (DType, _) = (model.head().dtype().widened(), model.head().device());
        let names = |target: &String, it: &Projection| {
            format!(".{}", it.path).ends_with(&format!(".{target}"))
        };
        let mut projections = model.projections();
        for target in &self.targets {
            ensure!(
                projections.iter().any(|it| names(target, it)),
                NAME,
                "no projection is called {target:?}"
            );
        }
        projections.retain(|it| {
            self.targets.is_empty() || self.targets.iter().any(|target| names(target, it))
        });
        let adapter = |projection: &&mut Projection| {
            let [inputs, outputs] = projection.inputs_outputs();
            let down = init::uniform(&[rank, inputs], inputs, dtype, &device)?;
            let up = Parameter::new(Tensor::zeros(&[outputs, rank], dtype, &device)?)?;
            Ok((projection.path.clone(), self.adapter(down, up)?))
        };
        let adapters = attribute(Purpose::Parameters, NAME, || {
            projections.iter().map(adapter).collect::<Result<_>>()
        })?;
        Lora::attach(self, adapters, model)
    }

    fn adapter(&self, down: Parameter, up: Parameter) -> Result<Adapter> {
        let [down, up] = [down, up].map(|weight| Linear { weight, bias: None });
        Ok(Adapter {
            down,
            up,
            dropout: Dropout::new(self.dropout)?,
            scale: self.alpha / self.rank as f64,
        })
    }
}
