//! The promises, on the reference workloads: small ones on the CPU, full-size ones on the dry run.

mod bf16;
mod fitting;
mod full_size;
mod program;
mod recovery;
mod shapes;
mod small;

use gpu_benches::{Case, Report};
use gpu_tensor::DeviceBuilder;

const MIB: usize = 1 << 20;

/// Runs a case, and checks what must hold of every run.
#[track_caller]
fn measure(case: &str, device: DeviceBuilder, steps: usize) -> Report {
    let device = device.open().unwrap();
    let report = match Case::parse(case).and_then(|case| case.measure(&device, steps)) {
        Ok(report) => report,
        Err(error) => panic!("{case}: {error}"),
    };
    assert_eq!(report.leaked_bytes, 0, "{case}");
    assert!(report.peak_live_bytes <= device.memory().limit, "{case}");
    report
}

#[track_caller]
fn assert_flat(case: &str, report: &Report) {
    let live = &report.live_bytes_by_step;
    assert!(live.iter().all(|bytes| *bytes == live[0]), "{case}: {live:?}");
}
