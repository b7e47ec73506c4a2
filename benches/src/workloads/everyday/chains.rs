//! Long chains whose running state no gradient reads, so that nothing saves it.

use gpu_nn::{Linear, Sequential, Silu, Tanh};
use gpu_tensor::Parameter;

use super::{each, input, shrink_output};
use crate::case::Key;
use crate::workloads::Definition;

pub const RESIDUAL: Definition = Definition {
    name: "residual",
    keys: &[Key::Size("layers", 64), Key::Size("batch", 16384), Key::Size("width", 512)],
    build: |case, device| {
        let [layers, batch, width] = ["layers", "batch", "width"].map(|key| case.size(key));
        let linear = || Linear::new(width, width, device);
        let block = || Ok(Sequential::new().then(Tanh).then(linear()?).then(Silu).then(linear()?));
        shrink_output(each(layers, block)?, device, move |blocks, device| {
            blocks
                .iter()
                .try_fold(input(&[batch, width], device)?, |x, block| block.forward(&x)? + x)
        })
    },
};

/// An integrator with two coupled states, and no products.
pub const LEAPFROG: Definition = Definition {
    name: "leapfrog",
    keys: &[Key::Size("length", 400), Key::Size("width", 1 << 20)],
    build: |case, device| {
        let [length, width] = ["length", "width"].map(|key| case.size(key));
        let stiffness = Parameter::new(input(&[width], device)?)?;
        shrink_output(stiffness, device, move |stiffness, device| {
            let (mut x, mut v) = (input(&[width], device)?, input(&[width], device)?);
            for _ in 0..length {
                v = (v - (x.sin()? * stiffness.tensor())? * 0.01)?;
                x = (x + &v * 0.01)?;
            }
            Ok(x)
        })
    },
};
