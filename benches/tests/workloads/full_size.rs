//! The memory of the full-size workloads, which the dry run gives without a GPU.

use gpu_benches::Case;
use gpu_tensor::{ByteSize, Device, DeviceBuilder};

use crate::{MIB, assert_flat, measure};

fn within(mib: usize) -> DeviceBuilder {
    Device::dry_run().budget(ByteSize(mib * MIB))
}

#[test]
fn every_workload_is_flat_in_memory_and_leaks_nothing() {
    let switched =
        ["dynamics literal=1", "lstm literal=1", "wgan batchnorm=1", "resnet18 channels_last=1"];
    for case in Case::all().map(|case| case.to_string()).chain(switched.map(String::from)) {
        assert_flat(&case, &measure(&case, Device::dry_run(), 2));
    }
}

#[test]
fn with_no_budget_the_reserved_memory_stays_under_its_target() {
    // PyTorch reserves 1406, 2262, 1604 and 8964 MiB.
    for (case, mib) in [("lstm", 1100), ("lstm-seq", 1400), ("wgan", 1300), ("resnet18", 8964)] {
        let reserved = measure(case, Device::dry_run(), 1).peak_reserved_bytes;
        assert!(reserved <= mib * MIB, "{case}: {}", ByteSize(reserved));
    }
}

#[test]
fn recomputing_fits_budgets_far_below_the_usual_peak() {
    for (case, mib) in [
        ("lstm", 160),
        ("lstm literal=1", 160),
        ("lstm-seq", 700),
        ("conv", 1152),
        ("resnet18", 3584),
        // The first norm's input and its gradient, but not the ReLU's output too.
        ("resnet18", 2304),
    ] {
        assert!(measure(case, within(mib), 1).recomputed_ops > 0, "{case}");
    }
}

#[test]
fn with_room_to_spare_recomputation_costs_under_3_percent_of_the_peak() {
    for case in ["conv", "dynamics", "lstm", "lstm-seq", "wgan", "wgan batchnorm=1", "resnet18"] {
        let [on, off] = [true, false]
            .map(|on| measure(case, Device::dry_run().recompute(on), 1).peak_live_bytes);
        assert!(on * 100 < off * 103, "{case}: {on} against {off}");
    }
}

#[test]
fn dynamics_needs_little_more_than_its_parameters_state_and_data() {
    for case in ["dynamics", "dynamics literal=1"] {
        assert_flat(case, &measure(case, within(6144).recompute(false), 2));
    }
}

fn assert_every_order_has_one_peak(device: DeviceBuilder) -> usize {
    let device = device.budget(ByteSize(3072 * MIB)).recompute(false);
    let peaks: Vec<usize> = (0..24)
        .map(|mut index| {
            let mut left = vec!["64", "128", "256", "512"];
            let order = [4, 3, 2, 1].map(|choices| {
                let dilation = left.remove(index % choices);
                index /= choices;
                dilation
            });
            let case = format!("conv-sweep order={}", order.join(","));
            measure(&case, device.clone(), 1).peak_live_bytes
        })
        .collect();
    assert_eq!(peaks, [peaks[0]; 24]);
    peaks[0]
}

#[test]
fn the_conv_sweep_fits_in_all_24_orders_with_one_peak() {
    assert_every_order_has_one_peak(Device::dry_run());
}

#[test]
#[ignore = "needs a GPU"]
fn the_conv_sweep_fits_a_gpu_in_all_24_orders_with_the_peak_of_the_dry_run() {
    let [gpu, dry_run] = [Device::cuda(0), Device::dry_run()].map(assert_every_order_has_one_peak);
    assert_eq!(gpu, dry_run);
}

#[test]
fn a_hundred_tries_run_out_of_memory_at_one_depth_with_the_errors_kept() {
    for recompute in [false, true] {
        let report = measure("oom", within(8110).recompute(recompute), 100);
        assert_flat("oom", &report);
        let depths = report.depths.unwrap();
        assert!((20..100).contains(&depths[0]) && depths == [depths[0]; 100], "{depths:?}");
    }
}
