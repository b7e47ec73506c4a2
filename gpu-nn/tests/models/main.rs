//! Language models against transformers and PEFT. `reference.py` writes what they are compared with.

mod adapters;
mod folders;
mod generation;

use std::path::{Path, PathBuf};

use gpu_nn::models::{Config, Gpt2, LanguageModel, Llama, Sampling};
use gpu_nn::safetensors::{Reader, Result};
use gpu_tensor::{DType, Device, Precision, Tensor};

const TINY: [&str; 4] = ["gpt2", "llama3", "qwen2", "qwen3"];

/// Cargo says where the package is. A bundle has no cargo, and runs from the repository's root.
fn fixture(name: &str) -> PathBuf {
    let package = std::env::var_os("CARGO_MANIFEST_DIR").unwrap_or("gpu-nn".into());
    Path::new(&package).join("tests/models/fixtures").join(name)
}

/// Where `.ci/check-published` puts a published model.
fn published(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../.cache").join(name)
}

fn cpu() -> Device {
    Device::cpu().open().unwrap()
}

fn load(folder: &Path, dtype: DType, device: &Device) -> Result<Box<dyn LanguageModel>> {
    Ok(match Config::read(folder)?.model_type() {
        Some("gpt2") => Box::new(Gpt2::load(folder, dtype, device)?),
        _ => Box::new(Llama::load(folder, dtype, device)?),
    })
}

fn reference(folder: &Path, name: &str, device: &Device) -> Result<Tensor> {
    Reader::open(folder.join("reference.safetensors"))?.tensor(name, device)
}

/// The norm of the difference, over that of what is expected.
fn error(found: &Tensor, expected: &Tensor) -> Result<f32> {
    assert_eq!(found.shape(), expected.shape());
    Ok(((found - expected)?.norm(2, ..)? / expected.norm(2, ..))?.item()?)
}

fn assert_matches_transformers(folder: &Path, device: &Device, tolerance: f32) -> Result<()> {
    let (model, expected) =
        (load(folder, DType::F32, device)?, |name: &str| reference(folder, name, device));
    let loss = model.loss(&expected("tokens")?, &expected("targets")?)?;
    let mut results = vec![
        ("logits".into(), model.forward(&expected("tokens")?)?.detach()?),
        ("loss".into(), loss.detach()?),
    ];
    let mut gradients = loss.backward()?;
    let named = model.named_parameters().into_iter();
    results
        .extend(named.map(|(name, weight)| {
            (format!("gradient.{name}"), gradients.remove(&weight).unwrap())
        }));
    let mut worst = 0f32;
    for (name, found) in &results {
        let error = error(found, &expected(name)?)?;
        assert!(error < tolerance, "{name} of {} is off by {error}", folder.display());
        worst = worst.max(error);
    }
    println!("{}: off by {worst:.1e} at most", folder.display());
    if device.precision() == Precision::F32 {
        let greedy = model.generate(&expected("prompt")?.to_vec()?, Sampling::new(32))?;
        assert_eq!(greedy.collect::<Result<Vec<_>, _>>()?, expected("greedy")?.to_vec::<i64>()?);
    }
    Ok(())
}

#[test]
fn tiny_models_match_transformers() -> Result<()> {
    TINY.iter().try_for_each(|name| assert_matches_transformers(&fixture(name), &cpu(), 1e-4))
}

#[test]
fn packed_documents_have_the_losses_that_they_have_alone() -> Result<()> {
    let (device, text) = (cpu(), [3i64, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5]);
    let row = |values: &[i64]| Tensor::from_slice(values, &[1, values.len()], &device);
    for name in TINY {
        let model = load(&fixture(name), DType::F32, &device)?;
        let alone = |at: usize, len: usize| {
            model.loss(&row(&text[at..][..len])?, &row(&text[at + 1..][..len])?)? * len as f64
        };
        let positions = row(&[0, 1, 2, 3, 0, 1, 2, 3, 4, 5])?;
        let (sum, count) = model.packed_loss(&row(&text[..10])?, &row(&text[1..])?, &positions)?;
        assert!(
            error(&sum, &(alone(0, 4)? + alone(4, 6))?)? < 1e-5 && count.item::<i64>()? == 10,
            "{name}"
        );
    }
    Ok(())
}

#[test]
fn tiny_models_are_close_in_bf16() -> Result<()> {
    let device = Device::cpu().precision(Precision::Bf16).open()?;
    TINY.iter().try_for_each(|name| assert_matches_transformers(&fixture(name), &device, 0.15))
}

#[test]
#[ignore = "needs a GPU"]
fn tiny_models_match_transformers_on_a_gpu() -> Result<()> {
    for (precision, tolerance) in [(Precision::F32, 1e-4), (Precision::Bf16, 0.15)] {
        let device = Device::cuda(0).precision(precision).open()?;
        ["gpt2", "qwen3"]
            .into_iter()
            .try_for_each(|name| assert_matches_transformers(&fixture(name), &device, tolerance))?;
    }
    Ok(())
}

#[test]
#[ignore = "needs .ci/check-published"]
fn published_models_match_transformers() -> Result<()> {
    ["gpt2", "SmolLM2-135M-Instruct"]
        .iter()
        .try_for_each(|name| assert_matches_transformers(&published(name), &cpu(), 1e-4))
}
