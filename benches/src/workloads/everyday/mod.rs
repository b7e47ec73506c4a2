//! Models of the kinds that users bring. `peers/torch_models.py` has the first nine in PyTorch.
//!
//! Each draws a new input at every step, and trains with Adam.

mod chains;
mod images;
mod irregular;
mod lora;
mod sequences;

use gpu_nn::{Adam, Module};
use gpu_tensor::{DType, Device, Parameter, Result, Tensor};

pub use chains::{LEAPFROG, RESIDUAL};
pub use images::{DEPTHWISE, UNET};
pub use irregular::{EMBEDDING, EXPERTS, GRAPH, TREE};
pub use lora::LORA;
pub use sequences::{BILSTM, GRU};

use super::{Workload, values};

struct Training<M, F> {
    model: M,
    adam: Adam,
    loss: F,
}

impl<M: Module, F: Fn(&M) -> Result<Tensor>> Workload for Training<M, F> {
    fn update(&mut self) -> Result<()> {
        self.adam.step((self.loss)(&self.model)?.backward()?)
    }

    fn results(&self) -> Vec<Tensor> {
        values(&self.model)
    }
}

type Built = gpu_train::Result<Box<dyn Workload>>;

/// Trains the weights of `model` that are not frozen.
fn train<M: Module + 'static>(model: M, loss: impl Fn(&M) -> Result<Tensor> + 'static) -> Built {
    let adam = Adam::new(model.parameters().into_iter().filter(Parameter::requires_grad), 1e-5)?;
    Ok(Box::new(Training { model, adam, loss }))
}

/// [`train`], with the mean square of the output as the loss.
fn shrink_output<M: Module + 'static>(
    model: M,
    device: &Device,
    forward: impl Fn(&M, &Device) -> Result<Tensor> + 'static,
) -> Built {
    let device = device.clone();
    train(model, move |model| forward(model, &device)?.square()?.mean(..))
}

fn each<T>(count: usize, make: impl Fn() -> Result<T>) -> Result<Vec<T>> {
    (0..count).map(|_| make()).collect()
}

/// Stands for data from outside, which cannot be drawn again to save memory.
#[track_caller]
fn input(shape: &[usize], device: &Device) -> Result<Tensor> {
    Tensor::randn(shape, DType::F32, device)?.detach()
}

#[track_caller]
fn indices(bound: usize, shape: &[usize], device: &Device) -> Result<Tensor> {
    Tensor::randint(0..bound as i64, shape, device)?.detach()
}
