//! What it costs to have recomputation on when there is room to spare.
//!
//! A shared host changes speed by more than that from one second to the next. So each workload is
//! built twice, the two take turns, and the figure is the median ratio of neighbouring steps.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use gpu_benches::{Case, UNTIMED_STEPS, Workload};
use gpu_tensor::{Device, DeviceBuilder, Result};

/// Then both sides start again, since `lstm` diverges if it trains for long.
const TURNS_A_MODEL: usize = 10;

/// Times workloads with recomputation on and off, and prints a Markdown table.
#[derive(Parser)]
struct Arguments {
    /// Workloads, each quoted with its keys, such as "wgan batchnorm=1"
    #[arg(required = true, value_parser = Case::parse)]
    cases: Vec<Case>,

    /// cuda:N, cpu or dry-run
    #[arg(long, default_value = "cuda:0")]
    device: DeviceBuilder,

    /// Launch every kernel by itself, never as part of a CUDA graph
    #[arg(long)]
    no_replay: bool,

    /// How many turns each side takes
    #[arg(long, value_name = "N", default_value_t = 41, value_parser = clap::value_parser!(u16).range(1..))]
    turns: u16,

    /// Seeds the weights and the data. On some, lstm diverges within 20 steps
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
}

struct Side {
    workload: Box<dyn Workload>,
    device: Device,
}

impl Side {
    fn new(case: &Case, builder: DeviceBuilder) -> gpu_train::Result<Self> {
        let device = builder.open()?;
        let mut side = Self { workload: case.build(&device)?, device };
        (0..UNTIMED_STEPS).try_for_each(|_| side.step().map(drop))?;
        Ok(side)
    }

    fn step(&mut self) -> Result<f64> {
        let start = Instant::now();
        (0..self.workload.updates_per_step()).try_for_each(|_| self.workload.update())?;
        self.device.synchronize()?;
        Ok(start.elapsed().as_secs_f64())
    }

    /// The seconds of a second step, since the first wins the caches back from the other side.
    fn turn(&mut self) -> Result<f64> {
        self.step()?;
        self.step()
    }
}

fn run(arguments: &Arguments, out: &mut impl Write) -> Result<(), Box<dyn std::error::Error>> {
    writeln!(out, "| Workload | Time, on / off | Quartiles | Bytes added to the peak |")?;
    writeln!(out, "|---|--:|--:|--:|")?;
    let turns = usize::from(arguments.turns);
    for case in &arguments.cases {
        let builder = arguments.device.clone().replay(!arguments.no_replay).seed(arguments.seed);
        let (mut ratios, mut added) = (Vec::new(), 0);
        while ratios.len() < turns {
            let mut on = Side::new(case, builder.clone().recompute(true))?;
            let mut off = Side::new(case, builder.clone().recompute(false))?;
            for _ in 0..TURNS_A_MODEL.min(turns - ratios.len()) {
                ratios.push(on.turn()? / off.turn()?);
            }
            added = on.device.memory().peak_live as i64 - off.device.memory().peak_live as i64;
        }
        ratios.sort_by(f64::total_cmp);
        let [low, median, high] = [1, 2, 3].map(|quarter| ratios[turns * quarter / 4]);
        writeln!(out, "| {case} | {median:.3} | {low:.3} to {high:.3} | {added} |")?;
    }
    Ok(())
}

fn main() -> ExitCode {
    run(&Arguments::parse(), &mut io::stdout())
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_workload_gets_a_row_with_its_ratio_and_its_peak() {
        let words = ["", "--device=dry-run", "--turns=12", "conv", "lstm-seq length=20"];
        let mut table = Vec::new();
        run(&Arguments::parse_from(words), &mut table).unwrap();
        let table = String::from_utf8(table).unwrap();
        assert_eq!(table.lines().count(), 4, "{table}");
        for row in table.lines().skip(2) {
            let cells: Vec<_> = row.split('|').map(str::trim).collect();
            assert!(cells[2].parse::<f64>().unwrap() > 0.0, "{row}");
            assert!(cells[4].parse::<i64>().unwrap() <= 256, "{row}");
        }
    }
}
