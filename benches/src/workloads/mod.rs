//! The workloads. `peers/` has the same programs in PyTorch.

mod conv;
mod conv_sweep;
mod dynamics;
mod everyday;
mod language;
mod lstm;
mod lstm_seq;
mod oom;
mod resnet18;
mod wgan;

use gpu_nn::Module;
use gpu_tensor::{Device, Result, Tensor};

use crate::case::{Case, Key};

pub(crate) const ALL: &[Definition] = &[
    conv::DEFINITION,
    conv_sweep::DEFINITION,
    dynamics::DEFINITION,
    oom::DEFINITION,
    wgan::DEFINITION,
    lstm::DEFINITION,
    lstm_seq::DEFINITION,
    resnet18::DEFINITION,
    everyday::GRAPH,
    everyday::EMBEDDING,
    everyday::EXPERTS,
    everyday::GRU,
    everyday::DEPTHWISE,
    everyday::BILSTM,
    everyday::UNET,
    everyday::RESIDUAL,
    everyday::LEAPFROG,
    everyday::TREE,
    everyday::LORA,
    language::ATTENTION,
    language::GPT2,
    language::LLAMA_1B,
    language::LLAMA_3B,
    language::LLAMA_8B,
];

pub(crate) struct Definition {
    pub name: &'static str,
    /// With the defaults that make it full size.
    pub keys: &'static [Key],
    pub build: fn(&Case, &Device) -> gpu_train::Result<Box<dyn Workload>>,
}

/// A model and its data, on a device.
pub trait Workload {
    /// One forward pass, backward pass and update.
    fn update(&mut self) -> Result<()>;

    /// How many updates make a step.
    fn updates_per_step(&self) -> usize {
        1
    }

    /// What two runs must agree on: the weights and buffers, or the gradients if it updates none.
    fn results(&self) -> Vec<Tensor>;

    /// Whether one step is the whole of it.
    fn runs_once(&self) -> bool {
        false
    }

    /// If it runs out of memory on purpose, the layer at which each try has.
    fn depths(&self) -> Option<&[usize]> {
        None
    }
}

/// The weights and the buffers.
fn values(module: &impl Module) -> Vec<Tensor> {
    module.named_state().iter().map(|(_, parameter)| parameter.tensor()).collect()
}
