//! What each recipe learns, and what `sample` makes of it.

use std::fs::{self, File};
use std::io::BufReader;

use gpu_train::formats::Audio;

use crate::command::{RECIPES, SYSTEM, Workspace};

const CPU: &str = "--device cpu --out run";

#[test]
fn every_recipe_starts_from_about_the_same_loss_in_bf16() {
    let workspace = Workspace::new();
    for recipe in RECIPES {
        let [single, half] = ["f32", "bf16"].map(|precision| {
            workspace
                .json(&format!("train {recipe} --device cpu --steps 2 --precision {precision}"))
        });
        let ratio = half["first_loss"].as_f64().unwrap() / single["first_loss"].as_f64().unwrap();
        assert!((ratio - 1.0).abs() < 0.02 && half["checksum"] != single["checksum"], "{recipe}");
    }
}

#[test]
fn text_is_sampled_from_its_checkpoint() {
    let workspace = Workspace::new();
    let flags = "--hidden 24 --batch 4 --length 16 --learning-rate 0.03 --sample-length 60";
    let trained = workspace.json(&format!("train text --data verse.txt {flags} {CPU}"));
    let sample = workspace.run("sample run --device cpu --count 60").output;
    assert_eq!(sample.strip_suffix('\n'), trained["sample"].as_str());
    workspace.run("sample run --device cpu --count 60 --out more.txt");
    assert_eq!(fs::read_to_string(workspace.path("more.txt")).unwrap(), trained["sample"]);
    workspace.run("sample run --out run/checkpoint.safetensors").assert_fails(2, "itself");
    workspace.run("sample run --device dry-run --out more.txt").assert_fails(2, "a dry run");
    assert_eq!(fs::read_to_string(workspace.path("more.txt")).unwrap(), trained["sample"]);
    workspace.run("sample bars").assert_fails(2, "checkpoint.safetensors: cannot read it");
}

#[test]
fn audio_learns_a_tone_and_carries_it_on() {
    let workspace = Workspace::new();
    let flags = "--decay-steps 300 --learning-rate 0.02";
    let report = workspace.json(&format!("train {} {flags} {CPU}", RECIPES[1]));
    assert!(report["held_out_loss"].as_f64() < report["table_loss"].as_f64(), "{report}");

    assert_eq!(workspace.run("sample run --device cpu --count 300 --temperature 0.01").status, 0);
    let sound = Audio::read(workspace.path("run/sample.wav"), None).unwrap();
    let samples = &sound.clips[0].samples;
    assert_eq!((sound.rate, samples.len()), (8000, 300));
    assert!(samples[200..223] == samples[223..246] && samples[200..].iter().any(|&x| x > 0.3));
}

#[test]
fn the_gan_comes_closer_to_the_data_and_draws_a_grid() {
    let workspace = Workspace::new();
    let mut brightness = [1, 250].into_iter().map(|steps| {
        let flags = format!("--steps {steps} --learning-rate 0.005 --resume");
        workspace.json(&format!("train {} {flags} {CPU}", RECIPES[2]));
        assert_eq!(workspace.run("sample run --device cpu --count 16").status, 0);
        let file = BufReader::new(File::open(workspace.path("run/sample.png")).unwrap());
        let mut png = png::Decoder::new(file).read_info().unwrap();
        let mut pixels = vec![0; png.output_buffer_size().unwrap()];
        let frame = png.next_frame(&mut pixels).unwrap();
        assert!(frame.width * frame.height >= 16 * 140);
        pixels.iter().map(|&pixel| f64::from(pixel)).sum::<f64>() / (16.0 * 140.0)
    });
    let (before, after) = (brightness.next().unwrap(), brightness.next().unwrap());
    assert!(after < before - 50.0, "from {before} to {after}, and the data is dark");
}

#[test]
fn classify_tells_rows_from_columns_with_or_without_test_files() {
    let workspace = Workspace::new();
    let train =
        format!("train {} --decay-steps 80 --learning-rate 0.01 --overwrite {CPU}", RECIPES[3]);
    assert_eq!(workspace.json(&train)["test_accuracy"], 1.0);
    workspace.run("sample run").assert_fails(2, "classifier");

    for kind in ["images-idx3", "labels-idx1"] {
        fs::remove_file(workspace.path(&format!("bars/t10k-{kind}-ubyte"))).unwrap();
    }
    let outcome = workspace.run(&format!("{train} --json"));
    assert_eq!(outcome.json()["test_accuracy"], 1.0);
    assert!(outcome.errors.contains("the last 10 are held out"), "{}", outcome.errors);
}

#[test]
fn classify_takes_tiny_images_if_batchnorm_gets_two_values() {
    let workspace = Workspace::new();
    fs::create_dir(workspace.path("tiny")).unwrap();
    let labels = [0, 0, 8, 1, 0, 0, 0, 4, 0, 1, 0, 1];
    fs::write(workspace.path("tiny/train-labels-idx1-ubyte"), labels).unwrap();
    let train = |width: u8, batch: usize| {
        let mut images = vec![0, 0, 8, 3, 0, 0, 0, 4, 0, 0, 0, 4, 0, 0, 0, width];
        images.extend(0..16 * width);
        fs::write(workspace.path("tiny/train-images-idx3-ubyte"), images).unwrap();
        workspace.run(&format!("train classify --data tiny --device cpu --steps 1 --batch {batch}"))
    };
    train(4, 1).assert_fails(2, "need a --batch of 2 or more");
    assert_eq!([train(4, 2).status, train(5, 1).status], [0, 0]);
}

#[test]
fn dynamics_recovers_a_sparse_system_by_default() {
    let workspace = Workspace::new();
    let report = workspace.json(&format!("train dynamics --data system.csv {CPU}"));
    let terms = report["terms"].as_array().unwrap();
    assert_eq!(terms.len(), SYSTEM.len(), "{}", report["sample"]);
    for (term, (state, factor, coefficient)) in terms.iter().zip(SYSTEM) {
        assert!(term["state"] == state && term["factor"] == factor, "{term}");
        assert!((term["coefficient"].as_f64().unwrap() / coefficient - 1.0).abs() < 0.01, "{term}");
    }
    assert!(report["held_out_loss"].as_f64().unwrap() < 1e-5);
    assert_eq!(workspace.run("sample run --device cpu").output.trim(), report["sample"]);

    fs::write(workspace.path("short.csv"), "u,p,x\n1,2,3\n4,5,6\n").unwrap();
    workspace.run("train dynamics --data short.csv").assert_fails(2, "needs 11 rows, and has 2");
}

#[test]
fn a_very_short_schedule_still_falls() {
    let workspace = Workspace::new();
    workspace.json(&format!("train {} --decay-steps 10 {CPU}", RECIPES[4]));
    let metrics = std::fs::read_to_string(workspace.path("run/metrics.jsonl")).unwrap();
    let last: serde_json::Value = serde_json::from_str(metrics.lines().nth(9).unwrap()).unwrap();
    assert!(last["rate_share"].as_f64().unwrap() < 0.1, "{last}");
}
