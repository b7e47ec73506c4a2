//! GPT-2 (Radford et al., 2019).

use std::path::Path;

use gpu_tensor::{DType, Device, Parameter, Result, Tensor};
use serde_json::json;

use super::Config;
use super::cache::{Cache, into_heads};
use super::language::Decoder;
use super::projection::Projection;
use super::weights::{Start, Weights};
use crate::functional::{embedding, gelu_tanh};
use crate::{Dropout, LayerNorm, Mode, Module, safetensors};

/// GPT-2, under transformers' names. It is a [`LanguageModel`](super::LanguageModel).
#[derive(Clone, Debug, Module)]
pub struct Gpt2 {
    #[module(rename = "transformer.wte.weight")]
    tokens: Parameter,
    #[module(rename = "transformer.wpe.weight")]
    positions: Parameter,
    dropout: Dropout,
    #[module(rename = "transformer.h")]
    blocks: Vec<Block>,
    #[module(rename = "transformer.ln_f")]
    norm: LayerNorm,
    #[module(rename = "lm_head.weight")]
    head: Parameter,
    end_tokens: Vec<i64>,
}

#[derive(Clone, Debug, Module)]
struct Block {
    #[module(rename = "ln_1")]
    attention_norm: LayerNorm,
    #[module(rename = "attn.c_attn")]
    query_key_value: Projection,
    #[module(rename = "attn.c_proj")]
    merge: Projection,
    #[module(rename = "ln_2")]
    mlp_norm: LayerNorm,
    #[module(rename = "mlp.c_fc")]
    up: Projection,
    #[module(rename = "mlp.c_proj")]
    down: Projection,
    dropout: Dropout,
    head_size: usize,
    attention_dropout: f64,
    mode: Mode,
}

impl Block {
    fn forward(&self, x: Tensor, cache: &mut Cache) -> Result<Tensor> {
        let all = self
            .query_key_value
            .forward(&self.attention_norm.forward(&x)?.autocast()?)?
            .chunk(3, 2)?;
        let heads = |part: usize| into_heads(&all[part], self.head_size);
        let dropout = if self.mode.is_training() { self.attention_dropout } else { 0.0 };
        let attended = cache.attend(&heads(0)?, heads(1)?, heads(2)?, dropout)?;
        let x = (x + self.dropout.forward(&self.merge.forward(&attended)?))?;

        let hidden = gelu_tanh(&self.up.forward(&self.mlp_norm.forward(&x)?.autocast()?)?)?;
        x + self.dropout.forward(&self.down.forward(&hidden)?)
    }
}

impl Decoder for Gpt2 {
    fn hidden(&self, tokens: &Tensor, cache: &mut Cache) -> Result<Tensor> {
        let (length, most) = (tokens.size(1)?, self.positions.shape()[0]);
        ensure!(length <= most, "Gpt2", "{length} tokens do not fit its {most} positions");
        let positions =
            embedding(&cache.positions(length, tokens.device())?, &self.positions.tensor(), None)?;
        let x = self
            .dropout
            .forward(&(embedding(tokens, &self.tokens.tensor(), None)? + positions)?)?;
        let x = self.blocks.iter().try_fold(x, |x, block| block.forward(x, cache))?;
        self.norm.forward(&x)?.autocast()
    }

    fn head(&self) -> &Parameter {
        &self.head
    }

    fn projections(&mut self) -> Vec<&mut Projection> {
        let blocks = self.blocks.iter_mut();
        blocks
            .flat_map(|it| [&mut it.query_key_value, &mut it.merge, &mut it.up, &mut it.down])
            .collect()
    }

    fn max_length(&self) -> Option<usize> {
        Some(self.positions.shape()[0])
    }

    fn end_tokens(&self) -> &[i64] {
        &self.end_tokens
    }
}

impl Gpt2 {
    /// A model with random weights, in training mode.
    pub fn new(config: &Config, dtype: DType, device: &Device) -> safetensors::Result<Self> {
        let model = Self::build(config, Weights::random(config, dtype, device)?)?;
        // Each of these adds to the same sum, whose size should not depend on their number.
        let scale = (2.0 * model.blocks.len() as f64).sqrt().recip();
        for weight in
            model.blocks.iter().flat_map(|block| [&block.merge.weight, &block.down.weight])
        {
            weight.assign((weight.tensor() * scale)?)?;
        }
        Ok(model)
    }

    /// The model in a published folder, in evaluation mode. Its weights are read one at a time, as `dtype`.
    pub fn load(
        folder: impl AsRef<Path>,
        dtype: DType,
        device: &Device,
    ) -> safetensors::Result<Self> {
        let config = Config::read(&folder)?;
        let model = Self::build(
            &config,
            Weights::in_folder(folder.as_ref(), "transformer.", dtype, device)?,
        )?;
        model.set_training(false);
        Ok(model)
    }

    fn build(config: &Config, mut weights: Weights) -> safetensors::Result<Self> {
        config.require(&json!({
            "model_type": ["gpt2"], "activation_function": ["gelu_new", "gelu_pytorch_tanh"], "scale_attn_weights": [true],
            "scale_attn_by_inverse_layer_idx": [false], "add_cross_attention": [false], "pruned_heads": [{}], "quantization_config": [], "is_causal": [true],
        }))?;
        let (width, heads) =
            (config.count("n_embd", Some(768))?, config.count("n_head", Some(12))?);
        if width % heads != 0 {
            return Err(config.invalid(format!("{heads} heads do not divide a width of {width}")));
        }
        let (inner, epsilon) = (
            config.count("n_inner", Some(4 * width))?,
            config.positive("layer_norm_epsilon", Some(1e-5))?,
        );
        let (table, is_tied) = (
            [config.count("vocab_size", Some(50_257))?, width],
            config.switch("tie_word_embeddings", true)?,
        );

        let norm = |weights: &mut Weights, path: &str| -> safetensors::Result<_> {
            let weight = Some(weights.take(&format!("{path}.weight"), &[width], Start::Ones)?);
            let bias = Some(weights.take(&format!("{path}.bias"), &[width], Start::Zeros)?);
            Ok(LayerNorm { weight, bias, shape: vec![width], epsilon })
        };
        let block = |weights: &mut Weights, number: usize| -> safetensors::Result<_> {
            let path = |name: &str| format!("transformer.h.{number}.{name}");
            let mut projection =
                |name, sizes| Projection::new(weights, path(name), sizes, true, true);
            Ok(Block {
                query_key_value: projection("attn.c_attn", [width, 3 * width])?,
                merge: projection("attn.c_proj", [width, width])?,
                up: projection("mlp.c_fc", [width, inner])?,
                down: projection("mlp.c_proj", [inner, width])?,
                attention_norm: norm(weights, &path("ln_1"))?,
                mlp_norm: norm(weights, &path("ln_2"))?,
                dropout: Dropout::new(config.probability("resid_pdrop", 0.1)?)?,
                head_size: width / heads,
                attention_dropout: config.probability("attn_pdrop", 0.1)?,
                mode: Mode::default(),
            })
        };
        let [tokens, head] = weights.take_tables("transformer.wte.weight", &table, is_tied)?;
        let model = Self {
            positions: weights.take(
                "transformer.wpe.weight",
                &[config.count("n_positions", Some(1024))?, width],
                Start::Normal,
            )?,
            dropout: Dropout::new(config.probability("embd_pdrop", 0.1)?)?,
            blocks: (0..config.count("n_layer", Some(12))?)
                .map(|number| block(&mut weights, number))
                .collect::<Result<_, _>>()?,
            norm: norm(&mut weights, "transformer.ln_f")?,
            head,
            tokens,
            end_tokens: config.end_tokens()?,
        };
        // Older files hold the causal mask.
        weights.finish(|name| {
            [".attn.bias", ".attn.masked_bias"].iter().any(|end| name.ends_with(end))
        })?;
        Ok(model)
    }
}
