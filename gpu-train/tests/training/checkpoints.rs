//! The checkpoint format.

use std::fs;

use gpu_nn::{Linear, Module, Sgd, safetensors};
use gpu_tensor::{ByteSize, DType, Device, Generator, GeneratorState, Parameter, Tensor};
use gpu_train::{Checkpoint, Earlier, Loader, Result, Sampler, State};
use tempfile::NamedTempFile;

use crate::trainer::{Job, unbroken};

/// Written by the first release, from [`fixture_state`] after one step from the weights 1 and 2.
/// It is never to be written again.
const VERSION_1: &[u8] = include_bytes!("fixtures/version-1.safetensors");

fn file_of(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

fn values(parameter: &Parameter) -> Vec<f32> {
    parameter.tensor().to_vec().unwrap()
}

fn loader() -> Result<Loader<Vec<usize>>> {
    Loader::new(0..10, Sampler::batches_of(4).shuffle(9))
}

/// A model, its optimizer and a generator, all as new.
fn fixture_state(device: &Device) -> Result<(State, Linear, Sgd, Generator)> {
    let (model, noise) = (Linear::new(2, 1, device)?, Generator::new(0));
    let sgd = Sgd::builder(0.5).momentum(0.5).build(model.parameters())?;
    let state =
        State::new().module("model", &model).optimizer("sgd", &sgd).generator("noise", &noise);
    Ok((state, model, sgd, noise))
}

#[test]
fn version_1_is_read_for_good() -> Result<()> {
    let (device, file) = (Device::cpu().open()?, file_of(VERSION_1));
    let (checkpoint, (state, model, mut sgd, noise)) =
        (Checkpoint::open(&file)?, fixture_state(&device)?);
    checkpoint.restore(&state)?;
    assert_eq!(values(&model.weight), [0.5, 1.5]);
    assert_eq!(noise.state(), GeneratorState { seed: u64::MAX, draws: 7 });
    assert_eq!((checkpoint.steps(), checkpoint.metadata("note")), (4, Some("naïve")));
    assert_eq!(checkpoint.tensor("table", &device)?.to_vec::<i64>()?, [0, 1, 2]);

    let mut loader = loader()?;
    loader.seek(checkpoint.position());
    assert_eq!(loader.next_batch()?, [8, 3, 7, 4]);
    // A gradient of 1, and half the saved momentum of 1.
    sgd.step(model.forward(&Tensor::ones(&[1, 2], DType::F32, &device)?)?.sum(..)?.backward()?)?;
    assert_eq!(values(&model.weight), [-0.25, 0.75]);
    Ok(())
}

#[test]
fn any_changed_byte_or_cut_is_refused() {
    for index in 0..VERSION_1.len() {
        let mut changed = VERSION_1.to_vec();
        changed[index] ^= 1 << (index % 8);
        for bytes in [&changed, &VERSION_1[..index]] {
            assert_eq!(Checkpoint::open(file_of(bytes)).unwrap_err().exit_status(), 2);
        }
    }
}

#[test]
fn other_files_and_other_models_are_refused_and_nothing_changes() -> Result<()> {
    let (device, file) = (Device::cpu().open()?, file_of(VERSION_1));
    let (state, model, ..) = fixture_state(&device)?;
    let (checkpoint, before) = (Checkpoint::open(&file)?, values(&model.weight));
    for (state, cause) in [
        (state.clone().module("more", &Linear::new(1, 1, &device)?), "missing from the file"),
        (state.clone().generator("other", device.generator()), "no generator \"other\""),
        (State::new().module("model", &Linear::new(3, 1, &device)?), "of another shape"),
    ] {
        assert!(checkpoint.restore(&state).unwrap_err().to_string().contains(cause));
    }
    assert_eq!(values(&model.weight), before);
    checkpoint.restore(&State::new().module("model", &model))?;
    assert_eq!(values(&model.weight), [0.5, 1.5]);

    let refusal = || Checkpoint::open(&file).unwrap_err().to_string();
    safetensors::save(&model, &file).unwrap();
    assert!(refusal().contains("not a checkpoint"));
    safetensors::Writer::new().metadata("gpu-train.version", "2").save(&file).unwrap();
    assert!(refusal().contains("version \"2\""));
    Ok(())
}

/// After pytorch#7415.
#[test]
fn saving_and_resuming_take_no_more_memory_than_training() -> Result<()> {
    let mut job = Job::new(Device::cpu())?;
    job.run(job.trainer(7), drop)?;
    let peak = job.device.memory().peak_live;
    let only_just = Device::cpu().budget(ByteSize(peak)).recompute(false);

    let folder = tempfile::tempdir().unwrap();
    for steps in [3, 3, 4, 7] {
        let mut job = Job::new(only_just.clone())?;
        let is_idle = Checkpoint::open(&folder).is_ok_and(|saved| saved.steps() == steps);
        let before = job.device.activity().allocations;
        let resumed = job.run(job.trainer(steps).folder(folder.path(), Earlier::Resume), drop)?;
        assert_eq!(resumed, unbroken(steps)?);
        assert_eq!(job.device.activity().allocations == before, is_idle);
    }
    Ok(())
}
