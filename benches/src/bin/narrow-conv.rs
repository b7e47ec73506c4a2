//! Times the narrow Conv1d kernels against cuDNN, and shows which of them the rule picks.

use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use gpu_tensor::fused::{ConvOptions, Padding, conv};
use gpu_tensor::{Backward, DType, Device, DeviceBuilder, NarrowConv, Precision, Result, Tensor};

const REPEATS: u32 = 5;

/// Prints a Markdown table of microseconds for the forward pass, the input's gradient, and the
/// weight's and bias's gradients.
#[derive(Parser)]
struct Options {
    /// The GPU's ordinal.
    #[arg(long, default_value_t = 0)]
    gpu: usize,
    /// On both sides; at most 128.
    #[arg(long, value_delimiter = ',', default_value = "8,32,64,128", value_parser = clap::value_parser!(u32).range(1..=128))]
    channels: Vec<u32>,
    /// At most 7.
    #[arg(long, value_delimiter = ',', default_value = "2,3,7", value_parser = clap::value_parser!(u32).range(1..=7))]
    kernel_sizes: Vec<u32>,
    #[arg(long, value_delimiter = ',', default_value = "250,2001,50000", value_parser = clap::value_parser!(u32).range(1..))]
    lengths: Vec<u32>,
    #[arg(long, default_value_t = 16)]
    dilation: usize,
    /// The batch is what gives the input about this many elements.
    #[arg(long, default_value_t = 1 << 24)]
    elements: usize,
}

#[derive(Clone, Copy)]
struct Case {
    batch: usize,
    channels: usize,
    kernel_size: usize,
    length: usize,
    dilation: usize,
}

impl Case {
    /// The mean microseconds of each pass, after one run of it.
    fn time(self, device: &Device) -> Result<[f64; 3]> {
        let Self { batch, channels, kernel_size, length, dilation } = self;
        let random = |shape: &[usize]| Tensor::randn(shape, DType::F32, device)?.with_grad();
        let input = random(&[batch, channels, length])?;
        let (weight, bias) = (random(&[channels, channels, kernel_size])?, random(&[channels])?);
        let options = ConvOptions::<1>::new().dilation(dilation).padding(Padding::Causal);
        let forward = || conv(&input, &weight, Some(&bias), options);
        let output = forward()?;
        let seed = output.detach()?;
        let backward = |wanted: &[&Tensor]| {
            let pass = Backward::seeded(&output, seed.clone()).keep_graph(true);
            pass.wanting(wanted.iter().copied()).run()?.realize()
        };
        let time = |pass: &dyn Fn() -> Result<()>| -> Result<f64> {
            pass()?;
            device.synchronize()?;
            let start = Instant::now();
            (0..REPEATS).try_for_each(|_| pass())?;
            device.synchronize()?;
            Ok((start.elapsed() / REPEATS).as_secs_f64() * 1e6)
        };
        Ok([
            time(&|| forward()?.realize())?,
            time(&|| backward(&[&input]))?,
            time(&|| backward(&[&weight, &bias]))?,
        ])
    }

    /// Only the narrow kernels take no scratch, so a dry run's peak shows the rule's choice.
    fn rule_picks_narrow(self, precision: Precision) -> Result<bool> {
        let peak = |choice| -> Result<_> {
            let device = Device::dry_run().precision(precision).narrow_conv(choice).open()?;
            self.time(&device)?;
            Ok(device.memory().peak_live)
        };
        Ok(peak(NarrowConv::Auto)? == peak(NarrowConv::Always)?)
    }
}

/// Fills the kernel cache side by side, since compiling takes longer than all the timing.
fn compile(narrow: &DeviceBuilder, cases: &[Case]) -> Result<()> {
    let filters = cases.chunk_by(|a, b| (a.channels, a.kernel_size) == (b.channels, b.kernel_size));
    std::thread::scope(|scope| {
        let start = |cases: &[Case]| {
            let small = Case { batch: 1, length: 1, ..cases[0] };
            scope.spawn(move || small.time(&narrow.clone().open()?).map(drop))
        };
        let threads: Vec<_> = filters.map(start).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("compiling does not panic"))
    })
}

fn sweep(options: &Options) -> Result<()> {
    let mut cases = Vec::new();
    for channels in options.channels.iter().map(|&channels| channels as usize) {
        for kernel_size in options.kernel_sizes.iter().map(|&size| size as usize) {
            for length in options.lengths.iter().map(|&length| length as usize) {
                let batch = options.elements.div_ceil(channels * length);
                cases.push(Case {
                    batch,
                    channels,
                    kernel_size,
                    length,
                    dilation: options.dilation,
                });
            }
        }
    }

    println!("| Precision | Channels | Kernel | Length | Narrow | cuDNN | Speed-up | Rule |");
    println!("|---|---|---|---|---|---|---|---|");
    for precision in [Precision::F32, Precision::Tf32] {
        // Building graphs would fall inside the few repeats that are timed.
        let plain = Device::cuda(options.gpu).precision(precision).replay(false);
        let gpu = |choice| plain.clone().narrow_conv(choice);
        compile(&gpu(NarrowConv::Always), &cases)?;
        let devices = [gpu(NarrowConv::Always).open()?, gpu(NarrowConv::Never).open()?];
        for case in &cases {
            let times = [case.time(&devices[0])?, case.time(&devices[1])?];
            let speed_up = times[1].iter().sum::<f64>() / times[0].iter().sum::<f64>();
            let [narrow, cudnn] = times.map(|[a, b, c]| format!("{a:.0} + {b:.0} + {c:.0}"));
            let picks_narrow = case.rule_picks_narrow(precision)?;
            let pick = if picks_narrow { "narrow" } else { "cuDNN" };
            let verdict = if picks_narrow == (speed_up >= 1.0) { "" } else { " (slower)" };
            let Case { channels, kernel_size, length, .. } = case;
            println!(
                "| {precision:?} | {channels} | {kernel_size} | {length} | {narrow} | {cudnn} \
                 | {speed_up:.2} | {pick}{verdict} |"
            );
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
