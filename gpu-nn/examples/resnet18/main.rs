//! Loads timm/resnet18.a1_in1k unchanged, and checks it against PyTorch: the logits, and after one
//! pass in training mode the gradients and the running statistics.
//!
//! ```text
//! hf download timm/resnet18.a1_in1k model.safetensors --local-dir .
//! cargo run --release -p gpu-nn --example resnet18 -- model.safetensors --device cuda:0
//! ```

use std::path::PathBuf;
use std::process::ExitCode;

use ::safetensors::SafeTensors;
use clap::Parser;
use gpu_nn::models::ResNet;
use gpu_nn::{Module, cross_entropy, evaluate, safetensors};
use gpu_tensor::{ByteSize, DType, Device, DeviceBuilder, Role, Tensor};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Made by reference.py, which has the same input and samples.
const REFERENCE: &[u8] = include_bytes!("reference.safetensors");
const SHAPE: [usize; 4] = [2, 3, 224, 224];
const LABELS: [i64; 2] = [281, 954];
const SAMPLES: usize = 16;

/// Each kind of result, and how far it may be off, relative to the largest element of its tensor.
/// Gradients get more room: rounding can move an input of a ReLU across zero, where they jump.
const BARS: [(&str, f64); 4] =
    [("logits", 1e-4), ("statistics", 1e-4), ("norms", 1e-3), ("samples", 1e-2)];

/// Checks timm/resnet18.a1_in1k against PyTorch.
#[derive(Parser)]
struct Arguments {
    /// The model's model.safetensors.
    weights: PathBuf,
    /// cuda:N, cpu or auto.
    #[arg(long, default_value = "auto")]
    device: String,
    /// The most memory to use, such as 128MiB.
    #[arg(long)]
    budget: Option<ByteSize>,
    /// The most host memory for what does not fit that.
    #[arg(long, default_value = "0")]
    host_budget: ByteSize,
}

fn images(device: &Device) -> gpu_tensor::Result<Tensor> {
    let side = SHAPE[3];
    let pixel = |i: usize| {
        let (plane, y, x) = (i / (side * side), i / side % side, i % side);
        let (rings, noise) = ((x * x + (plane + 1) * y * y) / 64 % 192, i * i % 8191 % 64);
        (rings + noise) as f32 / 64.0 - 2.0
    };
    let pixels: Vec<_> = (0..SHAPE.iter().product()).map(pixel).collect();
    Tensor::from_slice(&pixels, &SHAPE, device)
}

/// Our results, under the reference's names.
fn compute(model: &ResNet, device: &Device) -> Result<Vec<(String, Vec<f32>)>> {
    let images = images(device)?;
    let logits = evaluate(model, || model.forward(&images))?;
    let mut results = vec![("logits/evaluation".into(), logits.to_vec()?)];

    let logits = model.forward(&images)?;
    results.push(("logits/training".into(), logits.to_vec()?));
    let labels = Tensor::from_slice(&LABELS, &[LABELS.len()], device)?;
    let gradients = cross_entropy(&logits, &labels)?.backward()?;

    for (name, parameter) in model.named_state() {
        if parameter.role() == Role::Buffer {
            let values = parameter.tensor().to_dtype(DType::F32)?.to_vec()?;
            results.push((format!("statistics/{name}"), values));
            continue;
        }
        let gradient = gradients.get(&parameter).ok_or(format!("{name} has no gradient"))?;
        let gradient = gradient.to_vec::<f32>()?;
        let norm = gradient.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        let samples = (0..SAMPLES).map(|index| gradient[index * 1_000_003 % gradient.len()]);
        results.push((format!("norms/{name}"), vec![norm as f32]));
        results.push((format!("samples/{name}"), samples.collect()));
    }
    Ok(results)
}

/// The largest difference, relative to the largest expected element. NaN counts as largest.
fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    let differences = actual.iter().zip(expected).map(|(a, b)| (a - b).abs());
    let worst = differences.max_by(f32::total_cmp).unwrap_or(0.0);
    f64::from(worst / expected.iter().fold(0.0, |largest, value| value.abs().max(largest)))
}

fn main() -> Result<ExitCode> {
    let arguments = Arguments::parse();
    let device = arguments.device.parse::<DeviceBuilder>()?.host_budget(arguments.host_budget);
    let device = arguments.budget.into_iter().fold(device, DeviceBuilder::budget).open()?;
    let model = ResNet::resnet18(1000, &device)?;
    println!("{} on {device}", safetensors::load(&model, &arguments.weights)?);

    let (results, reference) = (compute(&model, &device)?, SafeTensors::deserialize(REFERENCE)?);
    let mut errors = Vec::new();
    for (name, entry) in reference.iter() {
        let expected: Vec<_> =
            entry.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
        let ours =
            results.iter().find(|(ours, values)| ours == name && values.len() == expected.len());
        let (_, actual) = ours.ok_or(format!("no result matches {name}"))?;
        errors.push((relative_error(actual, &expected).abs(), name));
    }

    let mut status = ExitCode::SUCCESS;
    for (kind, bar) in BARS {
        let of_kind = errors.iter().filter(|(_, name)| name.starts_with(kind));
        let (error, name) = of_kind.max_by(|a, b| a.0.total_cmp(&b.0)).ok_or(kind)?;
        let passed = *error <= bar;
        println!("{:6} {error:.1e} (bar {bar:.0e})  {name}", if passed { "ok" } else { "FAILED" });
        if !passed {
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}
