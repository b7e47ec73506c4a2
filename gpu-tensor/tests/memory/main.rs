//! The promises about memory: budgets, leaks, recovery, recomputation, fusion and updates.

mod accumulation;
mod autograd;
mod cards;
mod cost_model;
mod floor;
mod fusion;
mod leaks;
mod page_locked;
mod random_graphs;
mod random_programs;
mod recompute;
mod recovery;
mod replay;
mod spilling;
mod stand_in;
mod updates;

use gpu_tensor::{ByteSize, DType, Device, DeviceBuilder, Parameter, Result, Tensor, fused};
use proptest::test_runner::{Config as ProptestConfig, RngSeed};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

fn cpu() -> Device {
    Device::cpu().open().unwrap()
}

/// Opens a device with room for `bytes` beside its own workspace.
fn with_room(builder: DeviceBuilder, bytes: usize) -> Device {
    let device = builder.open().unwrap();
    device.set_budget(Some(ByteSize(device.memory().workspace + bytes))).unwrap();
    device
}

/// Live bytes, less the device's own.
fn live(device: &Device) -> usize {
    let memory = device.memory();
    memory.live - memory.workspace
}

/// The peak, less the device's own bytes.
fn peak(device: &Device) -> usize {
    let memory = device.memory();
    memory.peak_live - memory.workspace
}

/// Live bytes on the host, and their peak.
fn on_host(device: &Device) -> (usize, usize) {
    device.memory().host.map_or((0, 0), |host| (host.live, host.peak_live))
}

/// The bytes that have come up the link, and gone down.
fn crossed(device: &Device) -> [u64; 2] {
    let activity = device.activity();
    [activity.uploaded_bytes, activity.downloaded_bytes]
}

/// A real tensor of normal numbers.
#[track_caller]
fn randn(shape: &[usize], device: &Device) -> Tensor {
    Tensor::randn(shape, DType::F32, device).unwrap().detach().unwrap()
}

fn floats(values: &[f32], device: &Device) -> Tensor {
    Tensor::from_slice(values, &[values.len()], device).unwrap()
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

/// A square weight that keeps activations near 1.
fn weight(size: usize, device: &Device) -> Result<Parameter> {
    Parameter::new((Tensor::randn(&[size, size], DType::F32, device)? / (size as f64).sqrt())?)
}

fn recur(state: &Tensor, weight: &Parameter) -> Result<Tensor> {
    fused::linear(state, &weight.tensor(), None)?.tanh()
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(5),
        cases,
        failure_persistence: None,
        ..Default::default()
    }
}
