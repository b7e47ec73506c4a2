//! The command as several processes, on the CPU.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use crate::command::{Outcome, RECIPES, Workspace};

fn start(workspace: &Workspace, rank: usize, arguments: &str) -> Child {
    let mut command = workspace.command(&format!("train {arguments} --device cpu --json"));
    command.env("RANK", rank.to_string()).env("WORLD_SIZE", "2");
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn finish(child: Child) -> Outcome {
    child.wait_with_output().unwrap().into()
}

pub fn on_two(workspace: &Workspace, arguments: &str) -> [Outcome; 2] {
    [0, 1].map(|rank| start(workspace, rank, arguments)).map(finish)
}

#[test]
fn every_recipe_ends_alike_on_both_ranks_at_the_planned_peak_of_a_tight_budget() {
    let workspace = Workspace::new();
    for recipe in RECIPES {
        let plan = |recipe: &str| workspace.json(&format!("plan {recipe} --device cpu --ranks 2"));
        let recipe = format!("{recipe} --budget {}B", plan(recipe)["smallest_budget_bytes"]);
        let [first, second] =
            on_two(&workspace, &format!("{recipe} --steps 4 --out run --overwrite"));
        let (report, checksum) = (first.json(), second.errors.split_whitespace().last());
        assert_eq!((second.status, &*second.output), (0, ""), "{}", second.errors);
        assert_eq!(report["checksum"].as_str(), checksum, "{recipe}");
        assert_eq!(plan(&recipe)["peak_live_bytes"], report["peak_live_bytes"], "{recipe}");
    }
    finish(start(&workspace, 0, RECIPES[0])).assert_fails(2, "need --out");
}

#[test]
fn killing_one_rank_stops_the_other_and_the_checkpoint_resumes() {
    let workspace = Workspace::new();
    let run = format!("{} --decay-steps 1000000 --save-every 2 --out run", RECIPES[4]);
    let [first, mut second] = [0, 1].map(|rank| start(&workspace, rank, &run));
    let begun = Instant::now();
    while !workspace.path("run/checkpoint.safetensors").exists() && begun.elapsed().as_secs() < 60 {
        thread::sleep(Duration::from_millis(10));
    }
    let intruder = finish(start(&workspace, 1, &run));
    second.kill().and_then(|()| second.wait()).unwrap();
    let killed = Instant::now();
    finish(first).assert_fails(1, "rank 1 has died");
    assert!(killed.elapsed() < Duration::from_secs(20));
    intruder.assert_fails(2, "another run is using it");

    let steps = gpu_train::Checkpoint::open(workspace.path("run")).unwrap().steps() + 3;
    let [resumed, unbroken] = ["--resume", "--overwrite"]
        .map(|flag| on_two(&workspace, &format!("{run} --steps {steps} {flag}"))[0].json());
    assert_eq!(resumed["losses"].as_array().unwrap().len(), 3);
    assert_eq!(resumed["checksum"], unbroken["checksum"]);
}

#[test]
fn a_lone_process_in_a_shell_of_srun_says_what_it_waits_for_and_how_to_run_alone() {
    let workspace = Workspace::new();
    let in_shell = |flags: &str| {
        let mut command = workspace.command(&format!("train {} --device cpu {flags}", RECIPES[4]));
        command.envs([("SLURM_PROCID", "0"), ("SLURM_STEP_NUM_TASKS", "8")]);
        command
    };
    let mut waiting = in_shell("--out run").stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(waiting.stderr.take().unwrap()).lines().map(Result::unwrap);
    let notice = lines.find(|line| line.contains("is waiting"));
    waiting.kill().and_then(|()| waiting.wait()).unwrap();
    let notice = notice.unwrap();
    for told in ["for 7 more", "SLURM_STEP_NUM_TASKS", "RANK=0 WORLD_SIZE=1"] {
        assert!(notice.contains(told), "{notice}");
    }
    Outcome::from(in_shell("").output().unwrap()).assert_fails(2, "RANK=0 WORLD_SIZE=1");

    let mut alone = in_shell("--out run --steps 2 --json");
    alone.envs([("RANK", "0"), ("WORLD_SIZE", "1")]);
    assert_eq!(Outcome::from(alone.output().unwrap()).json()["steps"], 2);
}
