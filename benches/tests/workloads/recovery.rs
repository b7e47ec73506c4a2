//! Running out of memory at every point of an update.

use std::iter::successors;

use gpu_benches::Case;
use gpu_tensor::{ByteSize, Device, DeviceBuilder};
use gpu_train::checksum;

/// Each with the number of updates that come first. The sixth of `wgan` is the generator's.
const CASES: [(&str, usize); 5] = [
    ("lstm length=3 batch=2 hidden=4", 1),
    ("lstm length=3 batch=2 hidden=4 literal=1", 0),
    ("conv batch=2 dilation=2 length=20", 1),
    ("wgan batch=2 hidden=64 batchnorm=1", 0),
    ("wgan batch=2 hidden=64 batchnorm=1", 5),
];

/// With `spilling`, a case has the least memory in which it runs, within a quarter.
fn assert_every_failure_is_undone(device: DeviceBuilder, spilling: bool) {
    for (case, earlier_updates) in CASES {
        let host = ByteSize(if spilling { 64 << 20 } else { 0 });
        let device = device.clone().host_budget(host).open().unwrap();
        let (seed, baseline) = (device.generator().state(), device.memory().live);
        let start = || {
            device.generator().set_state(seed);
            let mut workload = Case::parse(case).unwrap().build(&device).unwrap();
            (0..earlier_updates).for_each(|_| workload.update().unwrap());
            workload
        };
        // The second update would show any harm to the optimizer's state or to the generator.
        let finish = |mut workload: Box<dyn gpu_benches::Workload>| {
            // Where a value is kept depends on what was tried.
            let live = Some(device.memory().live).filter(|_| !spilling);
            let first = checksum(workload.results()).unwrap();
            workload.update().unwrap();
            (live, first, checksum(workload.results()).unwrap())
        };

        if spilling {
            let fits = |&room: &usize| {
                device.set_budget(Some(ByteSize(baseline + room))).unwrap();
                let workload = Case::parse(case).unwrap().build(&device);
                workload.is_ok_and(|mut it| (0..8).all(|_| it.update().is_ok()))
            };
            successors(Some(1024), |room| Some(room + room / 4)).find(fits);
        }
        let mut workload = start();
        let before = device.activity().allocations;
        device.attempt(|| workload.update()).unwrap();
        let allocations = device.activity().allocations - before;
        assert!(allocations > 10 && spilling == (device.activity().uploaded_bytes > 0), "{case}");
        let clean = finish(workload);

        for k in 0..allocations {
            let mut workload = start();
            let live = device.memory().live;
            device.fail_allocation(Some(k));
            let error = device.attempt(|| workload.update()).expect_err(&format!("{case}, {k}"));
            assert!(error.is_out_of_memory(), "{case}, allocation {k}: {error}");
            // It can be less: `conv` starts by dropping its last gradients.
            let memory = device.memory();
            assert!(memory.live <= live || spilling, "{case}, allocation {k}: {memory}");
            device.attempt(|| workload.update()).unwrap();
            assert_eq!(finish(workload), clean, "{case}, allocation {k}: {error}");
            let memory = device.memory();
            let held = memory.live + memory.host.map_or(0, |host| host.live);
            assert_eq!(held, baseline, "{case}, allocation {k}");
        }
    }
}

#[test]
fn failing_any_allocation_leaks_nothing_and_the_retry_equals_a_clean_run() {
    assert_every_failure_is_undone(Device::cpu().threads(1), false);
}

#[test]
fn the_same_holds_while_values_spill() {
    assert_every_failure_is_undone(Device::cpu().threads(1), true);
}

#[test]
#[ignore = "needs a GPU"]
fn failing_any_allocation_on_a_gpu_leaks_nothing_and_the_retry_equals_a_clean_run() {
    assert_every_failure_is_undone(Device::cuda(0), false);
}

#[test]
#[ignore = "needs a GPU"]
fn the_same_holds_on_a_gpu_while_values_spill() {
    assert_every_failure_is_undone(Device::cuda(0), true);
}
