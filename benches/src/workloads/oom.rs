//! `oom`: stacks large layers until memory ends, leaves the scope, and tries again.

use gpu_nn::Linear;
use gpu_tensor::{DType, Device, Error, Result, Tensor};

use super::{Definition, Workload};
use crate::case::Key;

pub const DEFINITION: Definition = Definition {
    name: "oom",
    keys: &[Key::Size("width", 10_000)],
    build: |case, device| {
        let (width, device) = (case.size("width"), device.clone());
        Ok(Box::new(Oom { width, device, depths: Vec::new(), errors: Vec::new() }))
    },
};

const BATCH: usize = 100;
/// The depth of a try that never runs out.
const MOST_LAYERS: usize = 100;

struct Oom {
    width: usize,
    device: Device,
    depths: Vec<usize>,
    /// Kept to the end, to show that an error holds no device memory.
    errors: Vec<Error>,
}

impl Oom {
    fn stack(&self, layers: &mut Vec<Linear>) -> Result<()> {
        let mut x = Tensor::randn(&[BATCH, self.width], DType::F32, &self.device)?;
        while layers.len() < MOST_LAYERS {
            let layer = Linear::new(self.width, self.width, &self.device)?;
            x = layer.forward(&x)?;
            layers.push(layer);
        }
        Ok(())
    }
}

impl Workload for Oom {
    fn update(&mut self) -> Result<()> {
        let mut layers = Vec::new();
        match self.stack(&mut layers) {
            Err(error) if error.is_out_of_memory() => self.errors.push(error),
            other => other?,
        }
        self.depths.push(layers.len());
        Ok(())
    }

    fn results(&self) -> Vec<Tensor> {
        Vec::new()
    }

    fn depths(&self) -> Option<&[usize]> {
        Some(&self.depths)
    }
}
