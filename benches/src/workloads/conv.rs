//! `conv`: narrow dilated convolutions over long audio, forward and backward.

use gpu_nn::{Conv1d, Module, Sequential};
use gpu_tensor::{Backward, DType, Device, Gradients, Result, Tensor};

use super::{Definition, Workload};
use crate::case::Key;

pub const DEFINITION: Definition = Definition {
    name: "conv",
    keys: &[Key::Size("batch", 16), Key::Size("dilation", 64), Key::Size("length", 110_250)],
    build: |case, device| {
        let [batch, dilation, length] = ["batch", "dilation", "length"].map(|key| case.size(key));
        check_length(length, dilation)?;
        Ok(Box::new(Conv::new(batch, dilation, length, device)?))
    },
};

const LAYERS: usize = 5;
const CHANNELS: usize = 32;

pub fn check_length(length: usize, dilation: usize) -> gpu_train::Result<()> {
    if length <= LAYERS * dilation {
        let message = format!("length must be over {LAYERS} times the dilation, {dilation}");
        return Err(gpu_train::Error::Usage(message));
    }
    Ok(())
}

pub struct Conv {
    model: Sequential,
    input: Tensor,
    gradients: Gradients,
}

impl Conv {
    pub fn new(batch: usize, dilation: usize, length: usize, device: &Device) -> Result<Self> {
        let input = Tensor::randn(&[batch, CHANNELS, length], DType::F32, device)?;
        let mut model = Sequential::new();
        for _ in 0..LAYERS {
            model.push(Conv1d::builder(CHANNELS, CHANNELS, 2).dilation(dilation).build(device)?);
        }
        Ok(Self { model, input: input.detach()?.with_grad()?, gradients: Gradients::new() })
    }
}

impl Workload for Conv {
    fn update(&mut self) -> Result<()> {
        self.gradients = Gradients::new();
        let output = self.model.forward(&self.input)?;
        let gradients = Backward::seeded(&output, output.detach()?).run()?;
        gradients.realize()?;
        self.gradients = gradients;
        Ok(())
    }

    fn results(&self) -> Vec<Tensor> {
        let parameters = self.model.parameters();
        let of_parameters = parameters.iter().filter_map(|parameter| self.gradients.get(parameter));
        of_parameters.chain(self.gradients.get(&self.input)).cloned().collect()
    }
}
