//! CUDA devices on a stand-in driver, which has two 1 GiB cards and fails on request.

use std::ffi::c_void;

use cuda_sys::stand_in::{self, StandIn, Usage};
use gpu_tensor::{Cause, Error};

use super::*;

/// The arena loads its mover when it opens, but nothing here makes it move a block.
extern "C" fn never_launched(_: *const *const c_void) {
    std::process::abort();
}

pub fn open(driver: &StandIn, card: usize) -> Device {
    driver.define_kernel("move_down", never_launched);
    Device::cuda(card).open().unwrap()
}

fn upload(bytes: usize, device: &Device) -> Result<Tensor> {
    Tensor::from_slice(&vec![7u8; bytes], &[bytes], device)
}

#[test]
fn the_second_card_is_used_from_any_thread_and_the_first_is_never_touched() {
    stand_in::run(|driver| {
        let device = open(driver, 1);
        let tensor = upload(100 * MIB, &device).unwrap();
        let full = driver.usage(1).bytes;
        let elsewhere = std::thread::spawn(move || {
            assert_eq!(tensor.narrow(0, 5, 2).unwrap().to_vec::<u8>().unwrap(), [7, 7]);
            drop(tensor);
            device.trim().unwrap();
            device
        });
        let device = elsewhere.join().unwrap();
        assert!(full - driver.usage(1).bytes >= 100 * MIB);
        std::thread::spawn(move || drop(device)).join().unwrap();
        assert_eq!((driver.usage(0), driver.usage(1).bytes), (Usage::default(), 0));
    });
}

#[test]
fn a_refused_growth_blames_other_processes_and_passes_with_them() {
    stand_in::run(|driver| {
        let device = open(driver, 0);
        driver.set_capacity(0, 64 * MIB);
        let error = upload(100 * MIB, &device).unwrap_err();
        assert!(
            matches!(&error, Error::OutOfMemory(report) if report.cause == Cause::OtherProcesses),
            "{error}"
        );
        driver.set_capacity(0, 1024 * MIB);
        upload(100 * MIB, &device).unwrap();
    });
}

#[test]
fn an_old_driver_is_named_and_auto_takes_the_cpu() {
    stand_in::run(|driver| {
        driver.set_version(11, 8);
        let refusal = Device::cuda(0).open().unwrap_err().to_string();
        assert!(refusal.contains("11.8"), "{refusal}");
        let device = Device::auto().open().unwrap();
        assert_eq!(
            (device.to_string(), device.why_no_gpu().unwrap().to_string()),
            ("cpu".into(), refusal)
        );
    });
}

#[test]
fn a_sticky_error_asks_for_a_restart_and_everything_still_drops() {
    stand_in::run(|driver| {
        let device = open(driver, 0);
        let tensor = upload(MIB, &device).unwrap();
        driver.lose_context(0);
        let results = [
            tensor.to_bytes().map(drop),
            upload(MIB, &device).map(drop),
            device.synchronize(),
            device.trim(),
        ];
        for message in results.map(|result| result.unwrap_err().to_string()) {
            assert!(message.contains("restart"), "{message}");
        }
    });
}

#[test]
fn an_update_that_the_driver_fails_half_way_loses_the_device() {
    stand_in::run(|driver| {
        let device = open(driver, 0);
        let targets = [0, 1].map(|_| Parameter::buffer(upload(4, &cpu()).unwrap()).unwrap());
        Parameter::move_all(&targets, &device).unwrap();
        let write = || {
            let mut update = gpu_tensor::Update::new();
            targets.iter().try_for_each(|target| update.upload(target, &[1u8; 4][..]))?;
            update.commit()
        };
        write().unwrap();
        driver.fail("cuMemcpyHtoDAsync_v2", 1, cuda_sys::sys::driver::CUresult(1));
        let results = [write(), targets[0].tensor().to_bytes().map(drop), write()];
        assert!(results.iter().all(|it| matches!(it, Err(Error::DeviceLost(_)))), "{results:?}");
    });
}

fn open_spilling(driver: &StandIn) -> Result<Device> {
    driver.define_kernel("move_down", never_launched);
    Device::cuda(0).budget(ByteSize(60 * MIB)).host_budget(ByteSize(200 * MIB)).open()
}

#[test]
fn a_refused_lock_of_host_memory_is_named_and_nothing_is_lost() {
    stand_in::run(|driver| {
        let device = open_spilling(driver).unwrap();
        let first = upload(24 * MIB, &device).unwrap();
        driver.refuse_locks(true);
        let error = upload(24 * MIB, &device).unwrap_err();
        assert!(
            matches!(&error, Error::OutOfMemory(report) if report.cause == Cause::LockRefused),
            "{error}"
        );
        driver.refuse_locks(false);
        let second = upload(24 * MIB, &device).unwrap();
        assert!(on_host(&device).0 >= 24 * MIB);
        for tensor in [first, second] {
            assert!(tensor.to_bytes().unwrap() == vec![7; 24 * MIB]);
        }
        drop(device);
        assert_eq!((driver.usage(0).bytes, driver.usage(0).objects), (0, 0));
    });
}

#[test]
fn a_card_that_cannot_address_host_memory_refuses_a_host_budget() {
    stand_in::run(|driver| {
        driver.act_as_wsl();
        let refusal = open_spilling(driver).unwrap_err().to_string();
        assert!(refusal.contains("memory in place"), "{refusal}");
    });
}
