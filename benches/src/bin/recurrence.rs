//! Times recurrent layers with their weights in registers, step by step, and as the rule chooses.
//! It prints a line of JSON for each case, which `benches/recurrence.py` sets beside cuDNN.

use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use gpu_nn::{Gru, Lstm};
use gpu_tensor::{DType, Device, Precision, Result, Tensor};

/// The first two runs compile kernels and capture graphs.
const RUNS: usize = 5;

/// Times a pass forward and back through one recurrent layer, on a GPU.
#[derive(Parser)]
struct Options {
    #[arg(long, value_delimiter = ',', default_value = "64,256,512,1024")]
    widths: Vec<usize>,
    #[arg(long, value_delimiter = ',', default_value = "8,64,256,1024")]
    batches: Vec<usize>,
    #[arg(long, default_value_t = 128)]
    length: usize,
}

/// The least microseconds for a time step, with as many inputs as hidden units.
fn time(cell: &str, shape: [usize; 3], device: &Device) -> Result<f64> {
    let (input, width) = (Tensor::randn(&shape, DType::F32, device)?.detach()?, shape[2]);
    let forward: Box<dyn Fn() -> Result<Tensor>> = if cell == "lstm" {
        let lstm = Lstm::new(width, width, device)?;
        Box::new(move || Ok(lstm.forward(&input, None)?.0))
    } else {
        let gru = Gru::new(width, width, device)?;
        Box::new(move || Ok(gru.forward(&input, None)?.0))
    };
    (0..RUNS).try_fold(f64::INFINITY, |least, _| {
        let start = Instant::now();
        forward()?.square()?.mean(..)?.backward()?.realize()?;
        device.synchronize()?;
        Ok(least.min(start.elapsed().as_secs_f64() * 1e6 / shape[0] as f64))
    })
}

fn sweep(Options { widths, batches, length }: &Options) -> Result<()> {
    for precision in [Precision::F32, Precision::Tf32, Precision::Bf16] {
        for cell in ["lstm", "gru"] {
            let gpu = || Device::cuda(0).precision(precision);
            let devices = [
                gpu().open()?,
                gpu().recur_on_chip(true).open()?,
                gpu().recur_on_chip(false).open()?,
            ];
            for (&width, &batch) in
                widths.iter().flat_map(|width| batches.iter().map(move |batch| (width, batch)))
            {
                let [ours, on_chip, by_steps] =
                    devices.each_ref().map(|device| time(cell, [*length, batch, width], device));
                let line = serde_json::json!({
                    "cell": cell, "precision": precision.to_string(), "length": length, "batch": batch, "width": width,
                    "ours": ours?, "on_chip": on_chip?, "by_steps": by_steps?,
                });
                println!("{line}");
            }
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    match sweep(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
