//! `--report`, from the command line to the page's data.

use std::fs;

use serde_json::Value;

use crate::command::{RECIPES, Workspace};

fn ledger(workspace: &Workspace) -> Value {
    let page = fs::read_to_string(workspace.path("memory.html")).unwrap();
    let (_, data) = page.split_once("application/json\">").unwrap();
    let mut data: Value = serde_json::from_str(data.split_once("</script>").unwrap().0).unwrap();
    data["ledger"].take()
}

#[test]
fn each_recipe_reports_its_peak_and_no_leak() {
    let workspace = Workspace::new();
    for recipe in RECIPES {
        let result =
            workspace.json(&format!("train {recipe} --device cpu --steps 6 --report memory.html"));
        let ledger = ledger(&workspace);
        assert_eq!(ledger["peak"]["live"], result["peak_live_bytes"], "{recipe}");
        assert_eq!(ledger["steps"], 6);
        assert!(!ledger.to_string().contains("\"leaks\":true"), "{recipe}");
    }
}

#[test]
fn a_report_changes_no_result_and_counts_on_after_a_resume() {
    let workspace = Workspace::new();
    let train = |flags| workspace.json(&format!("train {} --device cpu {flags}", RECIPES[0]));
    train("--steps 2 --out run");
    let resumed = train("--steps 4 --out run --resume --report memory.html");
    assert_eq!(resumed["checksum"], train("--steps 4")["checksum"]);
    assert_eq!(ledger(&workspace)["step_ends"]["points"][0]["step"], 3);
}

#[test]
fn running_out_of_memory_leaves_a_report_and_a_bad_path_fails_at_once() {
    let workspace = Workspace::new();
    let train = |flags| workspace.run(&format!("train {} --device cpu {flags}", RECIPES[3]));
    train("--budget 100KiB --report memory.html").assert_fails(3, "out of memory");
    assert!(ledger(&workspace)["refused"].is_array());
    train("--report verse.txt").assert_fails(2, "ends in .html");
    train("--steps 99999999 --report absent/a.html").assert_fails(1, "cannot write absent/a.html");
}
