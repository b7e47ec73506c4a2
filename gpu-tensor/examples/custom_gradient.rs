//! An op with a gradient of its own: rounding that can be trained through.
//!
//! Run it with `cargo run -p gpu-tensor --example custom_gradient [cpu|cuda:0]`.

use gpu_tensor::{DType, Device, DeviceBuilder, Op, Parameter, Result, Tensor};

/// Rounds to a whole number from `-limit` to `limit`. The true gradient is zero, so this one acts
/// as if there were no rounding, which lets small steps add up until a value crosses over.
#[track_caller]
fn quantize(x: &Tensor, limit: f64) -> Result<Tensor> {
    let op = Op::new("quantize", &[x])?;
    let y = x.clamp(-limit, limit)?.round()?;
    let x = op.save_input(0, x);
    op.finish(y, move |flow| {
        let inside = flow.saved(&x)?.abs()?.le(limit)?;
        let gradient = inside.if_else(flow.gradient()?, 0)?;
        flow.add(0, gradient)
    })
}

/// Learns whole-number weights from examples of what they compute.
pub(crate) fn learn(weights: [f32; 4], device: &Device) -> Result<Vec<f32>> {
    let inputs = Tensor::randn(&[256, 4], DType::F32, device)?;
    let targets = inputs.matmul(&Tensor::from_slice(&weights, &[4, 1], device)?)?;
    let latent = Parameter::new(Tensor::zeros(&[4, 1], DType::F32, device)?)?;
    for _ in 0..50 {
        let outputs = inputs.matmul(&quantize(&latent.tensor(), 7.0)?)?;
        let mut gradients = (outputs - &targets)?.square()?.mean(..)?.backward()?;
        let gradient = gradients.remove(&latent).expect("the loss depends on the weights");
        latent.assign((latent.tensor() - gradient * 0.1)?)?;
    }
    quantize(&latent.tensor(), 7.0)?.to_vec()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let builder: DeviceBuilder = std::env::args().nth(1).as_deref().unwrap_or("auto").parse()?;
    let (device, weights) = (builder.open()?, [3.0, -2.0, 0.0, 5.0]);
    println!("learned {:?} for {weights:?} on {device}", learn(weights, &device)?);
    Ok(())
}
