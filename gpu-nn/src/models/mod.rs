//! Whole models, with the parameter names of their published weights.

mod resnet;

pub use resnet::{BasicBlock, ResNet};
