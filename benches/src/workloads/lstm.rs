//! `lstm`: one time step a call, each fed a token sampled from the output of the last.

use gpu_nn::{Adam, Linear, Lstm, LstmCell, Module, cross_entropy};
use gpu_tensor::{DType, Device, Result, Tensor};

use super::{Definition, Workload, values};
use crate::case::{Case, Key};

pub const DEFINITION: Definition = Definition {
    name: "lstm",
    keys: &[
        Key::Size("length", 400),
        Key::Size("batch", 200),
        Key::Size("hidden", 512),
        Key::Switch("literal"),
    ],
    build: |case, device| {
        Ok(match case.is_on("literal") {
            false => Box::new(OnDevice::new(case, device)?),
            true => Box::new(ThroughHost::new(case, device)?),
        })
    },
};

const TOKENS: usize = 10;

/// The samples and the targets never leave the device.
struct OnDevice {
    cell: LstmCell,
    head: Linear,
    adam: Adam,
    first: Tensor,
    targets: Tensor,
    eye: Tensor,
}

impl OnDevice {
    fn new(case: &Case, device: &Device) -> Result<Self> {
        let [length, batch, hidden] = ["length", "batch", "hidden"].map(|key| case.size(key));
        let cell = LstmCell::new(TOKENS, hidden, device)?;
        let head = Linear::new(hidden, TOKENS, device)?;
        Ok(Self {
            adam: Adam::new([cell.parameters(), head.parameters()].concat(), 0.01)?,
            cell,
            head,
            first: Tensor::randint(0..TOKENS as i64, &[batch], device)?.detach()?,
            targets: Tensor::randint(0..TOKENS as i64, &[length, batch], device)?.detach()?,
            eye: Tensor::eye(TOKENS, DType::F32, device)?,
        })
    }
}

impl Workload for OnDevice {
    fn update(&mut self) -> Result<()> {
        let (mut tokens, mut state) = (self.first.clone(), None);
        let mut total = Tensor::zeros(&[], DType::F32, self.eye.device())?;
        for target in self.targets.unbind(0)? {
            let next = self.cell.forward(&self.eye.index_select(0, &tokens)?, state.as_ref())?;
            let logits = self.head.forward(&next.h)?;
            tokens = logits.detach()?.softmax(1)?.multinomial(1)?.squeeze(1)?;
            total = (total + cross_entropy(&logits, &target))?;
            state = Some(next);
        }
        self.adam.step(total.backward()?)
    }

    fn results(&self) -> Vec<Tensor> {
        [values(&self.cell), values(&self.head)].concat()
    }
}

/// `literal=1`: the whole layer on sequences of length 1. At every time step the samples are read
/// back, and the one-hot input and the targets are uploaded.
struct ThroughHost {
    lstm: Lstm,
    head: Linear,
    adam: Adam,
    first: Vec<i64>,
    targets: Vec<i64>,
    device: Device,
}

impl ThroughHost {
    fn new(case: &Case, device: &Device) -> Result<Self> {
        let [length, batch, hidden] = ["length", "batch", "hidden"].map(|key| case.size(key));
        let lstm = Lstm::new(TOKENS, hidden, device)?;
        let head = Linear::new(hidden, TOKENS, device)?;
        Ok(Self {
            adam: Adam::new([lstm.parameters(), head.parameters()].concat(), 0.01)?,
            lstm,
            head,
            first: Tensor::randint(0..TOKENS as i64, &[batch], device)?.to_vec()?,
            targets: Tensor::randint(0..TOKENS as i64, &[length, batch], device)?.to_vec()?,
            device: device.clone(),
        })
    }
}

impl Workload for ThroughHost {
    fn update(&mut self) -> Result<()> {
        let (device, batch) = (&self.device, self.first.len());
        let (mut tokens, mut state) = (self.first.clone(), None);
        let mut total = Tensor::zeros(&[], DType::F32, device)?;
        for target in self.targets.chunks(batch) {
            let mut one_hot = vec![0f32; batch * TOKENS];
            for (row, &token) in one_hot.chunks_mut(TOKENS).zip(&tokens) {
                row[token as usize] = 1.0;
            }
            let input = Tensor::from_slice(&one_hot, &[1, batch, TOKENS], device)?;
            let (output, next) = self.lstm.forward(&input, state.as_ref())?;
            let logits = self.head.forward(&output.squeeze(0)?)?;
            tokens = logits.detach()?.softmax(1)?.multinomial(1)?.to_vec()?;
            let target = Tensor::from_slice(target, &[batch], device)?;
            total = (total + cross_entropy(&logits, &target))?;
            state = Some(next);
        }
        self.adam.step(total.backward()?)
    }

    fn results(&self) -> Vec<Tensor> {
        [values(&self.lstm), values(&self.head)].concat()
    }
}
