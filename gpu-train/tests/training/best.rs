//! Keeping the best checkpoint, and stopping early.

use std::cell::Cell;
use std::path::Path;

use gpu_tensor::Device;
use gpu_train::{Checkpoint, Earlier, Error, Goal, Metrics, Result};

use crate::command::{RECIPES, Workspace};
use crate::trainer::{Job, unbroken};

/// After steps 2, 4, 6 and so on.
const SCORES: [f64; 8] = [f64::NAN, 3.0, 2.0, 5.0, 5.0, 4.0, 9.0, 9.0];

/// Fails in the validation after step `failing`. Returns the steps of the last checkpoint and of the best.
fn run(folder: &Path, earlier: Earlier, patience: usize, failing: usize) -> Result<[usize; 2]> {
    let path = |name| folder.join(name);
    let saved = Checkpoint::open(folder).map_or(0, |it| it.steps());
    let (mut job, done) = (Job::new(Device::cpu())?, Cell::new(saved));
    let validate = || match done.get() {
        step if step == failing => Err(Error::Usage("as if killed".into())),
        step => Ok(Metrics::from([("score".into(), SCORES[step / 2 - 1])])),
    };
    let trainer = job.trainer(16).folder(folder, earlier).save_every(1).validate(2, validate);
    let bits = job
        .run(trainer.keep_best("score", Goal::Highest).stop_early(patience), |index| {
            done.set(index + 1)
        })?;
    assert_eq!(bits, unbroken(done.get())?);
    Ok([Checkpoint::open(folder)?.steps(), Checkpoint::open(path("best.safetensors"))?.steps()])
}

#[test]
fn a_run_stops_where_it_would_have_however_it_is_broken() -> Result<()> {
    for failing in [4, 8, 10, 12] {
        let folder = tempfile::tempdir().unwrap();
        run(folder.path(), Earlier::Resume, 2, failing).unwrap_err();
        for _ in 0..2 {
            assert_eq!(run(folder.path(), Earlier::Resume, 2, 0)?, [12, 8], "{failing}");
        }
        assert_eq!(run(folder.path(), Earlier::Resume, 3, 0)?, [16, 14]);
        assert_eq!(run(folder.path(), Earlier::Overwrite, 2, 0)?, [12, 8]);
    }
    Ok(())
}

#[test]
fn what_cannot_be_followed_is_refused() -> Result<()> {
    let mut job = Job::new(Device::cpu())?;
    let metrics = || Ok(Metrics::from([("loss".into(), 1.0)]));
    for (trainer, cause) in [
        (job.trainer(2).keep_best("loss", Goal::Lowest), "needs a validation"),
        (job.trainer(2).validate(1, metrics).stop_early(1), "a best to keep"),
        (job.trainer(2).validate(1, metrics).keep_best("los", Goal::Lowest), "no \"los\""),
    ] {
        let message = job.run(trainer, drop).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    Ok(())
}

#[test]
fn the_command_stops_when_accuracy_no_longer_rises_and_its_best_can_be_used() {
    let workspace = Workspace::new();
    let flags = "--device cpu --out run --learning-rate 0.01 --validate-every 20 --patience 2";
    let result = workspace.json(&format!("train {} {flags}", RECIPES[3]));
    assert_eq!(result["steps"], result["best_step"].as_u64().unwrap() + 40);
    assert_eq!(result["best"], 1.0);
    let predictions =
        workspace.json("predict run/best.safetensors --data bars/t10k-images-idx3-ubyte");
    assert!((0..40).all(|index| predictions[index]["class"] == ["0", "1"][index % 2]));
}
