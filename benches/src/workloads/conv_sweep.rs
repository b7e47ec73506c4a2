//! `conv-sweep`: `conv` at `batch` and then at twice that, each over some dilations in a given
//! order, with a new model each time.

use gpu_tensor::{Device, Result, Tensor};

use super::conv::{Conv, check_length};
use super::{Definition, Workload};
use crate::case::Key;

pub const DEFINITION: Definition = Definition {
    name: "conv-sweep",
    keys: &[
        Key::Size("batch", 16),
        Key::Sizes("order", &[64, 128, 256, 512]),
        Key::Size("length", 110_250),
    ],
    build: |case, device| {
        let (batch, length) = (case.size("batch"), case.size("length"));
        let dilations = case.sizes("order").to_vec();
        dilations.iter().try_for_each(|&dilation| check_length(length, dilation))?;
        Ok(Box::new(ConvSweep { batch, dilations, length, device: device.clone(), job: None }))
    },
};

struct ConvSweep {
    batch: usize,
    dilations: Vec<usize>,
    length: usize,
    device: Device,
    /// The latest, whose gradients are the results.
    job: Option<Conv>,
}

impl Workload for ConvSweep {
    fn update(&mut self) -> Result<()> {
        for batch in [self.batch, 2 * self.batch] {
            for &dilation in &self.dilations {
                self.job = None;
                let job = self.job.insert(Conv::new(batch, dilation, self.length, &self.device)?);
                job.update()?;
                job.update()?;
            }
        }
        Ok(())
    }

    fn results(&self) -> Vec<Tensor> {
        self.job.iter().flat_map(Conv::results).collect()
    }

    fn runs_once(&self) -> bool {
        true
    }
}
