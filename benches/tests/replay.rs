//! The `replay` program, run as a user would run it.

use serde_json::Value;
use std::{fmt::Write, fs, path::Path, process::Command};

const MIB: u64 = 1 << 20;

struct Outcome {
    status: i32,
    report: Value,
    errors: String,
}

impl Outcome {
    fn number(&self, field: &str) -> u64 {
        self.report[field].as_u64().unwrap_or_else(|| panic!("no {field}: {}", self.errors))
    }
}

fn replay_file(file: &Path, options: &[&str]) -> Outcome {
    let output =
        Command::new(env!("CARGO_BIN_EXE_replay")).arg(file).args(options).output().unwrap();
    Outcome {
        status: output.status.code().unwrap(),
        report: serde_json::from_slice(&output.stdout).unwrap_or_default(),
        errors: String::from_utf8(output.stderr).unwrap(),
    }
}

fn replay(contents: impl AsRef<[u8]>, options: &[&str]) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("input");
    fs::write(&file, contents).unwrap();
    replay_file(&file, options)
}

#[test]
fn training_traces_fit_their_live_peak_and_move_under_a_quarter() {
    for (name, peak) in
        [("conv-sweep", 3870), ("resnet50-multiscale", 7567), ("gpt2-varlen", 14_555)]
    {
        let file = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("traces/{name}.trace.xz"));
        let tight = replay_file(&file, &["--budget", "peak"]);
        let live = tight.number("peak_live_bytes");
        assert_eq!((tight.status, tight.number("failures")), (0, 0));
        assert!(live.abs_diff(peak * MIB) < MIB, "{name}: {live}");
        assert!(tight.number("peak_reserved_bytes") < live + 2 * MIB);
        assert!(tight.number("moved_bytes") <= tight.number("allocated_bytes") / 4);

        let free = replay_file(&file, &[]);
        assert!(free.number("peak_reserved_bytes") <= live + live / 20 + 32 * MIB);
    }
}

#[test]
fn real_memory_keeps_its_contents_and_reports_as_the_dry_run() {
    let mut table = String::from("id,lower,upper,size\n");
    for id in 0..400 {
        writeln!(table, "{id},{id},{},{}", id + 1 + id * 37 % 61, id * 104_729 % 900_001).unwrap();
    }
    let [cpu, dry_run] =
        ["cpu", "dry-run"].map(|device| replay(&table, &["--budget=peak", "--device", device]));
    assert_eq!((cpu.status, &cpu.report), (0, &dry_run.report), "{}", cpu.errors);
    assert!(cpu.number("moved_bytes") > 0);
}

#[test]
fn a_table_frees_first_at_equal_times_whatever_its_column_order() {
    let table = "size,id,upper,lower\r\n512,\"b,1\",9,5\r\n1024,a,5,0\r\n9999,never,3,3\r\n";
    let outcome = replay(table, &[]);
    assert_eq!(
        (outcome.number("peak_live_bytes"), outcome.number("allocated_bytes")),
        (1024, 1536)
    );
}

#[test]
fn requests_that_do_not_fit_are_counted_and_exit_with_3() {
    let trace = "a x 600\na y 600\nf y\n\nf x\na x 1024\na z 18446744073709551615\n";
    let outcome = replay(trace, &["--budget", "1KiB"]);
    assert_eq!((outcome.status, outcome.number("failures")), (3, 2));
    assert!(outcome.errors.contains("input:2: out of memory"), "{}", outcome.errors);
    assert_eq!(replay(trace, &["--budget", "peak"]).number("failures"), 1);
}

#[test]
fn bad_files_are_named_with_their_line_and_exit_with_2() {
    let cases: [(&[u8], &str); 12] = [
        (b"", "input holds no requests"),
        (b"a 1 8\nmalloc 8\n", "input:2: expected `a ID BYTES` or `f ID`"),
        (b"a 1 -8\n", "input:1: \"-8\" is not a number of bytes"),
        (b"a 1 8\na 1 8\n", "input:2: block 1 is allocated while it is live"),
        (b"a 1 8\nf 1\nf 1\n", "input:3: block 1 is freed while it is not live"),
        (b"a 1 8\n\xff\n", "input:2: this is not text"),
        (b"\xfd7zXZ\0\0\0", "cannot decompress"),
        (b"id,lower,size\n", "input:1: no `upper` column"),
        (b"id,lower,upper,size\n0,1,2\n", "input:2: expected 4 fields, found 3"),
        (b"id,lower,upper,size\r\n0,1,2,8\r\n\r\n1,x,2,8\r\n", "input:4: \"x\" is not a time"),
        (b"id,lower,upper,size\n0,1,2,8\n1,1,2,1e3\n", "input:3: \"1e3\" is not a number"),
        (b"id,lower,upper,size\n0,5,2,8\n", "input:2: the block ends at 2"),
    ];
    for (contents, message) in cases {
        let outcome = replay(contents, &[]);
        assert!(outcome.status == 2 && outcome.errors.contains(message), "{}", outcome.errors);
    }
    let missing = replay_file(Path::new("no-such.trace"), &[]);
    assert!(missing.status == 2 && missing.errors.contains("cannot read no-such.trace"));
}

#[test]
fn bad_options_exit_with_2_and_a_missing_card_with_1() {
    for (option, status) in [("--budget=lots", 2), ("--device=tpu", 2), ("--device=cuda:999", 1)] {
        assert_eq!(replay("a 0 1\n", &[option]).status, status, "{option}");
    }
}
