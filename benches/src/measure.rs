//! Timing and weighing a workload.

use std::time::Instant;

use gpu_tensor::{Device, DeviceKind};
use gpu_train::{Checksum, Error, Result, checksum};
use serde::Serialize;

use crate::case::Case;

/// The first step loads the kernels, and the second makes the graphs.
pub const UNTIMED_STEPS: usize = 2;

/// What a run took.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The median of the timed steps.
    pub step_ms: f64,
    /// The first step, which loads the kernels.
    pub first_step_ms: f64,
    /// When the first step ended.
    #[serde(skip)]
    pub first_step_done: Instant,
    /// Over the whole run, the device's workspace included.
    pub peak_live_bytes: usize,
    /// Over the whole run.
    pub peak_reserved_bytes: usize,
    /// The most that was within the host budget at once.
    pub peak_host_bytes: usize,
    /// After each timed step.
    pub live_bytes_by_step: Vec<usize>,
    /// What is live once all but the device is dropped, on the device or the host, less the workspace.
    pub leaked_bytes: usize,
    /// Moved by the arena, per timed step. These counts are rounded up.
    pub moved_bytes: u64,
    /// From within the host budget to the device, per timed step.
    pub uploaded_bytes: u64,
    /// The other way.
    pub downloaded_bytes: u64,
    /// Per timed step.
    pub recomputed_ops: u64,
    /// Per timed step.
    pub evictions: u64,
    /// Per timed step.
    pub launches: u64,
    /// Those of them that went as part of a CUDA graph.
    pub replayed_launches: u64,
    /// How many times as long the budget makes a step, by the cost model, once steps are steady.
    pub modelled_slowdown: Option<f64>,
    /// Compiled or read from the cache, over the whole run.
    pub kernels_loaded: u64,
    /// Of [`Workload::results`](crate::Workload::results) at the end. A dry run has none.
    pub checksum: Option<Checksum>,
    /// For `oom`, the layer at which each try failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub depths: Option<Vec<usize>>,
}

impl Case {
    /// Runs two untimed steps and `steps` timed ones on a device that holds nothing else. A sweep
    /// is one timed step.
    pub fn measure(&self, device: &Device, steps: usize) -> Result<Report> {
        self.measure_after(UNTIMED_STEPS, device, steps)
    }

    /// The same with any number of untimed steps.
    pub fn measure_after(&self, untimed: usize, device: &Device, steps: usize) -> Result<Report> {
        if steps == 0 {
            return Err(Error::Usage("there must be at least one timed step".into()));
        }
        let mut workload = self.build(device)?;
        let (untimed, steps) = if workload.runs_once() { (0, 1) } else { (untimed, steps) };
        device.synchronize()?;

        let (mut times, mut live_bytes_by_step) = (Vec::new(), Vec::new());
        let (mut first_step_done, mut before) = (Instant::now(), device.activity());
        for step in 0..untimed.saturating_add(steps) {
            let start = Instant::now();
            (0..workload.updates_per_step()).try_for_each(|_| workload.update())?;
            device.synchronize()?;
            times.push(start.elapsed().as_secs_f64() * 1e3);
            if step == 0 {
                first_step_done = Instant::now();
            }
            if step < untimed {
                before = device.activity();
            } else {
                live_bytes_by_step.push(device.memory().live);
            }
        }

        let (memory, after) = (device.memory(), device.activity());
        let has_values = device.kind() != DeviceKind::DryRun;
        let checksum = has_values.then(|| checksum(workload.results())).transpose()?;
        let depths = workload.depths().map(|depths| depths[untimed..].to_vec());
        drop(workload);
        let left = device.memory();
        let per_step = |after: u64, before: u64| (after - before).div_ceil(steps as u64);
        Ok(Report {
            first_step_ms: times[0],
            step_ms: median(&mut times[untimed..]),
            first_step_done,
            peak_live_bytes: memory.peak_live,
            peak_reserved_bytes: memory.peak_reserved,
            live_bytes_by_step,
            leaked_bytes: left.live - left.workspace + left.host.map_or(0, |host| host.live),
            peak_host_bytes: memory.host.map_or(0, |host| host.peak_live),
            uploaded_bytes: per_step(after.uploaded_bytes, before.uploaded_bytes),
            downloaded_bytes: per_step(after.downloaded_bytes, before.downloaded_bytes),
            moved_bytes: per_step(after.moved_bytes, before.moved_bytes),
            recomputed_ops: per_step(after.recomputed_ops, before.recomputed_ops),
            evictions: per_step(after.evictions, before.evictions),
            replayed_launches: per_step(after.replayed_launches, before.replayed_launches),
            launches: per_step(after.launches, before.launches),
            modelled_slowdown: after.steady_slowdown,
            kernels_loaded: after.kernels_loaded,
            checksum,
            depths,
        })
    }
}

fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}
