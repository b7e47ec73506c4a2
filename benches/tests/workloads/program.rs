//! The `workloads` program, run as a user would run it.

use std::process::Command;

use serde_json::Value;

/// The exit status, the last line of output, and the errors.
fn workloads(arguments: &str) -> (i32, Value, String) {
    let output =
        Command::new(env!("CARGO_BIN_EXE_workloads")).args(arguments.split(' ')).output().unwrap();
    let report = serde_json::from_slice(&output.stdout).unwrap_or_default();
    (output.status.code().unwrap(), report, String::from_utf8(output.stderr).unwrap())
}

#[test]
fn the_report_has_every_field() {
    let (status, report, errors) =
        workloads("lstm length=5 --device cpu --steps 3 batch=2 hidden=4 --precision tf32");
    assert_eq!(status, 0, "{errors}");
    assert_eq!(report["workload"], "lstm length=5 batch=2 hidden=4 literal=0");
    for field in ["step_ms", "first_step_ms", "first_step_done_ms", "launches"] {
        assert!(report[field].as_f64().unwrap() > 0.0, "{field}");
    }
    for field in ["peak_live_bytes", "peak_reserved_bytes", "host_peak_bytes"] {
        assert!(report[field].as_u64().unwrap() > 0, "{field}");
    }
    for field in ["leaked_bytes", "moved_bytes", "recomputed_ops", "evictions", "kernels_loaded"] {
        assert_eq!(report[field], 0, "{field}");
    }
    assert_eq!(report["live_bytes_by_step"].as_array().unwrap().len(), 3);
    assert_eq!(report["checksum"].as_str().unwrap().len(), 16);
    assert!(report["description"].as_str().unwrap().contains("thread"));
}

#[test]
fn bad_usage_gets_status_2_and_its_cause() {
    for (arguments, cause) in [
        ("gpt", "not a workload"),
        ("lstm depth=3", "length=400"),
        ("lstm batch", "KEY=VALUE"),
        ("lstm batch=0", "batch takes a number"),
        ("lstm literal=2", "0 or 1"),
        ("lstm --steps 0", "at least one"),
        ("conv length=320", "5 times the dilation"),
        ("conv-sweep order=64,,128", "order takes numbers"),
        ("wgan hidden=100", "multiple of 64"),
    ] {
        let (status, _, errors) = workloads(&format!("{arguments} --device dry-run"));
        assert!(status == 2 && errors.contains(cause), "{arguments}: {status}, {errors}");
    }
}

#[test]
fn running_out_of_memory_gets_status_3_unless_that_is_the_workload() {
    let (status, _, errors) = workloads("lstm --device dry-run --budget 160MiB --no-recompute");
    assert!(status == 3 && errors.contains("out of memory"), "{status}, {errors}");
    let (status, report, _) = workloads("oom --device dry-run --budget 1GiB --steps 2");
    assert_eq!((status, &report["depths"]), (0, &serde_json::json!([2, 2])));
}
