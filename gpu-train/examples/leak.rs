//! A loop with a leak, trained over its budget, and the memory report that shows both.
//!
//! `cargo run --example leak` writes `memory.html`.

use gpu_nn::{Adam, Linear, Module};
use gpu_tensor::{DType, Device, Tensor};
use gpu_train::MemoryReport;

const WIDTH: usize = 128;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::auto().open()?;
    let workspace = device.memory().workspace;
    device.set_budget(Some((workspace + (20 << 20)).into()))?;
    let mut report = MemoryReport::start(&device, "A residual network with a leak");

    let mut layers = Vec::new();
    for _ in 0..24 {
        layers.push(Linear::new(WIDTH, WIDTH, &device)?);
    }
    let mut adam = Adam::new(layers.parameters(), 1e-3)?;
    let mut history = Vec::new();
    for _ in 0..60 {
        let input = Tensor::randn(&[768, WIDTH], DType::F32, &device)?;
        let mut hidden = input.clone();
        for layer in &layers {
            let update = layer.forward(&hidden)?.tanh()?;
            hidden = (hidden + update * 0.25)?;
        }
        let errors = (hidden - input.sin()?)?.square()?;
        let loss = errors.mean(..)?;
        // The leak: these stay on the device.
        history.push(errors.reshape(&[8, 96 * WIDTH])?.mean(0)?.detach()?);
        drop((input, errors));
        adam.step(loss.backward()?)?;
        report.end_step(Some(loss.item()?));
    }
    Ok(report.write("memory.html")?)
}
