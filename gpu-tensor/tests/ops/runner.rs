//! Running many checks side by side, and reporting every one that fails.

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use gpu_tensor::{ByteSize, Device, DeviceBuilder, DeviceKind, Result};

/// One thread's devices.
pub struct Bench<'a> {
    /// The device under test.
    pub device: Device,
    pub reference: Device,
    tally: &'a Tally,
}

#[derive(Default)]
struct Tally {
    checks: AtomicUsize,
    failures: AtomicUsize,
    kernels: AtomicUsize,
}

pub fn cpu() -> DeviceBuilder {
    Device::cpu().threads(1).guard_bytes(true)
}

pub fn gpu() -> DeviceBuilder {
    Device::cuda(0).budget(ByteSize(2 << 30)).guard_bytes(true)
}

/// Shares `jobs` among the cores, each of which opens both devices for itself.
pub fn run<J: Sync>(jobs: &[J], devices: [DeviceBuilder; 2], work: impl Fn(&Bench<'_>, &J) + Sync) {
    let (tally, next, start) = (Tally::default(), AtomicUsize::new(0), Instant::now());
    let worker = || {
        let [device, reference] = devices.clone().map(|builder| builder.open().unwrap());
        let bench = Bench { device, reference, tally: &tally };
        while let Some(job) = jobs.get(next.fetch_add(1, Relaxed)) {
            work(&bench, job);
        }
        tally.kernels.fetch_add(bench.device.activity().kernels_loaded as usize, Relaxed);
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..cores.min(16)).for_each(|_| _ = scope.spawn(worker)));

    let [checks, failures, kernels] =
        [tally.checks, tally.failures, tally.kernels].map(AtomicUsize::into_inner);
    println!("{checks} checks, {kernels} kernels loaded, {:.1?}", start.elapsed());
    assert!(checks > 0 || filter().is_some(), "nothing was checked");
    assert!(failures == 0, "{failures} of {checks} checks failed");
}

fn filter() -> Option<String> {
    std::env::var("OP_CASES").ok()
}

impl Bench<'_> {
    /// `check` describes what is wrong, if anything. It must also leave both devices as they were.
    pub fn check(&self, name: &str, check: impl FnOnce() -> Result<Option<String>>) {
        if filter().is_some_and(|text| !name.contains(&text)) {
            return;
        }
        let live = || self.device.memory().live + self.reference.memory().live;
        let before = live();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let wrong = check()?;
            if self.device.kind() != DeviceKind::DryRun {
                self.device.check_guards()?;
            }
            self.reference.check_guards()?;
            Ok(wrong.or_else(|| {
                (live() != before).then(|| format!("leaked {} bytes", live() - before))
            }))
        }));
        self.tally.checks.fetch_add(1, Relaxed);
        let outcome: Result<_> = outcome.unwrap_or_else(|_| Ok(Some("panicked".into())));
        let Some(wrong) = outcome.unwrap_or_else(|error| Some(error.to_string())) else { return };
        self.tally.failures.fetch_add(1, Relaxed);
        // Written past the test harness's capture, so that a run that is cut short still tells.
        let wrong: String = wrong.chars().take(300).collect();
        _ = std::io::stderr().write_all(format!("FAILED {name}: {wrong}\n").as_bytes());
        // After a fault in a kernel every later check would fail for that reason alone.
        let usable = self.device.synchronize().or_else(|_| self.device.synchronize());
        assert!(usable.is_ok(), "the device was lost at {name}");
    }
}
