//! Whole models, with the parameter names of their published weights.
//!
//! ```no_run
//! use gpu_nn::models::{LanguageModel, Llama, Lora, Sampling};
//! use gpu_nn::{AdamW, Module};
//! use gpu_tensor::{DType, Device, Tensor};
//!
//! let device = Device::auto().budget("4GiB".parse()?).open()?;
//! let mut model = Llama::load("SmolLM2-135M-Instruct", DType::Bf16, &device)?;
//! let lora = Lora::builder(16).build(&mut model)?;
//! let mut adamw = AdamW::new(lora.parameters(), 2e-4)?;
//!
//! let text = Tensor::from_slice(&[504i64, 3575, 282, 4649, 314, 7042], &[1, 6], &device)?;
//! adamw.step(model.loss(&text.narrow(1, 0, 5)?, &text.narrow(1, 1, 5)?)?.backward()?)?;
//! lora.save("adapter")?;
//!
//! for token in model.generate(&[504, 3575], Sampling::new(20).temperature(0.7))? {
//!     println!("{}", token?);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod cache;
mod config;
mod generate;
mod gpt2;
mod language;
mod llama;
mod lora;
mod projection;
mod resnet;
mod weights;

pub use config::Config;
pub use generate::{Generation, Sampling};
pub use gpt2::Gpt2;
pub use language::LanguageModel;
pub use llama::Llama;
pub use lora::{Lora, LoraBuilder};
pub use resnet::{BasicBlock, ResNet};
