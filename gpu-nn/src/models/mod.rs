//! Whole models, with the parameter names of their published weights.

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
pub use resnet::{BasicBlock, ResNet, ResNet50};
