use std::fs;

use gpu_nn::safetensors::{self, Result};
use gpu_tensor::DType;
use serde_json::{Map, Value};
use tempfile::TempDir;

use crate::{assert_matches_transformers, cpu, fixture, load};

/// A copy of a fixture, with some settings of one file replaced.
pub fn edited(name: &str, file: &str, settings: &str) -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    for entry in
        fs::read_dir(fixture(name)).unwrap().flatten().filter(|entry| entry.path().is_file())
    {
        fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    let parse = |json: &str| serde_json::from_str::<Map<String, Value>>(json).unwrap();
    let mut all = parse(&fs::read_to_string(copy.path().join(file)).unwrap());
    all.extend(parse(settings));
    fs::write(copy.path().join(file), Value::from(all).to_string()).unwrap();
    copy
}

#[track_caller]
fn assert_refused(folder: &TempDir, message: &str) {
    let device = cpu();
    let error = load(folder.path(), DType::F32, &device).err().expect("it loaded").to_string();
    assert!(error.contains(message), "{error}");
    assert_eq!(device.memory().live, device.memory().workspace);
}

#[test]
fn a_setting_that_is_wrong_or_not_implemented_is_refused_by_name() {
    for (name, settings, message) in [
        (
            "gpt2",
            r#"{"activation_function": "relu"}"#,
            r#"activation_function = "relu" is not implemented"#,
        ),
        (
            "gpt2",
            r#"{"scale_attn_by_inverse_layer_idx": true}"#,
            "scale_attn_by_inverse_layer_idx = true",
        ),
        ("gpt2", r#"{"n_head": 3}"#, "3 heads do not divide"),
        ("gpt2", r#"{"n_layer": 1}"#, "has no place in the model"),
        ("gpt2", r#"{"n_layer": 16000000}"#, r#""transformer.h.2.attn.c_attn.weight" is missing"#),
        ("qwen2", r#"{"model_type": "mixtral"}"#, r#"model_type = "mixtral""#),
        ("qwen2", r#"{"use_sliding_window": true}"#, "use_sliding_window = true"),
        ("qwen2", r#"{"quantization_config": {"bits": 4}}"#, "quantization_config"),
        ("qwen2", r#"{"tie_word_embeddings": false}"#, r#""lm_head.weight" is missing"#),
        ("qwen3", r#"{"rope_scaling": {"type": "yarn", "factor": 4}}"#, r#"type = "yarn""#),
        (
            "qwen3",
            r#"{"layer_types": ["sliding_attention"]}"#,
            r#""sliding_attention" in layer_types"#,
        ),
        ("llama3", r#"{"sliding_window": 4}"#, "sliding_window = 4"),
        ("llama3", r#"{"is_causal": false}"#, "is_causal = false"),
        ("llama3", r#"{"eos_token_id": "2"}"#, "eos_token_id must be a token"),
        ("qwen3", r#"{"hidden_size": -1}"#, "hidden_size must be a whole number"),
        ("qwen3", r#"{"vocab_size": 41}"#, "is [40, 16], but the config needs [41, 16]"),
    ] {
        assert_refused(&edited(name, "config.json", settings), message);
    }
}

#[test]
fn a_missing_or_stray_shard_is_named() {
    let folder = edited("llama3", "config.json", "{}");
    let is_shard =
        |entry: &fs::DirEntry| entry.file_name().to_string_lossy().starts_with("model-00002");
    fs::remove_file(fs::read_dir(&folder).unwrap().flatten().find(is_shard).unwrap().path())
        .unwrap();
    assert_refused(&folder, "model-00002");
    fs::remove_file(folder.path().join("model.safetensors.index.json")).unwrap();
    assert_refused(&folder, "it has neither model.safetensors nor");
    let outside =
        edited("llama3", "model.safetensors.index.json", r#"{"weight_map": {"a": "../b"}}"#);
    assert_refused(&outside, "not mapped to a file in this folder");
}

#[test]
fn the_rotation_can_be_given_as_transformers_4_wrote_it() -> Result<()> {
    let settings = r#"{"rope_parameters": null, "rope_theta": 100, "rope_scaling": {"rope_type": "llama3", "factor": 8,
        "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}}"#;
    assert_matches_transformers(edited("llama3", "config.json", settings).path(), &cpu(), 1e-4)
}

#[test]
fn a_saved_model_loads_again_with_no_second_copy_and_no_random_draw() -> Result<()> {
    for name in ["gpt2", "qwen3"] {
        let (folder, device) = (edited(name, "config.json", "{}"), cpu());
        let before = device.generator().state();
        let model = load(folder.path(), DType::F32, &device)?;
        assert_eq!(
            (device.memory().peak_live, device.generator().state()),
            (device.memory().live, before)
        );
        safetensors::save(&*model, folder.path().join("model.safetensors"))?;
        assert_matches_transformers(folder.path(), &device, 1e-4)?;
    }
    Ok(())
}

#[test]
fn settings_are_weighed_as_transformers_does() -> Result<()> {
    for (name, settings) in
        [("qwen3", r#"{"tie_word_embeddings": true}"#), ("llama3", r#"{"rope_scaling": {}}"#)]
    {
        assert_matches_transformers(edited(name, "config.json", settings).path(), &cpu(), 1e-4)?;
    }
    Ok(())
}

#[test]
fn generation_stops_at_the_folders_end_token_and_at_nan() -> Result<()> {
    let (folder, device) = (edited("qwen3", "config.json", "{}"), cpu());
    let [prompt, greedy] = ["prompt", "greedy"].map(|name| {
        crate::reference(folder.path(), name, &device).unwrap().to_vec::<i64>().unwrap()
    });
    fs::write(
        folder.path().join("generation_config.json"),
        format!(r#"{{"eos_token_id": [{}]}}"#, greedy[0]),
    )
    .unwrap();
    let model = load(folder.path(), DType::F32, &device)?;
    let generate = || {
        model.generate(&prompt, gpu_nn::models::Sampling::new(9))?.collect::<Result<Vec<_>, _>>()
    };
    assert_eq!(generate()?, greedy[..1]);
    let weight = &model.parameters()[1];
    weight.assign(weight.tensor().full_like(f64::NAN)?)?;
    assert!(generate().unwrap_err().to_string().contains("logits hold NaN"));
    Ok(())
}
