//! Published models through the command, against the libraries that they come from.

use std::fs;
use std::process::Command;

use gpu_nn::models::{LanguageModel, Llama, Lora, ResNet50};
use gpu_nn::{evaluate, safetensors};
use gpu_tensor::{DType, Device, Tensor};
use gpu_train::formats::{Photo, Tokenizer, find_model};
use gpu_train::{Checkpoint, Result, State};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::command::{Outcome, RECIPES, Workspace};
use crate::language::cached;

const PACKAGE: &str = env!("CARGO_MANIFEST_DIR");
const SMOL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

fn peer<T: DeserializeOwned>(workspace: &Workspace, arguments: &[&str]) -> T {
    let mut python =
        Command::new(std::env::var_os("PEERS_PYTHON").expect("the Python of .ci/install-peers"));
    python.arg(format!("{PACKAGE}/tests/training/peers.py")).args(arguments);
    let output = python.current_dir(workspace.path("")).env("HF_HUB_OFFLINE", "1").output();
    serde_json::from_value(Outcome::from(output.unwrap()).json()).unwrap()
}

#[test]
#[ignore = "needs .ci/check-published"]
fn the_readme_tunes_a_model_whose_export_gives_our_logits_under_peft() -> Result<()> {
    let (workspace, readme) =
        (Workspace::new(), include_str!("../../../README.md").replace("\\\n", ""));
    fs::create_dir_all(workspace.path("gpu-train/examples")).unwrap();
    let data = "examples/commands.jsonl";
    fs::copy(format!("{PACKAGE}/{data}"), workspace.path("gpu-train").join(data)).unwrap();
    let (_, job) = readme.split_once(&format!("hf download {SMOL}")).unwrap();
    let lines =
        job.split_once("```").unwrap().0.lines().filter(|line| line.starts_with("gpu-train "));
    let outputs = Vec::from_iter(lines.map(|line| {
        let (mut shell, program) = (Command::new("sh"), crate::command::program());
        shell.args(["-c", &line.replacen("gpu-train", "\"$0\"", 1)]).arg(program);
        let output = shell.current_dir(workspace.path("")).env("GPU_TRAIN_CACHE", "cache").output();
        let Outcome { status, output, errors } = output.unwrap().into();
        assert_eq!(status, 0, "{errors}");
        output
    }));
    let metrics = fs::read_to_string(workspace.path("run/metrics.jsonl")).unwrap();
    let held_out = metrics
        .lines()
        .filter_map(|it| serde_json::from_str::<Value>(it).unwrap()["held_out_loss"].as_f64());
    let held_out = Vec::from_iter(held_out);
    println!("held-out losses {held_out:?}, and {outputs:?}");
    assert!(held_out[held_out.len() - 1] < held_out[0] / 2.0);
    assert!(outputs.iter().any(|output| output.starts_with(r#"{"do": "light""#)));

    let (device, folder, question) = (Device::cpu().open()?, find_model(SMOL)?, "Wake me at 7:20.");
    let mut model = Llama::load(&folder, DType::F32, &device)?;
    let lora = Lora::builder(8).build(&mut model)?;
    Checkpoint::open(workspace.path("run"))?.restore(&State::new().module("lora", &lora))?;
    let prompt = Tokenizer::read(folder)?.encode_chat(&[("user", question)])?;
    let ours =
        model.forward(&Tensor::from_slice(&prompt, &[1, prompt.len()], &device)?)?.select(1, -1)?;
    assert_eq!(workspace.run("export run --out merged --merge").status, 0);
    for export in ["adapter", "merged"] {
        let theirs: Vec<f32> = peer(&workspace, &["logits", export, question]);
        let theirs = Tensor::from_slice(&theirs, ours.shape(), &device)?;
        let error: f32 = ((&ours - &theirs)?.norm(2, ..)? / theirs.norm(2, ..))?.item()?;
        println!("{export}: the logits are off by {error:.1e}");
        assert!(error < 1e-4);
    }
    Ok(())
}

#[test]
#[ignore = "needs .ci/check-published"]
fn our_tokens_are_those_of_transformers() {
    let workspace = Workspace::new();
    let scripts = "Hôtel  naïve’s 12345.\n\n\tЗдравствуй, мир! 今日は晴れです。你好,世界。 مرحبا بالعالم नमस्ते दुनिया 안녕하세요 👩‍🔬 e\u{301}\n";
    let prose = include_str!("../../../docs/architecture.md");
    fs::write(
        workspace.path("text.txt"),
        [scripts, prose, &"今日は晴れです。".repeat(4000)].concat().repeat(3),
    )
    .unwrap();
    let turns = [
        ("system", "Be brief."),
        ("user", scripts),
        ("assistant", " Да. "),
        ("user", "\n"),
        ("assistant", "\n🙂"),
    ];
    let turns = turns.map(|(role, content)| json!({"role": role, "content": content}));
    let tools = r#"[{"type": "function", "function": {"name": "a<é>", "description": "'", "parameters": {}}}]"#;
    let chats = format!(
        "{}\n{{\"tools\": {tools}, \"messages\": {}}}",
        json!({"messages": turns}),
        json!(turns[1..3])
    );
    fs::write(workspace.path("turns.jsonl"), chats).unwrap();

    // What larger models' templates use.
    let template = "{%- if tools %}{% for tool in tools %}{{ tool | tojson }}{{ tool | tojson(indent=2) }}{% endfor %}{% endif %}\n\
        {% set last = namespace(user=0) %}{% for m in messages[::-1] %}{% if m.role.startswith('u') %}\
        {% set last.user = messages | length - loop.index %}{% break %}{% endif %}{% endfor %}\n\
        {% for m in messages %}\n  {% generation %}{{ m['role'].title() + ':' }}{% if loop.index0 > last.user %}<think>{% endif %}\
        {{ m.content.split('</think>')[-1].lstrip('\\n') | trim }}{{ eos_token }}{% endgeneration %}\n{% endfor %}\
        {% if add_generation_prompt %}Assistant:{% endif %}";
    fs::create_dir(workspace.path("other")).unwrap();
    for name in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
        fs::copy(find_model(SMOL).unwrap().join(name), workspace.path("other").join(name)).unwrap();
    }
    fs::write(workspace.path("other/chat_template.jinja"), template).unwrap();

    for (model, data) in [
        ("openai-community/gpt2", "text.txt"),
        (SMOL, "text.txt"),
        (SMOL, "turns.jsonl"),
        ("other", "turns.jsonl"),
    ] {
        let ours = Vec::from_iter(cached(&workspace, model, data).into_iter().map(|word| word.0));
        let theirs: Vec<i64> = peer(&workspace, &["tokens", model, data]);
        let same = ours.iter().zip(&theirs).take_while(|(a, b)| a == b).count();
        assert!(ours == theirs, "{model} on {data}: {same} of {} are the same", theirs.len());
    }
}

#[test]
#[ignore = "needs .ci/check-published"]
fn resnet50_gives_the_classes_of_timm_on_real_photographs() -> Result<()> {
    let (workspace, device, name) =
        (Workspace::new(), Device::cpu().open()?, "timm/resnet50.a1_in1k");
    let files: Vec<String> = peer(&workspace, &["photographs"]);
    let arguments = Vec::from_iter(
        ["classes", "resnet50.a1_in1k"].into_iter().chain(files.iter().map(String::as_str)),
    );
    let model = ResNet50::new(1000, &device)?;
    safetensors::load(&model, find_model(name)?.join("model.safetensors"))?;
    let [mean, std] = [[0.485f32, 0.456, 0.406], [0.229, 0.224, 0.225]]
        .map(|it| Tensor::from_slice(&it, &[3], &device).unwrap());
    for (file, (class, share)) in files.iter().zip(peer::<Vec<(i64, f32)>>(&workspace, &arguments))
    {
        let pixels =
            Tensor::from_slice(&Photo::read(file)?.centre(224, 0.95), &[1, 224, 224, 3], &device)?;
        let input =
            (((pixels.to_dtype(DType::F32)? / 255.0)? - &mean)? / &std)?.permute(&[0, 3, 1, 2])?;
        let shares = evaluate(&model, || model.forward(&input))?.softmax(1)?;
        let (own_class, own_share) =
            (shares.argmax(1)?.item::<i64>()?, shares.max(..)?.item::<f32>()?);
        println!("class {own_class} at {own_share:.3}, and timm's {class} at {share:.3}");
        assert!(own_class == class && (own_share - share).abs() < 0.05, "{file}");
    }
    Ok(())
}

#[test]
#[ignore = "needs .ci/check-published"]
fn timm_loads_a_tuned_resnet_and_predicts_as_we_do() {
    let workspace = Workspace::new();
    let flags =
        "--model timm/resnet18.a1_in1k --size 48 --batch 8 --decay-steps 60 --out run --device cpu";
    assert_eq!(
        workspace.json(&format!("train classify --data photos {flags}"))["test_accuracy"],
        1.0
    );
    assert_eq!(workspace.run("export run --out tuned").status, 0);
    let files: Vec<String> = peer(&workspace, &["photographs"]);
    let names = ["classes", "local-dir:tuned"].into_iter().chain(files.iter().map(String::as_str));
    let theirs: Vec<(usize, f64)> = peer(&workspace, &Vec::from_iter(names));
    for (file, (class, share)) in files.iter().zip(theirs) {
        let ours = &workspace.json(&format!("predict run --data {file} --device cpu"))[0];
        let is_same_class = ours["class"] == ["=red", "green; leaf"][class];
        let share = if is_same_class { share } else { 1.0 - share };
        assert!((ours["probability"].as_f64().unwrap() - share).abs() < 0.05, "{ours}: {share}");
    }
}

#[test]
#[ignore = "needs .ci/check-published"]
fn tensorboard_reads_each_step_once_after_a_resume_from_an_earlier_one() {
    let workspace = Workspace::new();
    let train = |steps| {
        workspace.json(&format!(
            "train {} --device cpu --out run --resume --tensorboard --steps {steps}",
            RECIPES[4]
        ))
    };
    let first = train(130);
    fs::copy(workspace.path("run/checkpoint.safetensors"), workspace.path("earlier")).unwrap();
    train(150);
    fs::rename(workspace.path("earlier"), workspace.path("run/checkpoint.safetensors")).unwrap();
    let last = train(140);
    let scalars: Value = peer(&workspace, &["scalars", "run"]);
    let losses = [first, last].map(|result| result["losses"].as_array().unwrap().clone()).concat();
    let narrow = |value: &Value| value.as_f64().unwrap() as f32;
    let read = scalars["loss"]
        .as_array()
        .unwrap()
        .iter()
        .map(|point| (point[0].as_u64().unwrap(), narrow(&point[1])));
    assert_eq!(Vec::from_iter(read), Vec::from_iter((1..).zip(losses.iter().map(narrow))));
    assert_eq!(scalars["held_out_loss"][1][0], 140);
}
