//! Small versions, with real values.

use gpu_benches::Case;
use gpu_tensor::{ByteSize, Device, DeviceBuilder};

use crate::{assert_flat, measure};

pub const CONV: &str = "conv batch=2 dilation=8 length=600";
pub const LSTM: &str = "lstm length=40 batch=8 hidden=32";
const LITERAL_LSTM: &str = "lstm length=40 batch=8 hidden=32 literal=1";
pub const LSTM_SEQ: &str = "lstm-seq length=200 batch=8 hidden=16";
const BATCHNORM_WGAN: &str = "wgan batch=2 hidden=64 batchnorm=1";
const GRAPH: &str = "graph layers=12 nodes=64 width=16";
const EXPERTS: &str = "experts layers=8 batch=256 width=16";
const GRU: &str = "gru length=100 batch=16 hidden=8";
const DEPTHWISE: &str = "depthwise layers=3 batch=2 size=12";
const BILSTM: &str = "bilstm length=200 batch=8 hidden=8";
const RESIDUAL: &str = "residual layers=16 batch=256 width=16";
const LEAPFROG: &str = "leapfrog length=60 width=4096";
const TREE: &str = "tree leaves=24 batch=256 width=16";
const LORA: &str = "lora layers=4 heads=1 vocabulary=50 batch=2 length=48";

pub const ALL: [&str; 28] = [
    CONV,
    "conv-sweep batch=1 order=4,2 length=50",
    "dynamics n=20",
    "dynamics n=20 literal=1",
    "oom width=8",
    "wgan batch=2 hidden=64",
    BATCHNORM_WGAN,
    LSTM,
    LITERAL_LSTM,
    LSTM_SEQ,
    "resnet18 batch=2 size=16",
    "resnet18 batch=2 size=16 channels_last=1",
    GRAPH,
    "embedding entries=50 batch=4",
    EXPERTS,
    GRU,
    DEPTHWISE,
    BILSTM,
    "unet batch=1 size=16",
    RESIDUAL,
    LEAPFROG,
    TREE,
    LORA,
    "attention batch=1 length=40 heads=2 kv_heads=1 size=8",
    "gpt2 batch=2 length=24 layers=2 width=16 heads=2 inner=32 vocabulary=50",
    "llama-1b batch=2 length=24 layers=2 width=32 heads=16 inner=32 vocabulary=50",
    "llama-3b batch=1 length=16 layers=1 width=32 heads=8 inner=32 vocabulary=50",
    "llama-8b batch=2 length=24 layers=2 width=32 heads=8 inner=32 vocabulary=50 lora=2",
];

pub fn cpu() -> DeviceBuilder {
    Device::cpu().threads(1)
}

#[test]
fn every_workload_computes_finite_numbers_that_change_and_leaks_nothing() {
    let name = |case: &str| case.split(' ').next().unwrap().to_owned();
    for case in Case::all() {
        assert!(ALL.map(name).contains(&name(&case.to_string())), "no small {case}");
    }
    for case in ALL {
        let device = cpu().open().unwrap();
        let mut workload = Case::parse(case).unwrap().build(&device).unwrap();
        let before = gpu_train::checksum(workload.results()).unwrap();
        (0..workload.updates_per_step()).for_each(|_| workload.update().unwrap());
        for result in workload.results().iter().filter(|result| result.dtype().is_float()) {
            assert!(result.to_vec::<f32>().unwrap().iter().all(|x| x.is_finite()), "{case}");
        }
        let after = gpu_train::checksum(workload.results()).unwrap();
        assert!(after != before || workload.depths() == Some(&[100]), "{case}");
        drop(workload);
        assert_eq!(device.memory().live, 0, "{case}");
    }
}

#[test]
fn the_checksum_follows_the_seed_and_not_the_threads() {
    let checksum = |device| measure(LSTM, device, 1).checksum.unwrap();
    assert_eq!(checksum(cpu()), checksum(cpu().threads(3)));
    assert_ne!(checksum(cpu()), checksum(cpu().seed(1)));
}

/// Budgets that force eviction, as percentages of the usual peak.
const TIGHT: [(&str, usize); 13] = [
    (LSTM, 50),
    (LITERAL_LSTM, 50),
    (LSTM_SEQ, 70),
    (CONV, 85),
    (GRAPH, 40),
    (EXPERTS, 40),
    (GRU, 50),
    (DEPTHWISE, 85),
    (BILSTM, 50),
    (RESIDUAL, 40),
    (LEAPFROG, 30),
    (TREE, 30),
    (LORA, 75),
];

pub fn assert_tight_budgets_change_no_bit(device: DeviceBuilder, cases: &[(&str, usize)]) {
    let workspace = device.clone().open().unwrap().memory().workspace;
    for &(case, percent) in cases {
        let free = measure(case, device.clone(), 1);
        let budget = workspace + (free.peak_live_bytes - workspace) * percent / 100;
        let tight = measure(case, device.clone().budget(ByteSize(budget)), 1);
        assert!(free.evictions == 0 && tight.evictions > 0 && tight.recomputed_ops > 0, "{case}");
        assert_eq!(tight.checksum.unwrap(), free.checksum.unwrap(), "{case}");
    }
}

#[test]
fn a_tight_budget_evicts_and_keeps_the_checksum() {
    assert_tight_budgets_change_no_bit(cpu(), &TIGHT);
}

#[test]
#[ignore = "needs a GPU"]
fn a_tight_budget_on_a_gpu_evicts_and_keeps_the_checksum() {
    assert_tight_budgets_change_no_bit(Device::cuda(0), &TIGHT);
}

#[test]
fn fusion_changes_no_bit() {
    for case in [LSTM, LSTM_SEQ, CONV, "dynamics n=20", BATCHNORM_WGAN] {
        let [fused, stored] = [true, false].map(|fusion| measure(case, cpu().fusion(fusion), 1));
        assert_eq!(fused.checksum.unwrap(), stored.checksum.unwrap(), "{case}");
    }
}

#[test]
fn batchnorm_under_a_gradient_penalty_is_flat_in_memory() {
    assert_flat(BATCHNORM_WGAN, &measure(BATCHNORM_WGAN, cpu(), 10));
}

#[test]
fn running_out_of_real_memory_happens_at_the_same_depth_each_time() {
    let depths = measure("oom width=64", cpu().budget(ByteSize(400_000)), 5).depths.unwrap();
    assert!((1..100).contains(&depths[0]) && depths == [depths[0]; 5], "{depths:?}");
}
