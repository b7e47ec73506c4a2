//! `--host-budget`: a model that is larger than the budget is planned, trained, resumed and used.

use crate::command::Workspace;
use crate::ranks::on_two;

/// Its weights take 3 MiB, and four times that in training.
const MODEL: &str = "text --data verse.txt --hidden 128 --layers 6 --batch 2 --length 8 \
                     --sample-length 20 --decay-steps 100";

/// `planned` is the flag with which `plan` stands for `device`.
fn assert_it_runs_as_planned(planned: &str, device: &str, budget: &str) {
    let workspace = Workspace::new();
    let plan = |flags: &str| workspace.json(&format!("plan {MODEL} {planned} {budget} {flags}"));
    let train = format!("train {MODEL} --device {device}");
    let free = workspace.json(&format!("{train} --steps 12"));

    let without = plan("");
    assert_eq!(without["fits"], false);
    let flags = without["flags"].as_str().unwrap();
    let host = &flags[flags.find("--host-budget").unwrap()..];
    let (with, slow) = (plan(host), plan(&format!("{host} --link-rate 1GiB")));
    assert!(with["fits"] == true && with["steady"] == true, "{with}");
    assert!(slow["slowdown"].as_f64() > with["slowdown"].as_f64());

    let spilled = workspace.json(&format!("{train} --steps 12 {budget} {host}"));
    for field in ["checksum", "sample"] {
        assert_eq!(spilled[field], free[field]);
    }
    assert_eq!(spilled["peak_host_bytes"], with["peak_host_bytes"]);
    assert!(spilled["peak_live_bytes"].as_u64() <= with["limit_bytes"].as_u64());

    workspace.json(&format!("{train} --steps 5 --out run {budget} {host}"));
    let resumed = workspace.json(&format!("{train} --steps 12 --out run --resume {budget} {host}"));
    assert_eq!(resumed["checksum"], free["checksum"]);
    let sample = workspace.run(&format!("sample run --device {device} --count 20 {budget} {host}"));
    assert_eq!(sample.output.strip_suffix('\n'), free["sample"].as_str(), "{}", sample.errors);
}

#[test]
fn it_runs_as_planned_with_the_same_bits() {
    assert_it_runs_as_planned("--device cpu", "cpu", "--budget 2MiB");
}

#[test]
#[ignore = "needs a GPU"]
fn it_runs_as_planned_on_a_gpu_with_the_same_bits() {
    assert_it_runs_as_planned("", "cuda:0", "--budget 20MiB");
}

#[test]
fn ranks_that_spill_end_as_ranks_that_do_not() {
    let workspace = Workspace::new();
    let [free, spilled] = ["", "--budget 7MiB --host-budget 32MiB"].map(|flags| {
        on_two(&workspace, &format!("{MODEL} --steps 3 --out run --overwrite {flags}"))[0].json()
    });
    assert_eq!(spilled["checksum"], free["checksum"]);
    assert!(spilled["peak_host_bytes"].as_u64() > Some(5 << 20));
}

#[test]
fn running_out_names_a_host_budget_that_fits() {
    let workspace = Workspace::new();
    let train = format!("train {MODEL} --device cpu --steps 4 --budget 2MiB");
    for flags in ["", "--host-budget 4MiB"] {
        let failed = workspace.run(&format!("{train} {flags}"));
        failed.assert_fails(3, "with a host budget of ");
        let (_, rest) = failed.errors.split_once("with a host budget of ").unwrap();
        let size = rest.split_once(" it fits").unwrap().0.replace(' ', "");
        workspace.json(&format!("{train} --host-budget {size}"));
    }
    workspace.json(&format!("{train} --host-budget 10%"));
    workspace
        .run(&format!("{train} --host-budget 900TiB"))
        .assert_fails(2, "this process can have");
}
