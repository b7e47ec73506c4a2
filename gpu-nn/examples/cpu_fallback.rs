//! One batch is too large for the GPU. It runs on the CPU, its gradients update the GPU's weights,
//! and the batches after it run on the GPU as before.
//!
//! ```text
//! cargo run --release -p gpu-nn --example cpu_fallback [DEVICE]
//! ```
//!
//! Without a GPU, a second CPU device with the same budget takes its place.

use gpu_nn::functional::linear;
use gpu_nn::{Adam, Linear, Module, mse_loss};
use gpu_tensor::{ByteSize, DType, Device, DeviceBuilder, Generator, Result, Tensor};

const INPUTS: usize = 8;
const HIDDEN: usize = 1024;
const BUDGET: ByteSize = ByteSize(48 << 20);
/// The hidden layer's output for the third batch is 64 MiB, so no recomputation can make it fit.
const BATCHES: [usize; 6] = [256, 256, 16_384, 256, 256, 256];

#[derive(Module)]
struct Net {
    hidden: Linear,
    out: Linear,
}

impl Net {
    /// Computes on `device`, wherever the weights are. Their gradients flow back to them.
    fn loss(&self, input: &Tensor, target: &Tensor, device: &Device) -> Result<Tensor> {
        let apply = |layer: &Linear, x: &Tensor| {
            let bias =
                layer.bias.as_ref().map(|bias| bias.tensor().to_device(device)).transpose()?;
            linear(x, &layer.weight.tensor().to_device(device)?, bias.as_ref())
        };
        let hidden = apply(&self.hidden, &input.to_device(device)?)?.relu()?;
        mse_loss(&apply(&self.out, &hidden)?, &target.to_device(device)?)
    }
}

/// The loss of each batch, and whether it had to run on the CPU.
fn train(gpu: &Device) -> Result<Vec<(f32, bool)>> {
    let (cpu, data) = (Device::cpu().open()?, Generator::new(1));
    let net = Net { hidden: Linear::new(INPUTS, HIDDEN, gpu)?, out: Linear::new(HIDDEN, 1, gpu)? };
    let mut adam = Adam::new(net.parameters(), 1e-3)?;

    let mut history = Vec::new();
    for rows in BATCHES {
        let input = data.randn(&[rows, INPUTS], DType::F32, &cpu)?;
        let target = input.sum(1)?.unsqueeze(1)?;
        let mut step_on = |device: &Device| -> Result<Tensor> {
            let loss = net.loss(&input, &target, device)?;
            adam.step(loss.backward()?)?;
            Ok(loss)
        };
        let loss = match gpu.attempt(|| step_on(gpu)) {
            Err(error) if error.is_out_of_memory() => {
                println!("{error}");
                step_on(&cpu)?
            }
            other => other?,
        };
        let (value, moved) = (loss.item()?, loss.device() == &cpu);
        let place = if moved { "the fallback".into() } else { gpu.to_string() };
        println!("{rows:5} rows on {place}: loss {value:.4}");
        history.push((value, moved));
    }
    Ok(history)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device: DeviceBuilder = std::env::args().nth(1).as_deref().unwrap_or("auto").parse()?;
    let gpu = device.budget(BUDGET).open()?;
    train(&gpu)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_only_the_large_batch_moves_and_it_counts(device: DeviceBuilder) -> Result<()> {
        let small = device.clone().budget(BUDGET).open()?;
        let (with_fallback, with_room) = (train(&small)?, train(&device.open()?)?);
        for ((rows, (loss, moved)), (expected, also_moved)) in
            BATCHES.into_iter().zip(with_fallback).zip(with_room)
        {
            assert_eq!((moved, also_moved), (rows > 256, false));
            assert!((loss / expected - 1.0).abs() < 1e-4, "{loss} against {expected}");
        }
        assert_eq!(small.memory().live, small.memory().workspace);
        Ok(())
    }

    #[test]
    fn one_batch_leaves_a_small_cpu_device_and_training_is_the_same() -> Result<()> {
        assert_only_the_large_batch_moves_and_it_counts(Device::cpu())
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn one_batch_leaves_the_gpu_and_training_is_the_same() -> Result<()> {
        assert_only_the_large_batch_moves_and_it_counts(Device::cuda(0))
    }
}
