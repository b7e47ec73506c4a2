//! `language`, on a tiny Llama whose tokens are characters.

use std::fs;

use gpu_nn::models::{Config, LanguageModel, Llama, Lora};
use gpu_nn::safetensors::{self, Reader};
use gpu_tensor::{DType, Device, Tensor};
use gpu_train::formats::Tokenizer;
use serde_json::json;

use crate::command::{RECIPES, Workspace};

const CONFIG: &str = r#"{"model_type": "llama", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 2, "vocab_size": 34, "max_position_embeddings": 256, "eos_token_id": 2, "initializer_range": 0.2}"#;

fn chat(question: &str, answer: &str) -> String {
    json!({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}).to_string()
}

fn save_model(workspace: &Workspace, seed: u64) {
    let model = Llama::new(
        &Config::parse(CONFIG).unwrap(),
        DType::F32,
        &Device::cpu().threads(1).seed(seed).open().unwrap(),
    );
    safetensors::save(&model.unwrap(), workspace.path("llama/model.safetensors")).unwrap();
}

pub fn prepare(workspace: &Workspace) {
    fs::create_dir(workspace.path("llama")).unwrap();
    save_model(workspace, 0);
    let chats = (0..300).map(|index| chat(&"hello there"[..1 + index % 11], "yes.") + "\n");
    for (name, contents) in [
        ("llama/config.json", CONFIG),
        ("llama/tokenizer.json", include_str!("fixtures/tokenizer/tokenizer.json")),
        ("llama/tokenizer_config.json", include_str!("fixtures/tokenizer/tokenizer_config.json")),
        ("chats.jsonl", &String::from_iter(chats)),
    ] {
        fs::write(workspace.path(name), contents).unwrap();
    }
}

/// The tokens that the command makes of `data`, and for each whether it is a target.
pub fn cached(workspace: &Workspace, model: &str, data: &str) -> Vec<(i64, bool)> {
    let _ = fs::remove_dir_all(workspace.path("cache"));
    workspace
        .json(&format!("train language --model {model} --data {data} --device dry-run --steps 1"));
    let file = fs::read_dir(workspace.path("cache")).unwrap().next().unwrap().unwrap().path();
    let bytes = fs::read(file).unwrap();
    let words =
        bytes[..bytes.len() - 16].as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
    words.map(|word| (i64::from(word << 2 >> 2), word >> 30 == 0)).collect()
}

#[test]
fn adapters_learn_to_answer_and_are_all_that_is_saved() {
    let workspace = Workspace::new();
    let result =
        workspace.json(&format!("train {} --device cpu --out run --decay-steps 120", RECIPES[5]));
    assert!(
        result["held_out_loss"].as_f64().unwrap() < result["first_loss"].as_f64().unwrap() / 10.0,
        "{result}"
    );
    let saved = Reader::open(workspace.path("run/checkpoint.safetensors")).unwrap();
    assert!(saved.names().all(|name| name.starts_with("lora.") || name.starts_with("adam.")));

    fs::rename(workspace.path("llama"), workspace.path("my 100% model")).unwrap();
    let sample = |model: &[&str]| {
        workspace.command("sample run --prompt hel --temperature 0").args(model).output().unwrap()
    };
    assert_eq!(sample(&["--model", "my 100% model"]).stdout, b"yes.\n");
    assert!(String::from_utf8(sample(&[]).stderr).unwrap().contains("hf download llama"));
    fs::rename(workspace.path("my 100% model"), workspace.path("llama")).unwrap();

    for flags in ["adapter", "merged --merge"] {
        assert_eq!(workspace.run(&format!("export run --out {flags}")).status, 0);
    }
    let device = Device::cpu().open().unwrap();
    let [mut adapted, merged] = ["llama", "merged"]
        .map(|name| Llama::load(workspace.path(name), DType::F32, &device).unwrap());
    Lora::load(workspace.path("adapter"), &mut adapted).unwrap();
    let prompt =
        Tokenizer::read(workspace.path("merged")).unwrap().encode_chat(&[("user", "hel")]).unwrap();
    let prompt = Tensor::from_slice(&prompt, &[1, prompt.len()], &device).unwrap();
    let difference = adapted.forward(&prompt).unwrap() - merged.forward(&prompt);
    assert!(difference.unwrap().abs().unwrap().max(..).unwrap().item::<f32>().unwrap() < 1e-3);

    save_model(&workspace, 1);
    for command in ["sample run --prompt a", "train language --data chats.jsonl --out run --resume"]
    {
        workspace.run(command).assert_fails(2, "not those that the run started from");
    }
}

#[test]
fn a_whole_model_is_tuned_on_text_from_a_folder_with_any_name_and_carries_a_prompt_on() {
    let workspace = Workspace::new();
    fs::write(workspace.path("loop.txt"), "abc def. ".repeat(300)).unwrap();
    fs::rename(workspace.path("llama"), workspace.path("a %20 b")).unwrap();
    let train = "train language --data loop.txt --length 20 --device cpu --out run --resume --learning-rate 0.01";
    assert!(
        workspace
            .command(train)
            .args(["--steps", "30", "--model", "a %20 b"])
            .output()
            .unwrap()
            .status
            .success()
    );
    workspace.json(&format!("{train} --steps 80"));
    assert_eq!(
        workspace.run("sample run --prompt abc --count 8 --temperature 0").output,
        " def. abc\n"
    );
    assert_eq!(workspace.run("export run --out tuned").status, 0);
    let again = workspace
        .json("train language --model tuned --data loop.txt --length 20 --device cpu --steps 1");
    assert!(again["first_loss"].as_f64().unwrap() < 0.5, "{again}");
}

#[test]
fn only_answers_are_taught_and_long_text_is_tokenised_as_if_whole() {
    let (workspace, long) = (Workspace::new(), "a cab\n\nand  a bad é. ".repeat(9000));
    let tokenizer = Tokenizer::read(workspace.path("llama")).unwrap();
    let tokens_of = |name: &str, contents: &[u8]| {
        fs::write(workspace.path(name), contents).unwrap();
        cached(&workspace, "llama", name)
    };
    let whole = [tokenizer.encode(&long).unwrap(), vec![2]].concat();
    let windows = Vec::from_iter(
        format!("\u{feff}{long}").replace('\n', "\r\n").encode_utf16().flat_map(u16::to_le_bytes),
    );
    let line = format!("\u{feff}\r\n{}\r\n", json!({"id": 1, "text": long}));
    for (name, bytes) in
        [("a.txt", long.as_bytes()), ("b.txt", &windows), ("c.jsonl", line.as_bytes())]
    {
        assert!(
            tokens_of(name, bytes).into_iter().map(|(token, _)| token).eq(whole.clone()),
            "{name}"
        );
    }

    let turns = [("user", "one"), ("assistant", " two"), ("user", "three"), ("assistant", "four")];
    let turns = turns.map(|(role, content)| json!({"role": role, "content": content}));
    let lines = [
        json!({"messages": turns}),
        json!({"prompt": "five", "completion": " six"}),
        json!({"prompt": turns[..3], "completion": turns[3..]}),
        json!({"messages": [turns[0], {"role": "assistant", "content": "no", "weight": 0}, turns[2],
            {"role": "assistant", "content": [{"type": "text", "text": "seven"}]}]}),
    ];
    let words = tokens_of("d.jsonl", lines.map(|line| line.to_string()).join("\n").as_bytes());
    let taught = Vec::from_iter(words.iter().filter(|word| word.1).map(|word| word.0));
    let answers = taught.split(|&token| token == 2).map(|answer| tokenizer.decode(answer).unwrap());
    assert_eq!(Vec::from_iter(answers), ["two", "four", " six", "four", "seven", ""]);
}

#[test]
fn a_loss_is_the_same_however_samples_are_packed_and_a_long_one_breaks_nothing() {
    let workspace = Workspace::new();
    fs::write(workspace.path("same.jsonl"), (chat("hello", "yes.") + "\n").repeat(200)).unwrap();
    let train = |data: &str, length: usize| {
        workspace.run(&format!("train language --model llama --data {data} --length {length} --steps 1 --device cpu --json"))
    };
    let [alone, packed] =
        [20, 200].map(|length| train("same.jsonl", length).json()["first_loss"].as_f64().unwrap());
    assert!((alone - packed).abs() < 1e-5, "{alone} and {packed}");

    fs::write(
        workspace.path("long.jsonl"),
        [chat(&"ab ".repeat(300), "no."), chat("a", "b"), chat("b", "c")].join("\n"),
    )
    .unwrap();
    let outcome = train("long.jsonl", 20);
    assert!(outcome.json()["held_out_loss"].is_f64());
    assert!(
        ["1 samples are longer", "in 2 rows"].iter().all(|it| outcome.errors.contains(it)),
        "{}",
        outcome.errors
    );
}

#[test]
fn a_bad_line_is_named_before_training_and_a_damaged_cache_is_made_again() {
    let workspace = Workspace::new();
    let train = |flags: &str| {
        workspace.run(&format!("train language --device cpu --steps 1 --json {flags}"))
    };
    for (line, cause) in [
        (&br#"{"text": "a"#[..], "EOF while parsing a string at column 11"),
        (br#"[{"text": "a"}]"#, "it is not a JSON object"),
        (br#"{"instruction": "a"}"#, "it needs `text`"),
        (br#"{"messages": [{"from": "human"}]}"#, "message 1 needs a `role`"),
        (br#"{"messages": [{"role": "user", "content": "a"}]}"#, "it has no answer"),
        (
            br#"{"messages": [{"role": "cook", "content": "a"}]}"#,
            "the model's chat template failed",
        ),
        (br#"{"tools": "[]", "messages": []}"#, "invalid type: string"),
        (
            br#"{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls": [1]}]}"#,
            "the model's chat template leaves out the `tool_calls` of message 2",
        ),
        (b"{\"text\": \"caf\xe9\"}", "it is not UTF-8"),
    ] {
        fs::write(workspace.path("bad.jsonl"), [b"{\"text\": \"a b c\"}\n\n", line].concat())
            .unwrap();
        train("--model llama --data bad.jsonl")
            .assert_fails(2, &format!("bad.jsonl: line 3: {cause}"));
    }
    train("--model llama --data bad.jsonl --encoding latin1").json();
    for wrong in ["utf-8", "shift_jis"] {
        train(&format!("--model llama --data bad.jsonl --encoding {wrong}"))
            .assert_fails(2, "line 3");
    }
    fs::copy(workspace.path("chats.jsonl"), workspace.path("chats.txt")).unwrap();
    train("--model llama --data chats.txt").assert_fails(2, "must end in .jsonl");
    train("--model llama --data chats.jsonl --length 257").assert_fails(2, "256 positions");
    train("--model some/one --data chats.jsonl").assert_fails(2, "`hf download some/one`");
    train("--data chats.jsonl").assert_fails(2, "needs a --model");

    let checksum = || train("--model llama --data chats.jsonl").json()["checksum"].take();
    let before = checksum();
    for file in fs::read_dir(workspace.path("cache")).unwrap().map(|entry| entry.unwrap().path()) {
        fs::write(&file, &fs::read(&file).unwrap()[4..]).unwrap();
    }
    assert_eq!(checksum(), before);
}

#[test]
fn a_plan_needs_only_the_config_and_its_flags_train() {
    let workspace = Workspace::new();
    fs::create_dir(workspace.path("outline")).unwrap();
    fs::write(workspace.path("outline/config.json"), CONFIG).unwrap();
    let job = "--device cpu --length 64 --batch 8";
    let free =
        workspace.json(&format!("train language --model llama --data chats.jsonl {job} --steps 8"));
    for (budget, remedy) in [
        ("8MiB", "--batch 8 --budget 8.0MiB"),
        ("600KiB", "--accumulate"),
        ("300KiB", "--host-budget"),
    ] {
        let plan =
            workspace.json(&format!("plan language --model outline {job} --budget {budget}"));
        let flags = plan["flags"].as_str().unwrap();
        assert!(flags.contains(remedy), "{flags}");
        let train = format!(
            "train language --model llama --data chats.jsonl --device cpu --length 64 --steps 8 {flags}"
        );
        let loss = |result: &serde_json::Value| result["final_loss"].as_f64().unwrap();
        assert!((loss(&workspace.json(&train)) - loss(&free)).abs() < 1e-3, "{flags}");
    }
}
