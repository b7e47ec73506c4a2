//! Runs one reference workload, and prints what it took as one JSON object.

use std::fs;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use gpu_benches::{Case, Report};
use gpu_tensor::{ByteSize, DeviceBuilder, Precision};
use gpu_train::Result;
use serde::Serialize;

/// Runs one reference workload, and prints what it took as one JSON object.
#[derive(Parser)]
#[command(after_help = after_help())]
struct Arguments {
    /// The workload
    name: String,

    /// Its sizes and switches
    #[arg(value_name = "KEY=VALUE")]
    keys: Vec<String>,

    /// cuda:N, cpu, dry-run, or auto for the first GPU if there is one
    #[arg(long, default_value = "auto")]
    device: DeviceBuilder,

    /// The most device memory to use, such as 512MiB
    #[arg(long, value_name = "SIZE")]
    budget: Option<ByteSize>,

    /// The most host memory for what does not fit the device
    #[arg(long, value_name = "SIZE")]
    host_budget: Option<ByteSize>,

    /// The arithmetic of matrix products and convolutions: f32, tf32 or bf16
    #[arg(long, default_value = "f32")]
    precision: Precision,

    /// Run out of memory rather than drop activations and recompute them
    #[arg(long)]
    no_recompute: bool,

    /// Store the result of every pointwise op
    #[arg(long)]
    no_fusion: bool,

    /// Launch every kernel by itself, never as part of a CUDA graph
    #[arg(long)]
    no_replay: bool,

    /// Untimed steps, which come first
    #[arg(long, value_name = "N", default_value_t = gpu_benches::UNTIMED_STEPS)]
    warm_up: usize,

    /// Timed steps
    #[arg(long, value_name = "N", default_value_t = 10)]
    steps: usize,

    /// Seeds the weights and the data
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

fn after_help() -> String {
    let cases: String = Case::all().map(|case| format!("  {case}\n")).collect();
    format!(
        "Workloads, with their keys and defaults:\n{cases}\n\
         Exit status: 0 done, 2 bad usage or input, 3 out of memory, 1 anything else."
    )
}

#[derive(Serialize)]
struct Output {
    workload: String,
    device: String,
    description: String,
    precision: String,
    /// Since the process started.
    first_step_done_ms: f64,
    host_peak_bytes: Option<usize>,
    #[serde(flatten)]
    report: Report,
}

/// The most memory that this process has had resident, where Linux says.
fn host_peak_bytes() -> Option<usize> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.trim().strip_suffix(" kB")?.parse::<usize>().ok()? * 1024)
}

fn run(arguments: Arguments, started: Instant) -> Result<Output> {
    let case = Case::parse(&format!("{} {}", arguments.name, arguments.keys.join(" ")))?;
    let mut builder = (arguments.device.seed(arguments.seed))
        .recompute(!arguments.no_recompute)
        .fusion(!arguments.no_fusion)
        .replay(!arguments.no_replay)
        .host_budget(arguments.host_budget.unwrap_or_default())
        .precision(arguments.precision);
    if let Some(budget) = arguments.budget {
        builder = builder.budget(budget);
    }
    let device = builder.open()?;
    if let Some(why) = device.why_no_gpu() {
        let _ = writeln!(io::stderr(), "running on the CPU, because no GPU can be used: {why}");
    }
    let report = case.measure_after(arguments.warm_up, &device, arguments.steps)?;
    Ok(Output {
        workload: case.to_string(),
        device: device.to_string(),
        description: device.description().to_owned(),
        precision: arguments.precision.to_string(),
        first_step_done_ms: (report.first_step_done - started).as_secs_f64() * 1e3,
        host_peak_bytes: host_peak_bytes(),
        report,
    })
}

fn print(output: &Output) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string(output)?)
}

fn main() -> ExitCode {
    let started = Instant::now();
    let (status, message) = match run(Arguments::parse(), started).map(|output| print(&output)) {
        Ok(Ok(())) => return ExitCode::SUCCESS,
        Ok(Err(error)) => (1, format!("cannot write the report: {error}")),
        Err(error) => (error.exit_status(), error.to_string()),
    };
    let _ = writeln!(io::stderr(), "error: {message}");
    ExitCode::from(status)
}
