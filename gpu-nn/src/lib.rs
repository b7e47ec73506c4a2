//! Layers, losses and optimizers for [`gpu_tensor`].
//!
//! ```
//! use gpu_nn::{Adam, Linear, Module, mse_loss};
//! use gpu_tensor::{DType, Device, Result, Tensor};
//!
//! #[derive(Module)]
//! struct Net {
//!     hidden: Linear,
//!     output: Linear,
//! }
//!
//! impl Net {
//!     fn forward(&self, x: &Tensor) -> Result<Tensor> {
//!         self.output.forward(&self.hidden.forward(x)?.tanh()?)
//!     }
//! }
//!
//! let device = Device::cpu().budget("16MiB".parse()?).open()?;
//! let net = Net { hidden: Linear::new(1, 16, &device)?, output: Linear::new(16, 1, &device)? };
//! let mut adam = Adam::new(net.parameters(), 0.03)?;
//!
//! let x = Tensor::randn(&[64, 1], DType::F32, &device)?;
//! let y = x.sin()?;
//! for _ in 0..200 {
//!     adam.step(mse_loss(&net.forward(&x)?, &y)?.backward()?)?;
//! }
//! assert!(mse_loss(&net.forward(&x)?, &y)?.item::<f32>()? < 0.01);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Layouts, defaults, initialisation and parameter names follow PyTorch. `new` makes a layer or an
//! optimizer with the defaults, and `builder` takes options, as in
//! `Linear::builder(3, 5).bias(false).build(&device)`. Each layer is a shell over a function in
//! [`functional`] that takes the weights as tensors.

#![forbid(unsafe_code)]

// The derive names this crate as its users do.
extern crate self as gpu_nn;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[macro_use]
mod macros;

mod activation;
mod attention;
mod convolution;
mod dropout;
mod embedding;
mod init;
mod linear;
mod loss;
pub mod models;
mod module;
mod norm;
mod optim;
mod pooling;
mod precision;
mod recurrent;
mod rotary;
pub mod safetensors;
mod sequential;

pub use activation::{Flatten, Gelu, GeluTanh, LeakyRelu, Relu, Sigmoid, Silu, Tanh};
pub use attention::{MultiheadAttention, MultiheadAttentionBuilder};
pub use convolution::{Conv1d, Conv2d, ConvBuilder, ConvTranspose1d, ConvTranspose2d};
pub use dropout::Dropout;
pub use embedding::{Embedding, EmbeddingBuilder};
pub use gpu_nn_derive::Module;
pub use gpu_tensor::Parameter;
pub use gpu_tensor::fused::{AttentionOptions, Padding, PerAxis};
pub use linear::{Linear, LinearBuilder};
pub use loss::{
    BceLoss, BceWithLogitsLoss, CrossEntropyLoss, HuberLoss, KlDivLoss, L1Loss, MseLoss, Reduction,
    binary_cross_entropy, binary_cross_entropy_with_logits, cross_entropy, huber_loss, kl_div,
    l1_loss, linear_cross_entropy, mse_loss,
};
pub use module::{Layer, Mode, Module, Visitor, evaluate};
pub use norm::{
    BatchNorm, BatchNorm1d, BatchNorm2d, BatchNormBuilder, GroupNorm, GroupNormBuilder, LayerNorm,
    LayerNormBuilder, RmsNorm, RmsNormBuilder, RunningStatistics,
};
pub use optim::{
    Adam, AdamBuilder, AdamW, Group, Optimizer, RmsProp, RmsPropBuilder, Sgd, SgdBuilder,
    clip_grad_norm, clip_grad_value,
};
pub use pooling::{
    AdaptiveAvgPool1d, AdaptiveAvgPool2d, AdaptiveMaxPool1d, AdaptiveMaxPool2d, AvgPool1d,
    AvgPool2d, MaxPool1d, MaxPool2d,
};
pub use recurrent::{CellBuilder, Gru, GruCell, Lstm, LstmCell, LstmState, RecurrentBuilder};
pub use rotary::Rotary;
pub use sequential::Sequential;

/// The layers as functions that take their weights.
pub mod functional {
    pub use crate::activation::{gelu, gelu_tanh, leaky_relu, silu};
    pub use crate::convolution::{conv_transpose1d, conv_transpose2d, conv1d, conv2d};
    pub use crate::dropout::dropout;
    pub use crate::embedding::embedding;
    pub use crate::norm::{Statistics, batch_norm, group_norm, layer_norm};
    pub use crate::pooling::{
        adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_max_pool1d, adaptive_max_pool2d,
        avg_pool1d, avg_pool2d, max_pool1d, max_pool2d,
    };
    pub use crate::recurrent::{
        RecurrentOptions, RecurrentWeights, gru, gru_cell, lstm, lstm_cell,
    };
    pub use gpu_tensor::fused::{ConvOptions, PoolOptions, attention, linear, rms_norm};
}
