//! Llama (Touvron et al., 2023), with the options of Llama 3, Qwen2 and Qwen3.

use std::f64::consts::TAU;
use std::path::Path;

use gpu_tensor::{DType, Device, Op, Parameter, Result, Tensor};
use serde_json::json;

use super::Config;
use super::cache::{Cache, into_heads};
use super::language::Decoder;
use super::projection::Projection;
use super::weights::{Start, Weights};
use crate::functional::embedding;
use crate::{Mode, Module, RmsNorm, Rotary, rotary, safetensors};

/// A model of the type `llama`, `qwen2` or `qwen3`, under transformers' names. It is a
/// [`LanguageModel`](super::LanguageModel).
#[derive(Clone, Debug, Module)]
pub struct Llama {
    #[module(rename = "model.embed_tokens.weight")]
    tokens: Parameter,
    #[module(rename = "model.layers")]
    blocks: Vec<Block>,
    #[module(rename = "model.norm")]
    norm: RmsNorm,
    #[module(rename = "lm_head.weight")]
    head: Parameter,
    #[module(skip)]
    rotation: Rotation,
    end_tokens: Vec<i64>,
}

#[derive(Clone, Debug, Module)]
struct Block {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: Mlp,
}

#[derive(Clone, Debug, Module)]
struct Attention {
    q_proj: Projection,
    k_proj: Projection,
    v_proj: Projection,
    o_proj: Projection,
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
    head_size: usize,
    dropout: f64,
    mode: Mode,
}

#[derive(Clone, Debug, Module)]
struct Mlp {
    gate_proj: Projection,
    up_proj: Projection,
    down_proj: Projection,
}

impl Attention {
    fn forward(&self, x: &Tensor, rotary: &Rotary, cache: &mut Cache) -> Result<Tensor> {
        let heads = |projection: &Projection| into_heads(&projection.forward(x)?, self.head_size);
        let rotated = |heads: Tensor, norm: &Option<RmsNorm>| match norm {
            Some(norm) => rotary.forward(&norm.forward(&heads)?),
            None => rotary.forward(&heads),
        };
        let (query, key) = (
            rotated(heads(&self.q_proj)?, &self.q_norm)?,
            rotated(heads(&self.k_proj)?, &self.k_norm)?,
        );
        let dropout = if self.mode.is_training() { self.dropout } else { 0.0 };
        self.o_proj.forward(&cache.attend(&query, key, heads(&self.v_proj)?, dropout)?)
    }
}

impl Mlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.down_proj.forward(&gated(&self.gate_proj.forward(x)?, &self.up_proj.forward(x)?)?)
    }
}

/// `silu(gate) * up`, as an op of its own, so that one pass gives both gradients.
fn gated(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    let op = Op::new("gated", &[gate, up])?;
    let [output] = formula!(|gate, up| gate * gate.sigmoid() * up).apply(&[gate, up], &[])?;
    let (gate, up) = (op.save_input(0, gate), op.save_input(1, up));
    op.finish(output, move |flow| {
        let formula = formula!(|gate, up, g| [
            g * up * gate.sigmoid() * (1.0 + gate * (1.0 - gate.sigmoid())),
            g * gate * gate.sigmoid()
        ]);
        let [for_gate, for_up] =
            formula.apply(&[&flow.saved(&gate)?, &flow.saved(&up)?, &flow.gradient()?], &[])?;
        flow.add(0, for_gate)?;
        flow.add(1, for_up)
    })
}

impl Decoder for Llama {
    fn hidden(&self, tokens: &Tensor, cache: &mut Cache) -> Result<Tensor> {
        let rotary = self.rotation.at(&cache.positions(tokens.size(1)?, tokens.device())?)?;
        let mut x = embedding(tokens, &self.tokens.tensor(), None)?;
        for block in &self.blocks {
            x = (&x
                + block.self_attn.forward(
                    &block.input_layernorm.forward(&x)?.autocast()?,
                    &rotary,
                    cache,
                ))?;
            x = (&x + block.mlp.forward(&block.post_attention_layernorm.forward(&x)?.autocast()?))?;
        }
        self.norm.forward(&x)?.autocast()
    }

    fn head(&self) -> &Parameter {
        &self.head
    }

    fn projections(&mut self) -> Vec<&mut Projection> {
        let parts = self.blocks.iter_mut().map(|block| (&mut block.self_attn, &mut block.mlp));
        let all = parts.flat_map(
            |(
                Attention { q_proj, k_proj, v_proj, o_proj, .. },
                Mlp { gate_proj, up_proj, down_proj },
            )| { [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj] },
        );
        all.collect()
    }

    fn max_length(&self) -> Option<usize> {
        None
    }

    fn end_tokens(&self) -> &[i64] {
        &self.end_tokens
    }
}

#[derive(Clone, Debug)]
struct Rotation {
    head_size: usize,
    theta: f64,
    /// How many times longer the waves are made, for a longer context.
    factor: f64,
    /// Llama 3 leaves the quick ones alone. These are the frequencies between which that fades in.
    fade: Option<[f64; 2]>,
}

impl Rotation {
    fn new(config: &Config, head_size: usize) -> safetensors::Result<Self> {
        // transformers 5 has one section where 4 had two settings.
        let mut section = config.section("rope_scaling")?;
        if section.entries().next().is_none() {
            section = config.section("rope_parameters")?;
        }
        let kinds = json!(["default", "linear", "llama3"]);
        section.require(
            &json!({ "rope_type": kinds, "type": kinds, "partial_rotary_factor": [1, 1.0] }),
        )?;
        let kind = section
            .get("rope_type")
            .or(section.get("type"))
            .and_then(|kind| kind.as_str())
            .unwrap_or("default");
        let theta =
            section.positive("rope_theta", Some(config.positive("rope_theta", Some(1e4))?))?;
        let factor = if kind == "default" { 1.0 } else { section.positive("factor", None)? };
        let frequency = |name| -> safetensors::Result<_> {
            let original = "original_max_position_embeddings";
            let length = if config.get(original).is_some() { config } else { &section }
                .positive(original, None)?;
            Ok(TAU * section.positive(name, None)? / length)
        };
        let fade = if kind == "llama3" {
            Some([frequency("low_freq_factor")?, frequency("high_freq_factor")?])
        } else {
            None
        };
        Ok(Self { head_size, theta, factor, fade })
    }

    fn at(&self, positions: &Tensor) -> Result<Rotary> {
        let usual = rotary::frequencies(self.head_size, self.theta, positions)?;
        let mut frequencies = (&usual / self.factor)?;
        if let Some([low, high]) = self.fade {
            frequencies =
                frequencies.lerp(&usual, ((&usual - low)? / (high - low))?.clamp(0, 1)?)?;
        }
        Rotary::with_frequencies(positions, &frequencies)
    }
}

impl Llama {
    /// A model with random weights, in training mode.
    pub fn new(config: &Config, dtype: DType, device: &Device) -> safetensors::Result<Self> {
        Self::build(config, Weights::random(config, dtype, device)?)
    }

    /// The model in a published folder, in evaluation mode. Its weights are read one at a time, as `dtype`.
    pub fn load(
        folder: impl AsRef<Path>,
        dtype: DType,
        device: &Device,
    ) -> safetensors::Result<Self> {
        let config = Config::read(&folder)?;
        let model =
            Self::build(&config, Weights::in_folder(folder.as_ref(), "model.", dtype, device)?)?;
        model.set_training(false);
        Ok(model)
    }

    fn build(config: &Config, mut weights: Weights) -> safetensors::Result<Self> {
        config.require(&json!({ "model_type": ["llama", "qwen2", "qwen3"] }))?;
        let layers = config.count("num_hidden_layers", None)?;
        config.require(&json!({
            "hidden_act": ["silu"], "use_sliding_window": [false], "partial_rotary_factor": [1, 1.0], "rope_interleaved": [false],
            "quantization_config": [], "is_causal": [true],
        }))?;
        let mut kinds =
            config.get("layer_types").and_then(|kinds| kinds.as_array()).into_iter().flatten();
        if let Some(kind) = kinds.find(|&kind| kind != "full_attention") {
            return Err(config.invalid(format!("{kind} in layer_types is not implemented")));
        }
        let [is_qwen2, is_qwen3] = ["qwen2", "qwen3"].map(|kind| config.model_type() == Some(kind));
        if !is_qwen2 && !is_qwen3 {
            config.require(&json!({ "sliding_window": [] }))?;
        }
        let (width, inner) =
            (config.count("hidden_size", None)?, config.count("intermediate_size", None)?);
        let heads = config.count("num_attention_heads", None)?;
        let key_heads = config.count("num_key_value_heads", Some(heads))?;
        let head_size =
            config.count("head_dim", Some(if is_qwen3 { 128 } else { width / heads }))?;
        if heads % key_heads != 0 || head_size == 0 || head_size % 2 != 0 {
            let reason = format!(
                "{key_heads} key heads must divide {heads} heads, whose size, {head_size}, must be even"
            );
            return Err(config.invalid(reason));
        }
        let (attention_bias, mlp_bias) = (
            config.switch("attention_bias", false)? && !is_qwen2,
            config.switch("mlp_bias", false)?,
        );
        let (epsilon, dropout) = (
            config.positive("rms_norm_eps", Some(1e-6))?,
            config.probability("attention_dropout", 0.0)?,
        );
        let (table, is_tied) = (
            [config.count("vocab_size", None)?, width],
            config.switch("tie_word_embeddings", false)?,
        );
        let rotation = Rotation::new(config, head_size)?;

        let norm = |weights: &mut Weights, path: &str, size: usize| -> safetensors::Result<_> {
            Ok(RmsNorm {
                weight: weights.take(&format!("{path}.weight"), &[size], Start::Ones)?,
                epsilon,
            })
        };
        let block = |weights: &mut Weights, number: usize| -> safetensors::Result<_> {
            let path = |name: &str| format!("model.layers.{number}.{name}");
            let mut projection =
                |name, sizes, bias| Projection::new(weights, path(name), sizes, bias, false);
            let mlp = Mlp {
                gate_proj: projection("mlp.gate_proj", [width, inner], mlp_bias)?,
                up_proj: projection("mlp.up_proj", [width, inner], mlp_bias)?,
                down_proj: projection("mlp.down_proj", [inner, width], mlp_bias)?,
            };
            let self_attn = Attention {
                q_proj: projection(
                    "self_attn.q_proj",
                    [width, heads * head_size],
                    attention_bias || is_qwen2,
                )?,
                k_proj: projection(
                    "self_attn.k_proj",
                    [width, key_heads * head_size],
                    attention_bias || is_qwen2,
                )?,
                v_proj: projection(
                    "self_attn.v_proj",
                    [width, key_heads * head_size],
                    attention_bias || is_qwen2,
                )?,
                o_proj: projection("self_attn.o_proj", [heads * head_size, width], attention_bias)?,
                q_norm: is_qwen3
                    .then(|| norm(weights, &path("self_attn.q_norm"), head_size))
                    .transpose()?,
                k_norm: is_qwen3
                    .then(|| norm(weights, &path("self_attn.k_norm"), head_size))
                    .transpose()?,
                head_size,
                dropout,
                mode: Mode::default(),
            };
            let input_layernorm = norm(weights, &path("input_layernorm"), width)?;
            let post_attention_layernorm = norm(weights, &path("post_attention_layernorm"), width)?;
            Ok(Block { input_layernorm, self_attn, post_attention_layernorm, mlp })
        };
        let [tokens, head] = weights.take_tables("model.embed_tokens.weight", &table, is_tied)?;
        let model = Self {
            blocks: (0..layers)
                .map(|number| block(&mut weights, number))
                .collect::<Result<_, _>>()?,
            norm: norm(&mut weights, "model.norm", width)?,
            head,
            tokens,
            rotation,
            end_tokens: config.end_tokens()?,
        };
        // Older files hold the frequencies.
        weights.finish(|name| name.ends_with("rotary_emb.inv_freq"))?;
        Ok(model)
    }
}
