use std::path::Path;
use std::process::Command;

use gpu_nn::models::{LanguageModel, Lora};
use gpu_nn::safetensors::{Reader, Result};
use gpu_nn::{AdamW, Module, Optimizer};
use gpu_tensor::{DType, Tensor};

use crate::folders::edited;
use crate::{cpu, error, fixture, load, published, reference};

/// Returns the adapters, and the logits after they have lowered the loss.
fn tuned(folder: &Path, model: &mut dyn LanguageModel) -> Result<(Lora, Tensor)> {
    let device = model.parameters()[0].device();
    let (tokens, targets) =
        (reference(folder, "tokens", &device)?, reference(folder, "targets", &device)?);
    let before = model.loss(&tokens, &targets)?.item::<f32>()?;
    let lora = Lora::builder(4).alpha(6.0).build(model)?;
    assert_eq!(model.loss(&tokens, &targets)?.item::<f32>()?, before);
    let mut adamw = AdamW::new(lora.parameters(), 2e-3)?;
    assert_eq!(adamw.named_state().len(), 3 * lora.parameters().len());
    for _ in 0..4 {
        adamw.step(model.loss(&tokens, &targets)?.backward()?)?;
    }
    assert!(model.loss(&tokens, &targets)?.item::<f32>()? < before);
    Ok((lora, model.forward(&tokens)?.detach()?))
}

#[test]
fn pefts_adapters_give_its_logits_merged_or_not() -> Result<()> {
    for (name, folder, device) in ["gpt2", "qwen2"].map(|name| (name, fixture(name), cpu())) {
        let (mut model, tokens) =
            (load(&folder, DType::F32, &device)?, reference(&folder, "tokens", &device)?);
        let (count, expected) =
            (model.parameters().len(), reference(&folder.join("adapter"), "logits", &device)?);
        let dropping = r#"{"lora_dropout": 0.3}"#;
        Lora::load(
            edited(&format!("{name}/adapter"), "adapter_config.json", dropping),
            &mut *model,
        )?;
        assert!(error(&model.forward(&tokens)?, &expected)? < 1e-5);
        Lora::merge(&mut *model)?;
        assert!(error(&model.forward(&tokens)?, &expected)? < 1e-5);
        assert_eq!(model.parameters().len(), count);
    }
    Ok(())
}

#[test]
fn merging_a_clone_leaves_the_original_alone() -> Result<()> {
    let (folder, device) = (fixture("qwen2"), cpu());
    let mut model = gpu_nn::models::Llama::load(&folder, DType::F32, &device)?;
    assert!(Lora::merge(&mut model).unwrap_err().to_string().contains("has no adapters"));
    Lora::load(folder.join("adapter"), &mut model)?;
    let (mut merged, tokens) = (model.clone(), reference(&folder, "tokens", &device)?);
    Lora::merge(&mut merged)?;
    assert!(error(&model.forward(&tokens)?, &merged.forward(&tokens)?)? < 1e-5);
    Ok(())
}

#[test]
fn adapters_train_over_frozen_bf16_weights_and_load_again() -> Result<()> {
    for (folder, device) in ["gpt2", "llama3"].map(|name| (fixture(name), cpu())) {
        let (mut model, saved) =
            (load(&folder, DType::Bf16, &device)?, tempfile::tempdir().unwrap());
        let (lora, logits) = tuned(&folder, &mut *model)?;
        assert!(
            model
                .parameters()
                .iter()
                .all(|weight| weight.is_frozen() == (weight.dtype() == DType::Bf16))
        );
        lora.save(&saved)?;
        let mut again = load(&folder, DType::Bf16, &device)?;
        Lora::load(&saved, &mut *again)?;
        assert_eq!(error(&again.forward(&reference(&folder, "tokens", &device)?)?, &logits)?, 0.0);
    }
    Ok(())
}

#[test]
fn what_cannot_be_adapted_is_refused_and_changes_nothing() -> Result<()> {
    let mut model = load(&fixture("qwen2"), DType::F32, &cpu())?;
    let dora = edited("qwen2/adapter", "adapter_config.json", r#"{"use_dora": true}"#);
    for (error, message) in [
        (
            Lora::builder(2).targets(["proj"]).build(&mut *model).unwrap_err().to_string(),
            r#"no projection is called "proj""#,
        ),
        (Lora::builder(0).build(&mut *model).unwrap_err().to_string(), "must be above 0"),
        (
            Lora::load(&dora, &mut *model).unwrap_err().to_string(),
            "use_dora = true is not implemented",
        ),
        (
            Lora::load(fixture("gpt2/adapter"), &mut *model).unwrap_err().to_string(),
            "has no place in the model",
        ),
    ] {
        assert!(error.contains(message), "{error}");
        assert!(model.parameters().iter().all(|weight| !weight.is_frozen()));
    }
    assert_eq!(
        Lora::builder(2)
            .targets(["1.self_attn.q_proj", "up_proj"])
            .build(&mut *model)?
            .parameters()
            .len(),
        6
    );
    assert!(
        Lora::builder(2)
            .build(&mut *model)
            .unwrap_err()
            .to_string()
            .contains("has adapters already")
    );
    Ok(())
}

#[test]
#[ignore = "needs .ci/check-published"]
fn published_models_give_our_logits_under_peft() -> Result<()> {
    for (folder, device) in ["gpt2", "SmolLM2-135M-Instruct"].map(|name| (published(name), cpu())) {
        let (saved, (lora, logits)) = (
            tempfile::tempdir().unwrap(),
            tuned(&folder, &mut *load(&folder, DType::F32, &device)?)?,
        );
        lora.save(&saved)?;
        let (theirs, mut python) = (
            saved.path().join("logits.safetensors"),
            Command::new(std::env::var_os("PEERS_PYTHON").expect("a Python that has PEFT")),
        );
        python.arg(fixture("../reference.py")).arg("adapt").args([&folder, saved.path(), &theirs]);
        assert!(python.status().unwrap().success());
        let error = error(&logits, &Reader::open(theirs)?.tensor("logits", &device)?)?;
        println!("{}: PEFT's logits are off by {error:.1e}", folder.display());
        assert!(error < 1e-4);
    }
    Ok(())
}
