//! `classify` on folders of photographs, with `predict` and `export`.

use std::fs;

use gpu_nn::safetensors::Reader;
use image::{Rgb, RgbImage};
use serde_json::{Value, json};

use crate::command::{RECIPES, Workspace, noise};

/// Reddish and greenish images, of many sizes and both kinds.
pub fn prepare(workspace: &Workspace) {
    let mut noise = noise();
    for (channel, class) in ["=red", "green; leaf"].into_iter().enumerate() {
        fs::create_dir_all(workspace.path("photos").join(class)).unwrap();
        for index in 0..12 {
            let pixel = |_, _| {
                Rgb([0, 1, 2].map(|at| (100.0 * noise()) as u8 + 150 * u8::from(at == channel)))
            };
            let name = format!("photos/{class}/{index}.{}", ["jpg", "png"][index as usize % 2]);
            RgbImage::from_fn(10 + index, 30 - index, pixel).save(workspace.path(&name)).unwrap();
        }
    }
}

#[test]
fn it_learns_from_folders_and_its_predictions_stay_text_in_a_spreadsheet() {
    let workspace = Workspace::new();
    fs::write(workspace.path("photos/notes.txt"), "").unwrap();
    fs::copy(workspace.path("photos/=red/0.jpg"), workspace.path("photos/loose.jpg")).unwrap();
    let trained = workspace
        .run(&format!("train {} --decay-steps 60 --out run --device cpu --json", RECIPES[6]));
    assert_eq!(trained.json()["test_accuracy"], 1.0);
    assert!(
        ["notes.txt", "loose.jpg", "24 images in 2 classes"]
            .iter()
            .all(|it| trained.errors.contains(it))
    );

    fs::rename(workspace.path("photos/=red"), workspace.path("=red")).unwrap();
    let table = workspace.run("predict run --device cpu --data =red").output;
    assert!(
        table.starts_with("\"image\",\"class\",\"probability\"\n\"./=red/0.jpg\",\"'=red\","),
        "{table}"
    );
    let rows = workspace.json("predict run --device cpu --data photos --batch 5");
    assert_eq!(
        (&rows[0]["image"], &rows[0]["class"]),
        (&json!("photos/loose.jpg"), &json!("=red"))
    );
    assert!((1..13).all(|at| rows[at]["class"] == "green; leaf"));

    assert_eq!(workspace.run("export run --out model").status, 0);
    let config: Value =
        serde_json::from_slice(&fs::read(workspace.path("model/config.json")).unwrap()).unwrap();
    assert_eq!(
        (&config["scaling"]["input_size"], &config["classes"][0]),
        (&json!([3, 12, 12]), &json!("=red"))
    );
    let weights = Reader::open(workspace.path("model/model.safetensors")).unwrap();
    assert!(
        weights.names().all(|name| config["shapes"][name] == json!(weights.shape(name).unwrap()))
    );
    workspace.run("export run --out model").assert_fails(2, "not empty");
}

#[test]
fn folders_called_train_and_val_are_taken_as_such() {
    let workspace = Workspace::new();
    fs::create_dir_all(workspace.path("set/val/=red")).unwrap();
    fs::copy(workspace.path("photos/=red/0.jpg"), workspace.path("set/val/=red/a.jpg")).unwrap();
    fs::rename(workspace.path("photos"), workspace.path("set/train")).unwrap();
    let train = || workspace.run("train classify --data set --device dry-run --steps 1");
    assert!(train().errors.contains("24 images in 2 classes, 1 to test"));
    fs::rename(workspace.path("set/val/=red"), workspace.path("set/val/blue")).unwrap();
    train().assert_fails(2, "no class \"blue\"");
    workspace
        .run("train classify --data set/val/blue")
        .assert_fails(2, "a folder of images for each");
}

#[test]
fn a_damaged_image_is_named_and_once_it_is_mended_the_run_carries_on() {
    let (workspace, train) =
        (Workspace::new(), format!("train {} --device cpu --steps 6", RECIPES[6]));
    let (path, whole) = (workspace.path("photos/=red/5.png"), workspace.json(&train));
    let (mut bytes, train) = (fs::read(&path).unwrap(), format!("{train} --out run --resume"));
    fs::write(&path, &bytes[..100]).unwrap();
    workspace.run(&train).assert_fails(2, "5.png: it is cut short");
    assert!(!workspace.path("run").exists());

    bytes[100] ^= 1;
    fs::write(&path, &bytes).unwrap();
    workspace.run(&train).assert_fails(2, "5.png: it is damaged");
    assert!(workspace.path("run/checkpoint.safetensors").exists());
    bytes[100] ^= 1;
    fs::write(&path, &bytes).unwrap();
    assert_eq!(workspace.json(&train)["checksum"], whole["checksum"]);
}

#[test]
fn folders_for_training_and_testing_are_not_taken_for_classes() {
    let workspace = Workspace::new();
    fs::create_dir_all(workspace.path("split/Testing/=red")).unwrap();
    fs::copy(workspace.path("photos/=red/0.jpg"), workspace.path("split/Testing/=red/0.jpg"))
        .unwrap();
    fs::rename(workspace.path("photos"), workspace.path("split/Train")).unwrap();
    let errors = workspace.run("train classify --data split --device dry-run --steps 1").errors;
    assert!(
        errors.contains(r#"classes: ["=red", "green; leaf"]"#) && errors.contains("1 to test"),
        "{errors}"
    );
}
