//! `lstm-seq`: the model of `lstm` with teacher forcing, the whole sequence in one call.

use gpu_nn::{Adam, Linear, Lstm, Module, cross_entropy};
use gpu_tensor::{DType, Device, Result, Tensor};

use super::{Definition, Workload, values};
use crate::case::{Case, Key};

pub const DEFINITION: Definition = Definition {
    name: "lstm-seq",
    keys: &[Key::Size("length", 400), Key::Size("batch", 200), Key::Size("hidden", 512)],
    build: |case, device| Ok(Box::new(LstmSeq::new(case, device)?)),
};

const TOKENS: usize = 10;

#[derive(Module)]
struct Model {
    lstm: Lstm,
    head: Linear,
}

struct LstmSeq {
    model: Model,
    adam: Adam,
    tokens: Tensor,
}

impl LstmSeq {
    fn new(case: &Case, device: &Device) -> Result<Self> {
        let [length, batch, hidden] = ["length", "batch", "hidden"].map(|key| case.size(key));
        let model = Model {
            lstm: Lstm::new(TOKENS, hidden, device)?,
            head: Linear::new(hidden, TOKENS, device)?,
        };
        let adam = Adam::new(model.parameters(), 0.01)?;
        Ok(Self {
            model,
            adam,
            tokens: Tensor::randint(0..TOKENS as i64, &[length + 1, batch], device)?.detach()?,
        })
    }
}

impl Workload for LstmSeq {
    fn update(&mut self) -> Result<()> {
        let (Model { lstm, head }, length) = (&self.model, self.tokens.size(0)? - 1);
        let input = self.tokens.narrow(0, 0, length)?.one_hot(TOKENS, DType::F32)?;
        let targets = self.tokens.narrow(0, 1, length)?;
        let logits = head.forward(&lstm.forward(&input, None)?.0)?;
        let loss = cross_entropy(&logits.flatten(0, 1)?, &targets.flatten(0, 1)?)?;
        self.adam.step(loss.backward()?)
    }

    fn results(&self) -> Vec<Tensor> {
        values(&self.model)
    }
}
