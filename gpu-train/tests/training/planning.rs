//! `plan`, and the advice that follows running out of memory, against real runs.

use std::time::{Duration, Instant};

use gpu_nn::{Linear, Module, Sgd};
use gpu_tensor::{DType, Device, Tensor};
use gpu_train::{Fit, Planner};

use crate::command::{RECIPES, Workspace};

/// `planned` is the flag with which `plan` stands for `device`.
fn assert_plans_hold(planned: &str, device: &str) {
    let workspace = Workspace::new();
    for recipe in RECIPES {
        let plan = |flags: &str| workspace.json(&format!("plan {recipe} {planned} {flags}"));
        let train = |flags: &str| {
            workspace.json(&format!("train {recipe} --device {device} --steps 12 {flags}"))
        };
        let free = plan("");
        assert_eq!(free["peak_live_bytes"], train("")["peak_live_bytes"], "{recipe}");
        let shares = free["peak_by_purpose"].as_object().unwrap().values();
        assert_eq!(free["peak_live_bytes"], shares.filter_map(|n| n.as_u64()).sum::<u64>());

        let budget = format!("--budget {}", free["smallest_budget_bytes"]);
        let tight = plan(&budget);
        assert!(tight["fits"] == true && tight["steady"] == true, "{recipe}: {tight}");
        assert!(tight["slowdown"].as_f64().unwrap() >= 1.0, "{recipe}");
        assert_eq!(tight["peak_live_bytes"], train(&budget)["peak_live_bytes"], "{recipe}");
    }
}

#[test]
fn a_plan_for_the_cpu_gives_its_peak_and_a_budget_that_trains() {
    assert_plans_hold("--device cpu", "cpu");
}

#[test]
fn a_plan_gives_the_peak_of_a_longer_dry_run() {
    assert_plans_hold("", "dry-run");
}

#[test]
#[ignore = "needs a GPU"]
fn a_plan_gives_the_peak_of_a_gpu_and_a_budget_that_trains() {
    assert_plans_hold("", "cuda:0");
}

#[test]
fn a_plan_and_a_dry_run_default_to_the_precision_that_the_card_would_train_in() {
    let (workspace, recipe) =
        (Workspace::new(), "language --model llama --data chats.jsonl --length 48");
    for (arch, precision) in [(61, "f32"), (86, "bf16")] {
        let json = |arguments: &str| {
            workspace.run_on_stand_in(arch, &format!("{arguments} --json")).json()
        };
        let dry_run = format!("train {recipe} --device dry-run --steps 4");
        let right = &json(&format!("{dry_run} --precision {precision}"))["peak_live_bytes"];
        let plan = json(&format!("plan {recipe}"));
        assert_eq!((&plan["peak_live_bytes"], &plan["precision"]), (right, &precision.into()));
        assert_eq!(&json(&dry_run)["peak_live_bytes"], right, "sm_{arch}");
    }
}

#[test]
fn a_plan_counts_the_context_of_a_card_and_finds_the_largest_batch() {
    let workspace = Workspace::new();
    let audio = "audio --data tones.wav --length 500";
    let plan = |flags: &str| workspace.json(&format!("plan {audio} {flags}"));
    assert_eq!(plan("--card 1GiB")["fits"], false);
    assert_eq!(plan("--card 3GiB --budget 50%")["limit_bytes"], 1 << 30);
    workspace.run(&format!("plan {audio} --budget 50%")).assert_fails(2, "needs --card");

    let roomy = plan("--card 2GiB");
    let extra = |rung: usize| roomy["budgets"][rung]["extra_compute"].as_f64().unwrap();
    assert!(roomy["fits"] == true && extra(0) > extra(3) && extra(3) > 0.0, "{roomy}");
    let batch = roomy["largest_batch"].as_u64().unwrap();
    let status = |batch| {
        let flags = format!("--device dry-run --budget 1GiB --steps 5 --batch {batch}");
        workspace.run(&format!("train {audio} {flags}")).status
    };
    assert_eq!([batch, batch * 11 / 10].map(status), [0, 3]);

    let text = workspace.run(&format!("plan {audio} --card 2GiB")).output;
    for expected in ["activations", "near-smallest budget", "it fits in 1.00 GiB", "largest batch"]
    {
        assert!(text.contains(expected), "{text}");
    }
}

#[test]
fn the_largest_batch_is_one_that_the_flag_takes() {
    let workspace = Workspace::new();
    std::fs::write(workspace.path("long.txt"), "abc".repeat(400_000)).unwrap();
    let text = "text --data long.txt --length 1 --hidden 2";
    let batch = &workspace.json(&format!("plan {text} --card 80GiB"))["largest_batch"];
    assert_eq!(*batch, 1 << 20);
    workspace.json(&format!("train {text} --device dry-run --steps 1 --batch {batch}"));
}

#[test]
fn out_of_memory_it_saves_and_names_a_budget_and_a_batch_that_fit() {
    let workspace = Workspace::new();
    let train = "train audio --data tones.wav --channels 8 --layers 3 --length 128 --device cpu";
    let unstarted = workspace.run(&format!("{train} --out run --batch 32 --budget 2MiB"));
    unstarted.assert_fails(3, "stopped after 0 steps, and saved them");
    workspace.json(&format!("{train} --out run --batch 1 --steps 2"));
    let train = format!("{train} --out run --resume");
    let failed = workspace.run(&format!("{train} --batch 32 --steps 4 --budget 2MiB"));
    failed.assert_fails(3, "stopped after 2 steps, and saved them in run/checkpoint.safetensors");

    let between =
        |start, end| failed.errors.split(start).nth(1).unwrap().split(end).next().unwrap();
    let (budget, batch) = (between("a budget of ", " fits"), between("a batch of ", " in"));
    workspace.json(&format!("{train} --batch 32 --steps 4 --budget {}", budget.replace(' ', "")));
    workspace.json(&format!("{train} --batch {batch} --steps 6 --budget 2MiB"));
}

#[test]
fn a_plan_says_where_a_report_comes_from() {
    let outcome = Workspace::new().run(&format!("plan {} --report memory.html", RECIPES[4]));
    outcome.assert_fails(2, "train --device dry-run");
}

#[test]
fn the_error_comes_before_any_advice_and_the_search_has_a_limit() {
    let workspace = Workspace::new();
    let huge = "--hidden 1048576 --layers 64 --budget 64MiB --device cpu";
    let started = Instant::now();
    let failed = workspace.run(&format!("train text --data verse.txt {huge}"));
    assert!(started.elapsed() < Duration::from_secs(20));
    let (error, _) =
        failed.errors.split_once("looking for what would fit, for up to 10 s").unwrap();
    assert!(failed.status == 3 && error.contains("error: out of memory"), "{}", failed.errors);
}

/// Plans `steps` steps, each of which keeps `kept` more bytes for good.
fn plan_steps(steps: usize, kept: usize) -> Fit {
    let planner = Planner::new(Device::cuda(0), 4096, |device, batch| {
        let layer = Linear::new(256, 256, device)?;
        let (mut sgd, mut hoard) = (Sgd::new(layer.parameters(), 0.1)?, Vec::new());
        for _ in 0..steps {
            hoard.push(Tensor::zeros(&[kept], DType::U8, device)?.detach()?);
            let x = Tensor::randn(&[batch, 256], DType::F32, device)?;
            let y = (0..20).try_fold(x, |x, _| layer.forward(&x)?.tanh()? + x)?;
            sgd.step(y.mean(..)?.backward()?)?;
        }
        Ok(())
    });
    planner.smallest_budget().unwrap()
}

#[test]
fn a_plan_says_whether_its_steps_were_steady() {
    let steady = plan_steps(3, 0);
    assert!(steady.steady && steady.slowdown > 1.1, "{steady:?}");
    assert!(!plan_steps(1, 0).steady, "one step shows nothing");
    assert!(!plan_steps(5, 1000).steady, "its memory grows");
}
