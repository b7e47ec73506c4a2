//! The everyday models at full size, under budgets, on the dry run.

use gpu_benches::Case;
use gpu_nn::{Linear, Lstm};
use gpu_tensor::{ByteSize, DType, Device, DeviceBuilder, Event, Precision, Tensor};
use gpu_train::{Planner, Result};

use crate::{MIB, measure};

/// Each with its peak in MiB when it has the best one level of checkpoints that can be set by hand.
const BY_HAND: [(&str, usize); 6] = [
    ("residual", 1393),
    ("leapfrog", 316),
    ("graph", 423),
    ("unet", 939),
    ("experts", 394),
    ("tree", 349),
];

fn dry_run() -> DeviceBuilder {
    Device::dry_run().precision(Precision::Tf32)
}

fn train(case: &str, device: &Device, steps: usize) -> Result<()> {
    let mut workload = Case::parse(case)?.build(device)?;
    Ok((0..steps).try_for_each(|_| workload.update())?)
}

/// The time of recomputing and that of moves, as shares of the work, over some steps.
#[track_caller]
fn overheads(case: &str, bytes: usize, steps: usize) -> [f64; 2] {
    let device = dry_run().budget(ByteSize(bytes)).open().unwrap();
    if let Err(error) = train(case, &device, steps) {
        panic!("{case}: {error}");
    }
    let activity = device.activity();
    [activity.recomputed_seconds, activity.moved_seconds]
        .map(|time| time / activity.modelled_seconds)
}

#[test]
fn peaks_with_no_budget_are_no_higher_than_they_were() {
    for (case, mib) in [
        ("graph", 3183),
        ("embedding", 1047),
        ("experts", 1395),
        ("gru", 4384),
        ("depthwise", 7353),
        ("bilstm", 7760),
        ("unet", 2759),
        ("residual", 6642),
        ("leapfrog", 2445),
        ("tree", 3093),
        ("lora", 2185),
    ] {
        assert!(measure(case, dry_run(), 1).peak_live_bytes <= mib * MIB, "{case}");
    }
}

#[test]
fn every_budget_a_little_above_checkpoints_by_hand_fits_at_little_cost() {
    for (case, mib) in BY_HAND {
        for index in 0..40 {
            let share = 1.1 + 0.9 * f64::from(index) / 39.0;
            let [extra, _] = overheads(case, (share * (mib * MIB) as f64) as usize, 2);
            assert!(extra <= 0.55, "{case} at {share}: {extra}");
        }
        let [_, moves] = overheads(case, mib * MIB * 3 / 2, 4);
        assert!(moves <= 0.1, "{case}: {moves}");
    }
}

fn assert_the_plan_lasts(case: &str, steps: usize) {
    let planner = Planner::new(dry_run(), 1, |device, _| train(case, device, 3));
    let (smallest, peak) = (planner.smallest_budget().unwrap(), planner.peak().unwrap().bytes.0);
    assert!(smallest.steady, "{case}");
    overheads(case, smallest.budget.0, steps);
    let ratio = peak as f64 / smallest.budget.0 as f64;
    for index in 1..=20 {
        // Closest together just above the plan.
        let share = ratio.powf((f64::from(index) / 20.0).powi(2));
        overheads(case, (smallest.budget.0 as f64 * share) as usize, 5);
    }
}

#[test]
fn a_planned_budget_lasts_and_so_does_any_larger_one() {
    BY_HAND.iter().for_each(|(case, _)| assert_the_plan_lasts(case, 200));
}

#[test]
fn a_planned_budget_lasts_for_adapters_on_a_frozen_model() {
    assert_the_plan_lasts("lora", 200);
}

#[test]
fn a_planned_budget_lasts_for_trees_of_other_shapes() {
    (1..=3).for_each(|shape| assert_the_plan_lasts(&format!("tree shape={shape}"), 60));
}

#[test]
fn a_graph_network_has_no_budget_that_fails_above_one_that_fits() {
    let fits = |mib: usize| {
        train("graph", &dry_run().budget(ByteSize(mib * MIB)).open().unwrap(), 1).is_ok()
    };
    let least = (200..423).step_by(4).find(|&mib| fits(mib)).unwrap();
    let holes: Vec<_> = (least..1200).step_by(4).filter(|&mib| !fits(mib)).collect();
    assert!(holes.is_empty(), "{least} MiB fits, but not {holes:?}");
}

const AT_40_PERCENT: [&str; 10] = [
    "graph",
    "experts",
    "gru",
    "depthwise",
    "bilstm",
    "unet",
    "residual",
    "leapfrog",
    "tree",
    "lora",
];

fn forty_percent(case: &str) -> ByteSize {
    ByteSize(measure(case, dry_run(), 1).peak_live_bytes * 2 / 5)
}

#[test]
fn from_the_third_step_on_every_block_has_the_same_address() -> Result<()> {
    for case in AT_40_PERCENT {
        let device = dry_run().budget(forty_percent(case)).open()?;
        let mut workload = Case::parse(case)?.build(&device)?;
        device.log_events(true);
        let mut step = || -> Result<Vec<Event>> {
            // As a `Trainer` does, which holds a copy of each buffer meanwhile.
            device.attempt(|| workload.update())?;
            Ok(device.take_events())
        };
        let steps = (0..5).map(|_| step()).collect::<Result<Vec<_>>>()?;
        assert!(steps[2] == steps[3] && steps[3] == steps[4], "{case}");
        assert!(device.activity().steady_slowdown.unwrap() < 1.5, "{case}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu_a_tight_leapfrog_replays_its_launches_and_compiles_few_kernels() -> Result<()> {
    let open = || Device::cuda(0).budget(forty_percent("leapfrog")).open();
    let [short, long] =
        [1, 5].map(|steps| Case::parse("leapfrog")?.measure_after(4, &open()?, steps));
    let (short, long, free) = (short?, long?, measure("leapfrog", Device::cuda(0), 1));
    assert_eq!(long.kernels_loaded, short.kernels_loaded);
    assert!(long.kernels_loaded <= free.kernels_loaded + 5, "{long:?}");
    assert!(long.replayed_launches * 100 >= long.launches * 99, "{long:?}");
    Ok(())
}

/// Three layers in both directions, over sequences of unequal lengths, with dropout.
fn deep_bilstm(device: &Device) -> Result<()> {
    let lstm = Lstm::builder(80, 512).layers(3).bidirectional(true).dropout(0.1).build(device)?;
    let head = Linear::new(1024, 29, device)?;
    let x = Tensor::randn(&[1500, 32, 80], DType::F32, device)?.detach()?;
    let lengths: Vec<_> = (0..32).map(|index| 1500 - index).collect();
    let (output, _) = lstm.forward_padded(&x, &lengths, None)?;
    Ok(head.forward(&output)?.square()?.mean(..)?.backward()?.realize()?)
}

#[test]
fn a_deep_bilstm_fits_or_stops_at_the_limit_on_recomputing() -> Result<()> {
    let smallest = Planner::new(dry_run(), 1, |device, _| deep_bilstm(device)).smallest_budget()?;
    assert!(smallest.budget.0 < 1024 * MIB && !smallest.steady, "{smallest:?}");
    for limit in [1.0, 20.0] {
        let device = dry_run().max_recompute(limit).budget(ByteSize(800 * MIB)).open()?;
        if let Err(error) = deep_bilstm(&device) {
            assert!(error.to_string().contains("times the step's own work"), "{error}");
        }
        let activity = device.activity();
        assert!(activity.recomputed_seconds < (limit + 0.5) * activity.modelled_seconds);
    }
    Ok(())
}
