//! Times every op, forward and backward. `compare_ops.py` puts PyTorch's times beside these.

mod layers;
mod measure;
mod row;
mod tensors;

use std::error::Error;
use std::io::{self, Write};

use clap::{Parser, Subcommand};
use gpu_tensor::{DType, Device, DeviceBuilder};

use measure::Trial;
use row::{Row, Rows};

const TYPES: [DType; 2] = [DType::F32, DType::Bf16];
/// The most times as long that ten times the size may take.
const MAX_GROWTH: f64 = 15.0;

/// Times every op, forward and backward.
#[derive(Parser)]
struct Arguments {
    /// cuda:N, cpu, or auto for the first GPU if there is one
    #[arg(long, default_value = "auto", global = true)]
    device: DeviceBuilder,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print each case, which is a row in one type, as a line of JSON
    List,
    /// Time these cases, counted from 0, and print a line of JSON for each
    Time { cases: Vec<usize> },
    /// Run these cases once, for a profiler
    Run { cases: Vec<usize> },
    /// Time indexing, sorting and scanning at this size and at ten times it
    Growth { size: usize },
}

fn table() -> Vec<Row> {
    let mut rows = Rows::default();
    tensors::add_all(&mut rows);
    tensors::growing(&mut rows, 1 << 20);
    layers::add_all(&mut rows);
    rows.0
}

/// Returns whether every row's growth is within the limit.
fn growth(size: usize, device: &Device) -> Result<bool, Box<dyn Error>> {
    let [mut small, mut large] = [Rows::default(), Rows::default()];
    tensors::growing(&mut small, size);
    tensors::growing(&mut large, 10 * size);
    let time = |row| Trial::new(row, DType::F32, device)?.measure(device).map(|took| took.total_us);
    let (mut out, mut worst) = (io::stdout(), 0f64);
    writeln!(out, "| Op | Time, us | At ten times the size | Ratio |\n|---|--:|--:|--:|")?;
    for (small, large) in small.0.iter().zip(&large.0) {
        let (name, small, large) = (&small.name, time(small)?, time(large)?);
        writeln!(out, "| {name} | {small:.0} | {large:.0} | {:.1} |", large / small)?;
        worst = worst.max(large / small);
    }
    Ok(worst <= MAX_GROWTH)
}

fn main() -> Result<(), Box<dyn Error>> {
    let (Arguments { device, command }, rows, mut out) =
        (Arguments::parse(), table(), io::stdout());
    let all = Vec::from_iter(rows.iter().flat_map(|row| TYPES.map(|dtype| (row, dtype))));
    let trial = |case: usize, device: &Device| -> Result<_, Box<dyn Error>> {
        let &(row, dtype) =
            all.get(case).ok_or_else(|| format!("there are {} cases", all.len()))?;
        Ok(Trial::new(row, dtype, device)?)
    };
    match command {
        Command::List => {
            for (row, dtype) in &all {
                writeln!(out, "{}", serde_json::json!({ "row": row, "dtype": dtype.to_string() }))?;
            }
        }
        Command::Time { cases } => {
            let device = device.open()?;
            for case in cases {
                writeln!(
                    out,
                    "{}",
                    serde_json::to_string(&trial(case, &device)?.measure(&device)?)?
                )?;
            }
        }
        Command::Run { cases } => {
            let device = device.open()?;
            for case in cases {
                trial(case, &device)?.run()?;
            }
            device.synchronize()?;
        }
        Command::Growth { size } => {
            if !growth(size, &device.open()?)? {
                return Err(format!("some op took over {MAX_GROWTH} times as long").into());
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// They compute nothing, or only hold or stand behind ops that have rows.
    const NOT_OPS: &str = "from_bytes from_slice to_device detach with_grad Sequential evaluate \
                           clip_grad_norm clip_grad_value lstm_span gru_span BasicBlock ResNet \
                           ResNet50 autocast";

    /// The op or the layer that a line of `api/` declares.
    fn declared(line: &str) -> Option<&str> {
        let (owner, item) = line.split_once(": ")?;
        if let Some(layer) = item.strip_prefix("impl Layer for ") {
            return Some(layer);
        }
        let (name, signature) = item.strip_prefix("pub fn ")?.split_once(['(', '<'])?;
        let (_, result) = signature.rsplit_once(") -> Result<")?;
        let is_method = ["Tensor", "Generator"].contains(&owner);
        let is_function =
            owner.rsplit("::").next() == Some(name) && !owner.starts_with("safetensors");
        let gives_tensors =
            ["Self", "Tensor", "State", "Normalized"].iter().any(|it| result.contains(it));
        (is_method && gives_tensors && (owner == "Tensor" || result.contains("Tensor"))
            || is_function && gives_tensors)
            .then_some(name)
    }

    #[test]
    fn every_public_op_and_layer_has_a_row() {
        // `BatchNorm2d` is `batch_norm`, and `conv1d` is `conv`.
        let plain = |name: &str| name.to_lowercase().replace('_', "");
        let ops =
            Vec::from_iter(table().iter().map(|row| plain(row.name.split(',').next().unwrap())));
        let has_row = |name: &str| {
            let name = plain(name);
            ["", "1d", "2d"].iter().any(|axes| {
                ops.iter().any(|op| *op == name.clone() + axes || op.clone() + axes == name)
            })
        };
        let api = [
            include_str!("../../../../api/gpu-tensor.txt"),
            include_str!("../../../../api/gpu-nn.txt"),
        ];
        let names = Vec::from_iter(api.into_iter().flat_map(str::lines).filter_map(declared));
        assert!(names.len() > 150, "only {} ops were found", names.len());
        let is_missing =
            |name: &&str| !has_row(name) && !NOT_OPS.split(' ').any(|other| other == *name);
        assert_eq!(Vec::from_iter(names.into_iter().filter(is_missing)), [""; 0]);
    }

    #[test]
    fn every_row_runs_in_both_types() {
        let device = Device::dry_run().open().unwrap();
        for (row, dtype) in table().iter().flat_map(|row| TYPES.map(|dtype| (row, dtype))) {
            let results = Trial::new(row, dtype, &device).and_then(|trial| trial.run());
            assert!(results.is_ok(), "{} in {dtype}: {results:?}", row.name);
        }
    }
}
