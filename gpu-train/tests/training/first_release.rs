//! Runs that the first release saved. Each fixture is its checkpoint after 3 steps, and holds its
//! flags. They are never to be written again.

use std::fs;

use crate::command::Workspace;

/// The recipe and its data, the checkpoint, and the next losses that the first release gave.
const RUNS: [(&str, &[u8], [f64; 5]); 5] = [
    (
        "text --data few.txt",
        include_bytes!("fixtures/version-1-text.safetensors"),
        [1.2828472, 1.2976878, 1.3603522, 1.2654817, 1.2579513],
    ),
    (
        "audio --data sounds",
        include_bytes!("fixtures/version-1-audio.safetensors"),
        [5.7827501, 5.0971403, 4.8561163, 4.3279414, 3.8611898],
    ),
    (
        "gan --data bars",
        include_bytes!("fixtures/version-1-gan.safetensors"),
        [9.8867331, 9.9257870, 9.8212690, 9.8540545, 9.8191595],
    ),
    (
        "classify --data bars",
        include_bytes!("fixtures/version-1-classify.safetensors"),
        [0.5407138, 0.5315241, 0.4578616, 0.3681386, 0.2915263],
    ),
    (
        "dynamics --data system.csv",
        include_bytes!("fixtures/version-1-dynamics.safetensors"),
        [0.8065326, 0.7126624, 0.5481472, 0.5668752, 0.5837718],
    ),
];

#[test]
fn every_recipe_of_the_first_release_resumes_with_the_losses_that_it_would_have_had() {
    let workspace = Workspace::new();
    fs::write(workspace.path("few.txt"), "abba cab ".repeat(30)).unwrap();
    workspace.remove_test_images();
    // That release passed over such a file.
    fs::create_dir(workspace.path("sounds")).unwrap();
    fs::rename(workspace.path("tones.wav"), workspace.path("sounds/tones.wav")).unwrap();
    fs::write(workspace.path("sounds/tones.mp3"), "not read").unwrap();
    for (index, (recipe, checkpoint, expected)) in RUNS.into_iter().enumerate() {
        fs::create_dir(workspace.path(&index.to_string())).unwrap();
        fs::write(workspace.path(&format!("{index}/checkpoint.safetensors")), checkpoint).unwrap();
        let sample = workspace.run(&format!("sample {index} --device cpu --count 4"));
        assert!(sample.status == 0 || sample.errors.contains("a classifier"), "{}", sample.errors);
        assert_eq!(workspace.run(&format!("export {index} --out export-{index}")).status, 0);
        let predict = format!("predict {index} --device cpu --data bars/train-images-idx3-ubyte");
        assert_eq!(
            workspace.run(&predict).output.lines().count(),
            if index == 3 { 101 } else { 0 }
        );

        // Twice, since what this release saves must still be that run.
        let losses = [5, 8].map(|steps| {
            let train =
                format!("train {recipe} --device cpu --out {index} --resume --steps {steps}");
            serde_json::from_value::<Vec<f64>>(workspace.json(&train)["losses"].take()).unwrap()
        });
        let losses = losses.concat();
        // Processors differ in how their matrix products round.
        let is_close = losses.iter().zip(expected).all(|(loss, then)| (loss - then).abs() < 1e-4);
        assert!(losses.len() == 5 && is_close, "{recipe}: {losses:?}");
    }
}
