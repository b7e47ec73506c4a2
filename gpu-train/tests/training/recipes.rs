//! What each recipe learns, and what `sample` makes of it.

use std::fs::{self, File};
use std::io::BufReader;

use gpu_train::formats::Audio;

use crate::command::{RECIPES, SYSTEM, Workspace, noise};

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

    workspace.remove_test_images();
    let outcome = workspace.run(&format!("{train} --json"));
    assert_eq!(outcome.json()["test_accuracy"], 1.0);
    assert!(outcome.errors.contains("10 are held out, a tenth of each"), "{}", outcome.errors);
}

#[test]
fn classify_holds_out_images_of_every_class_when_they_are_sorted() {
    let workspace = Workspace::new();
    workspace.remove_test_images();
    // Ten classes of ten images, each class with a bright row of its own.
    let pixels = (0..100 * 140).map(|at| 255 * u8::from(at % 140 / 14 == at / 1400));
    let labels = (0..100).map(|at| at / 10);
    for (name, header, data) in
        [("images-idx3", 16, pixels.collect::<Vec<_>>()), ("labels-idx1", 8, labels.collect())]
    {
        let path = workspace.path(&format!("bars/train-{name}-ubyte"));
        fs::write(&path, [&fs::read(&path).unwrap()[..header], &data].concat()).unwrap();
    }
    let train = format!("train {} --shift 0 --learning-rate 0.01 --device cpu", RECIPES[3]);
    assert_eq!(workspace.json(&format!("{train} --decay-steps 100"))["test_accuracy"], 1.0);
    let errors = workspace.run(&format!("{train} --steps 1 --hold-out last")).errors;
    assert!(errors.contains("never trained on: {9}"), "{errors}");
}

#[test]
fn files_that_are_skipped_are_counted_and_named() {
    let workspace = Workspace::new();
    fs::create_dir(workspace.path("songs")).unwrap();
    fs::copy(workspace.path("tones.wav"), workspace.path("songs/tones.wav")).unwrap();
    let names: Vec<_> = (10..21).map(|index| format!("{index}.aiff")).collect();
    names.iter().for_each(|name| fs::write(workspace.path("songs").join(name), "fLaC").unwrap());
    let errors =
        |recipe: &str| workspace.run(&format!("train {recipe} --device cpu --steps 1")).errors;
    let audio = errors(&RECIPES[1].replace("tones.wav", "songs"));
    assert!(
        audio.contains(&format!("skipped 11 files, hidden or of another kind: {names:?}")),
        "{audio}"
    );

    fs::write(workspace.path("bars/val-images-idx3-ubyte"), "").unwrap();
    for images in [RECIPES[2], RECIPES[3]].map(errors) {
        assert!(images.contains("skipped 1 file,") && images.contains("val-images"), "{images}");
    }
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
fn dynamics_finds_a_system_whose_states_and_inputs_rest_far_from_zero() {
    let (workspace, mut noise) = (Workspace::new(), noise());
    let (mut table, mut heat, mut level) = ("u,p,heat,level\n".to_owned(), 293.0, 1000.0);
    for _ in 0..400 {
        let (u, p) = (2.0 * noise() - 1.0, 2.0 * noise() - 1.0);
        table += &format!("{},{},{heat},{level}\n", u + 50.0, p + 4.0);
        level += (0.3 - 0.2 * p) * (heat - 293.0) - 0.1 * (level - 1000.0);
        heat += 0.5 * u - 0.2 * (heat - 293.0);
    }
    fs::write(workspace.path("offset.csv"), table).unwrap();
    let report = workspace.json(&format!("train dynamics --data offset.csv {CPU}"));
    let (terms, printed) =
        (report["terms"].as_array().unwrap(), report["sample"].as_str().unwrap());
    let system = [
        ("heat", "heat", -0.2),
        ("heat", "u", 0.5),
        ("heat", "", 33.6),
        ("level", "heat", 1.1),
        ("level", "level", -0.1),
        ("level", "p*heat", -0.2),
        ("level", "p", 58.6),
        ("level", "", -222.3),
    ];
    assert_eq!(terms.len(), system.len(), "{printed}");
    for (term, (state, factor, coefficient)) in terms.iter().zip(system) {
        assert!(term["state"] == state && term["factor"] == factor, "{printed}");
        assert!(
            (term["coefficient"].as_f64().unwrap() / coefficient - 1.0).abs() < 0.01,
            "{printed}"
        );
    }
    // As printed, the large terms must still cancel where the system rests.
    for line in printed.lines() {
        let line = line.replace(" - ", " + -");
        let terms = line.split(" + ").skip(1).map(|term| {
            let factor = |word: &str| match word {
                "heat" => 293.0,
                "level" => 1000.0,
                "u" => 50.0,
                "p" => 4.0,
                number => number.parse::<f64>().unwrap(),
            };
            term.split([' ', '*']).map(factor).product::<f64>()
        });
        assert!(terms.sum::<f64>().abs() < 1e-3, "{line}");
    }
    assert_eq!(workspace.run("sample run --device cpu").output.trim(), printed);
}

#[test]
fn dynamics_tells_what_it_made_of_a_table() {
    let workspace = Workspace::new();
    let rows = (0..20).map(|row| format!("{},1,0,{},\n", 20 - row, 10_000_000 + row * row % 7));
    let table = format!("time_s,u,p,давление,note\n{}", rows.collect::<String>());
    fs::write(workspace.path("rig.csv"), encoding_rs::WINDOWS_1251.encode(&table).0).unwrap();
    let train = "train dynamics --data rig.csv --device cpu --steps 1";
    assert!(workspace.run(train).errors.contains("give its --encoding"));
    let errors = workspace.run(&format!("{train} --encoding cp1251")).errors;
    for told in
        [r#"left out: ["time_s", "note"]"#, "reversed", "\"давление\" changes by little more"]
    {
        assert!(errors.contains(told), "{errors}");
    }
}

#[test]
fn a_very_short_schedule_still_falls() {
    let workspace = Workspace::new();
    workspace.json(&format!("train {} --decay-steps 10 {CPU}", RECIPES[4]));
    let metrics = std::fs::read_to_string(workspace.path("run/metrics.jsonl")).unwrap();
    let last: serde_json::Value = serde_json::from_str(metrics.lines().nth(9).unwrap()).unwrap();
    assert!(last["rate_share"].as_f64().unwrap() < 0.1, "{last}");
}

#[test]
fn a_job_that_asks_for_cuda_never_takes_the_cpu_instead() {
    let train = "train text --data verse.txt --steps 1 --device cuda";
    Workspace::new().run_on_stand_in(86, train).assert_fails(1, "refused by the stand-in");
}
