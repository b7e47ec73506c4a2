//! `gpu-train doctor`, with no driver and with the stand-in.

use std::fs;
use std::path::Path;
use std::process::Command;

use cuda_sys::stand_in;

use crate::command::program;

fn doctor(driver: &Path, home: &Path, flags: &[&str]) -> (Option<i32>, String) {
    let mut command = Command::new(program());
    command.arg("doctor").args(flags).env_clear();
    let output = command.env("CUDA_SYS_DRIVER", driver).env("CUDA_HOME", home).output().unwrap();
    (output.status.code(), String::from_utf8(output.stdout).unwrap())
}

#[track_caller]
fn assert_says(output: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(output.contains(part), "{part:?} is not in:\n{output}"));
}

#[test]
fn with_no_driver_the_cpu_passes_and_the_driver_is_advised() {
    let folder = tempfile::tempdir().unwrap();
    let (status, output) = doctor(&folder.path().join("absent.so"), folder.path(), &[]);
    assert_says(&output, &["absent.so", "cpu        passed", "install NVIDIA's driver"]);
    assert_eq!(status, Some(0));
}

#[test]
fn cards_and_libraries_are_listed_and_one_that_cannot_compute_fails() {
    let folder = tempfile::tempdir().unwrap();
    let lib = folder.path().join("lib");
    fs::create_dir(&lib).unwrap();
    for file in ["libcuda.so.1", "libnccl.so.2", "libnvrtc.so.13"] {
        fs::write(lib.join(file), stand_in::IMAGE).unwrap();
    }
    let (status, output) = doctor(&lib.join("libcuda.so.1"), folder.path(), &["--verbose"]);
    let driver = format!("for CUDA 13.0  {}/libcuda.so.1", lib.display());
    let nccl = format!("NCCL       2.28.3  {}/libnccl.so.2", lib.display());
    assert_says(&output, &[&driver, &nccl, "1.00 GiB free of 1.00 GiB", "cuda:1     FAILED"]);
    assert_eq!(status, Some(1));
}

#[test]
#[ignore = "needs a GPU, NVRTC, cuBLASLt and cuDNN"]
fn gpu_doctor_finds_all_in_order() {
    let output = Command::new(program()).arg("doctor").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert_says(&text, &["libnvrtc", "libcublasLt", "libcudnn", "cuda:0     passed"]);
    assert!(output.status.success(), "{text}");
}
