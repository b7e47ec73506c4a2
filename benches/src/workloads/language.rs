//! Language models on random tokens, and attention alone. `peers/torch_language.py` has them in PyTorch.

use gpu_nn::functional::attention;
use gpu_nn::models::{Config, Gpt2, LanguageModel, Llama, Lora};
use gpu_nn::{AdamW, AttentionOptions, Module, clip_grad_norm};
use gpu_tensor::{Backward, DType, Device, DeviceKind, Parameter, Result, Tensor};
use serde_json::json;

use super::{Definition, Workload};
use crate::case::{Case, Key};

/// `lora` is a rank. With it, the model's own weights are frozen and `bf16`.
#[rustfmt::skip]
const fn keys([layers, width, heads, inner, vocabulary]: [usize; 5]) -> [Key; 8] {
    [
        Key::Size("batch", 4), Key::Size("length", 2048), Key::Optional("lora"), Key::Size("layers", layers),
        Key::Size("width", width), Key::Size("heads", heads), Key::Size("inner", inner), Key::Size("vocabulary", vocabulary),
    ]
}

pub const GPT2: Definition = Definition {
    name: "gpt2",
    keys: &keys([12, 768, 12, 3072, 50_257]),
    build: |case, device| {
        let config = json!({
            "n_layer": case.size("layers"), "n_positions": case.size("length"), "vocab_size": case.size("vocabulary"),
            "n_embd": case.size("width"), "n_head": case.size("heads"), "n_inner": case.size("inner"),
            "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0,
        });
        train(
            Gpt2::new(&Config::parse(&config.to_string())?, weight_type(case), device)?,
            case,
            device,
        )
    },
};

pub const LLAMA_1B: Definition = Definition {
    name: "llama-1b",
    keys: &keys([16, 2048, 32, 8192, 128_256]),
    build: |case, device| llama(true, case, device),
};
pub const LLAMA_3B: Definition = Definition {
    name: "llama-3b",
    keys: &keys([28, 3072, 24, 8192, 128_256]),
    build: |case, device| llama(true, case, device),
};
pub const LLAMA_8B: Definition = Definition {
    name: "llama-8b",
    keys: &keys([32, 4096, 32, 14_336, 128_256]),
    build: |case, device| llama(false, case, device),
};

type Built = gpu_train::Result<Box<dyn Workload>>;

fn llama(is_tied: bool, case: &Case, device: &Device) -> Built {
    let [width, heads, inner] = ["width", "heads", "inner"].map(|key| case.size(key));
    let config = json!({
        "num_hidden_layers": case.size("layers"), "vocab_size": case.size("vocabulary"), "hidden_size": width, "intermediate_size": inner,
        "num_attention_heads": heads, "num_key_value_heads": 8, "rope_theta": 5e5, "tie_word_embeddings": is_tied,
    });
    train(
        Llama::new(&Config::parse(&config.to_string())?, weight_type(case), device)?,
        case,
        device,
    )
}

fn weight_type(case: &Case) -> DType {
    if case.size("lora") > 0 { DType::Bf16 } else { DType::F32 }
}

struct Training<M> {
    model: M,
    trained: Vec<Parameter>,
    adamw: AdamW,
    text: Tensor,
}

fn train(mut model: impl LanguageModel + 'static, case: &Case, device: &Device) -> Built {
    let trained = match case.size("lora") {
        0 => model.parameters(),
        rank => Lora::builder(rank).build(&mut model)?.parameters(),
    };
    let shape = [case.size("batch"), case.size("length") + 1];
    let text = Tensor::randint(0..case.size("vocabulary") as i64, &shape, device)?.detach()?;
    Ok(Box::new(Training { model, adamw: AdamW::new(trained.clone(), 1e-4)?, trained, text }))
}

impl<M: LanguageModel> Workload for Training<M> {
    fn update(&mut self) -> Result<()> {
        let length = self.text.size(1)? - 1;
        let loss =
            self.model.loss(&self.text.narrow(1, 0, length)?, &self.text.narrow(1, 1, length)?)?;
        let mut gradients = loss.backward()?;
        clip_grad_norm(&mut gradients, 1.0)?;
        self.adamw.step(gradients)?;
        match loss.device().kind() {
            DeviceKind::DryRun => loss.realize(),
            _ => loss.item::<f32>().map(drop),
        }
    }

    fn results(&self) -> Vec<Tensor> {
        self.trained.iter().map(Parameter::tensor).collect()
    }
}

/// Ten causal passes in `bf16`, forward and backward.
pub const ATTENTION: Definition = Definition {
    name: "attention",
    keys: &[
        Key::Size("batch", 4),
        Key::Size("length", 4096),
        Key::Size("heads", 16),
        Key::Size("kv_heads", 16),
        Key::Size("size", 128),
    ],
    build: |case, device| {
        let heads = |key| {
            let shape = ["batch", "length", key, "size"].map(|key| case.size(key));
            Tensor::randn(&shape, DType::Bf16, device)?.detach()?.transpose(1, 2)
        };
        let inputs = [
            heads("heads")?.with_grad()?,
            heads("kv_heads")?.with_grad()?,
            heads("kv_heads")?.with_grad()?,
        ];
        Ok(Box::new(Passes { inputs, seed: heads("heads")?, gradients: Vec::new() }))
    },
};

struct Passes {
    inputs: [Tensor; 3],
    seed: Tensor,
    gradients: Vec<Tensor>,
}

impl Workload for Passes {
    fn update(&mut self) -> Result<()> {
        self.gradients.clear();
        let [query, key, value] = &self.inputs;
        let output = attention(query, key, value, &AttentionOptions::new().causal(true))?;
        let mut gradients = Backward::seeded(&output, self.seed.clone()).run()?;
        self.gradients.extend(self.inputs.iter().filter_map(|input| gradients.remove(input)));
        Ok(())
    }

    fn updates_per_step(&self) -> usize {
        10
    }

    fn results(&self) -> Vec<Tensor> {
        self.gradients.clone()
    }
}
