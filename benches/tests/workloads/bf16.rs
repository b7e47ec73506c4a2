//! The promises in mixed precision, with the same models.

use gpu_benches::Case;
use gpu_tensor::{Device, DeviceBuilder, Precision};

use crate::small::{ALL, CONV, LSTM, LSTM_SEQ, assert_tight_budgets_change_no_bit, cpu};
use crate::{MIB, assert_flat, measure};

fn mixed(device: DeviceBuilder) -> DeviceBuilder {
    device.precision(Precision::Bf16)
}

fn peak(case: &str, device: DeviceBuilder) -> usize {
    measure(case, device, 1).peak_live_bytes
}

#[test]
fn lstm_seq_and_conv_peak_at_no_more_than_65_percent_of_their_f32_bytes() {
    for case in ["lstm-seq", "conv"] {
        let [half, full] = [mixed(Device::dry_run()), Device::dry_run()].map(|on| peak(case, on));
        assert!(half * 100 <= full * 65, "{case}: {half} against {full}");
    }
}

#[test]
fn resnet18_peaks_below_pytorch() {
    let bytes = peak("resnet18 channels_last=1", mixed(Device::dry_run()));
    assert!(bytes < 3263 * MIB, "{bytes}");
}

#[test]
fn every_workload_is_flat_in_memory_and_leaks_nothing() {
    for case in Case::all().map(|case| case.to_string()) {
        assert_flat(&case, &measure(&case, mixed(Device::dry_run()), 2));
    }
}

#[test]
fn every_workload_runs_with_the_same_bits_whether_fusion_is_on_or_off() {
    for case in ALL {
        let [fused, stored] = [true, false].map(|on| measure(case, mixed(cpu()).fusion(on), 1));
        assert_eq!(fused.checksum.unwrap(), stored.checksum.unwrap(), "{case}");
    }
}

#[test]
fn a_tight_budget_evicts_and_keeps_the_checksum() {
    // At this size, most of the convolution's peak is the CPU's scratch.
    assert_tight_budgets_change_no_bit(mixed(cpu()), &[(LSTM, 50), (LSTM_SEQ, 70), (CONV, 95)]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpu_in_bf16_has_the_peak_of_the_dry_run_and_keeps_its_checksum_in_a_tight_budget() {
    for case in [CONV, LSTM_SEQ] {
        let [gpu, dry_run] = [Device::cuda(0), Device::dry_run()].map(|on| peak(case, mixed(on)));
        assert_eq!(gpu, dry_run, "{case}");
    }
    assert_tight_budgets_change_no_bit(mixed(Device::cuda(0)), &[(LSTM_SEQ, 70), (CONV, 90)]);
}
