//! Low-rank adapters on a frozen `bf16` Llama, with its norms and attention written from plain ops.

use gpu_nn::functional::silu;
use gpu_nn::{Embedding, Linear, Module, cross_entropy};
use gpu_tensor::fused::linear;
use gpu_tensor::{DType, Device, KeepDim, Result, Tensor};

use super::{each, indices, train};
use crate::case::Key;
use crate::workloads::Definition;

pub const LORA: Definition = Definition {
    name: "lora",
    keys: &[
        Key::Size("layers", 30),
        Key::Size("heads", 9),
        Key::Size("vocabulary", 49152),
        Key::Size("batch", 2),
        Key::Size("length", 512),
    ],
    build: |case, device| {
        let [layers, heads, vocabulary] =
            ["layers", "heads", "vocabulary"].map(|key| case.size(key));
        let tokens =
            Embedding::builder(vocabulary, heads * HEAD).dtype(DType::Bf16).build(device)?;
        tokens.set_frozen(true);
        let model = Llama { tokens, blocks: each(layers, || Block::new(heads * HEAD, device))? };
        let (batch, length, device) = (case.size("batch"), case.size("length"), device.clone());
        train(model, move |model| {
            let text = indices(vocabulary, &[batch, length + 1], &device)?;
            let logits = model.forward(&text.narrow(1, 0, length)?)?;
            cross_entropy(&logits.flatten(0, 1)?, &text.narrow(1, 1, length)?.flatten(0, 1)?)
        })
    },
};

const HEAD: usize = 64;
const RANK: usize = 16;

#[derive(Module)]
struct Llama {
    tokens: Embedding,
    blocks: Vec<Block>,
}

impl Llama {
    fn forward(&self, text: &Tensor) -> Result<Tensor> {
        let positions = Positions::new(text.size(1)?, text.device())?;
        let x = self.tokens.forward(text)?.to_dtype(DType::F32)?;
        let x = self.blocks.iter().try_fold(x, |x, block| block.forward(x, &positions))?;
        linear(&rms_norm(&x)?, &self.tokens.weight.tensor(), None)
    }
}

#[derive(Module)]
struct Block {
    query_key_value: Vec<Adapted>,
    output: Adapted,
    gate: Adapted,
    up: Adapted,
    down: Adapted,
}

impl Block {
    fn new(width: usize, device: &Device) -> Result<Self> {
        let inner = width * 8 / 3;
        Ok(Self {
            query_key_value: each(3, || Adapted::new(width, width, device))?,
            output: Adapted::new(width, width, device)?,
            gate: Adapted::new(width, inner, device)?,
            up: Adapted::new(width, inner, device)?,
            down: Adapted::new(inner, width, device)?,
        })
    }

    fn forward(&self, x: Tensor, positions: &Positions) -> Result<Tensor> {
        let x = (self.attend(&rms_norm(&x)?, positions)? + x)?;
        let h = rms_norm(&x)?;
        self.down.forward(&(silu(&self.gate.forward(&h)?)? * self.up.forward(&h))?)? + x
    }

    fn attend(&self, x: &Tensor, positions: &Positions) -> Result<Tensor> {
        let [batch, length, width] = x.dims()?;
        let by_head = |which: usize| {
            let projected = self.query_key_value[which].forward(x)?;
            projected.reshape(&[batch, length, width / HEAD, HEAD])?.transpose(1, 2)
        };
        let (query, key) = (positions.rotate(&by_head(0)?)?, positions.rotate(&by_head(1)?)?);
        let scores = (query.matmul(&key.t()?)? / (HEAD as f64).sqrt())?;
        let weights = scores.masked_fill(&positions.future, f64::NEG_INFINITY)?.softmax(-1)?;
        self.output.forward(&weights.matmul(&by_head(2)?)?.transpose(1, 2)?.reshape(x.shape())?)
    }
}

/// A frozen projection, plus a trained one of low rank.
#[derive(Module)]
struct Adapted {
    frozen: Linear,
    down: Linear,
    up: Linear,
}

impl Adapted {
    fn new(inputs: usize, outputs: usize, device: &Device) -> Result<Self> {
        let unbiased = |inputs, outputs| Linear::builder(inputs, outputs).bias(false);
        let frozen = unbiased(inputs, outputs).dtype(DType::Bf16).build(device)?;
        frozen.set_frozen(true);
        let (down, up) = (unbiased(inputs, RANK), unbiased(RANK, outputs));
        Ok(Self { frozen, down: down.build(device)?, up: up.build(device)? })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.frozen.forward(x)? + self.up.forward(&self.down.forward(x)?)? * 2.0
    }
}

/// The rotary embedding and the causal mask.
struct Positions {
    cos: Tensor,
    sin: Tensor,
    future: Tensor,
}

impl Positions {
    fn new(length: usize, device: &Device) -> Result<Self> {
        let rates =
            (Tensor::arange(HEAD / 2, device)? * (-2.0 * 1e4f64.ln() / HEAD as f64))?.exp()?;
        let angles = (Tensor::arange(length, device)?.unsqueeze(1)? * rates)?;
        let future = Tensor::ones(&[length, length], DType::Bool, device)?.triu(1)?;
        Ok(Self { cos: angles.cos()?, sin: angles.sin()?, future })
    }

    fn rotate(&self, x: &Tensor) -> Result<Tensor> {
        let (Self { cos, sin, .. }, halves) = (self, x.chunk(2, -1)?);
        let (a, b) = (&halves[0], &halves[1]);
        Tensor::cat(&[((a * cos)? - b * sin)?, ((b * cos)? + a * sin)?], -1)
    }
}

fn rms_norm(x: &Tensor) -> Result<Tensor> {
    x * (x.square()?.mean(KeepDim(-1))? + 1e-5)?.rsqrt()
}
