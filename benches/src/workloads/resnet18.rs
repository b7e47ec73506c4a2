//! `resnet18`: an ordinary model, as a control.

use gpu_nn::models::ResNet;
use gpu_nn::{Module, Sgd, cross_entropy};
use gpu_tensor::{DType, Device, Result, Tensor};

use super::{Definition, Workload, values};
use crate::case::{Case, Key};

pub const DEFINITION: Definition = Definition {
    name: "resnet18",
    keys: &[Key::Size("batch", 256), Key::Size("size", 224), Key::Switch("channels_last")],
    build: |case, device| Ok(Box::new(ResNet18::new(case, device)?)),
};

const CLASSES: usize = 1000;

struct ResNet18 {
    model: ResNet,
    sgd: Sgd,
    images: Tensor,
    labels: Tensor,
}

impl ResNet18 {
    fn new(case: &Case, device: &Device) -> Result<Self> {
        let (batch, size) = (case.size("batch"), case.size("size"));
        let model = ResNet::resnet18(CLASSES, device)?;
        let mut images = Tensor::randn(&[batch, 3, size, size], DType::F32, device)?;
        if case.is_on("channels_last") {
            model.to_channels_last()?;
            images = images.to_channels_last()?;
        }
        Ok(Self {
            sgd: Sgd::builder(0.01).momentum(0.9).build(model.parameters())?,
            model,
            images: images.detach()?,
            labels: Tensor::randint(0..CLASSES as i64, &[batch], device)?.detach()?,
        })
    }
}

impl Workload for ResNet18 {
    fn update(&mut self) -> Result<()> {
        let loss = cross_entropy(&self.model.forward(&self.images)?, &self.labels)?;
        self.sgd.step(loss.backward()?)
    }

    fn results(&self) -> Vec<Tensor> {
        values(&self.model)
    }
}
