//! Pointwise ops and reductions over 1 GiB on card 0, each beside the driver's own copy.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Instant;

use cuda_sys::{Context, DeviceBuffer, Stream};
use gpu_tensor::{DType, Device, Result, Tensor};

const BYTES: usize = 1 << 30;
const ELEMENTS: usize = BYTES / size_of::<f32>();
const SIDE: usize = ELEMENTS.isqrt();
const NARROW: usize = 64;

/// `x` and `y` are square and hold [`BYTES`] each. `v` is as long as a side.
struct Operands {
    x: Tensor,
    y: Tensor,
    v: Tensor,
}

impl Operands {
    fn new(side: usize, device: &Device) -> Result<Self> {
        let random = |shape: &[usize]| Tensor::rand(shape, DType::F32, device)?.detach();
        Ok(Self { x: random(&[side, side])?, y: random(&[side, side])?, v: random(&[side])? })
    }

    fn narrow(&self) -> Result<Tensor> {
        self.x.reshape(&[self.x.len() / NARROW, NARROW])
    }
}

/// A name, how many large operands it reads, and the op.
type Case = (&'static str, usize, fn(&Operands) -> Result<Tensor>);

const CASES: &[Case] = &[
    ("scale", 1, |o| &o.x * 2.0),
    ("add", 2, |o| &o.x + &o.y),
    ("chain of 5 cheap ops", 2, |o| ((&o.x * 2.0 + &o.y)?.relu()? - 1.0)? * &o.x),
    ("chain with sigmoid and tanh", 2, |o| (o.x.sigmoid()? * o.y.tanh())? + 1.0),
    ("broadcast a row", 1, |o| &o.x + &o.v),
    ("broadcast a column", 1, |o| &o.x * o.v.unsqueeze(1)),
    ("outer product", 0, |o| o.v.unsqueeze(1)? * &o.v),
    ("sum each row", 1, |o| o.x.sum(1)),
    ("sum each column", 1, |o| o.x.sum(0)),
    ("sum each row of 64", 1, |o| o.narrow()?.sum(1)),
    ("sum each of 64 columns", 1, |o| o.narrow()?.sum(0)),
    ("sum all", 1, |o| o.x.sum(..)),
    ("max of all", 1, |o| o.x.max(..)),
    ("sum of squared differences", 2, |o| (&o.x - &o.y)?.square()?.sum(..)),
    ("matrix times vector", 1, |o| o.x.matmul(&o.v)),
];

/// The seconds that `queue` takes: the median of a few bursts, long enough to hide the wait.
fn seconds(mut queue: impl FnMut() -> Result<()>, wait: impl Fn() -> Result<()>) -> Result<f64> {
    const BURST: u32 = 10;
    queue()?;
    wait()?;
    let mut times = [0.0; 5];
    for time in &mut times {
        let start = Instant::now();
        (0..BURST).try_for_each(|_| queue())?;
        wait()?;
        *time = (start.elapsed() / BURST).as_secs_f64();
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

/// Bytes read and written a second.
fn copy_rate() -> Result<f64> {
    let context = Context::new(0)?;
    let stream = Stream::new(&context)?;
    let (from, to) = (DeviceBuffer::new(&context, BYTES)?, DeviceBuffer::new(&context, BYTES)?);
    // SAFETY: both buffers hold `BYTES`, and `seconds` waits for the copies before they are freed.
    let copy = || Ok(unsafe { stream.copy(to.address(), from.address(), BYTES) }?);
    Ok(2.0 * BYTES as f64 / seconds(copy, || Ok(stream.synchronize()?))?)
}

fn run(out: &mut impl Write) -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::cuda(0).open()?;
    let copy_rate = copy_rate()?;
    writeln!(out, "{}: a copy runs at {:.0} GB/s\n", device.description(), copy_rate / 1e9)?;
    writeln!(out, "| Op | ms | GB/s | Share of the copy rate |\n| --- | --: | --: | --: |")?;
    let operands = Operands::new(SIDE, &device)?;
    for (name, reads, op) in CASES {
        let bytes = reads * BYTES + op(&operands)?.len() * size_of::<f32>();
        let seconds = seconds(|| op(&operands)?.realize(), || device.synchronize())?;
        let rate = bytes as f64 / seconds;
        let (ms, share) = (seconds * 1e3, 100.0 * rate / copy_rate);
        writeln!(out, "| {name} | {ms:.3} | {:.0} | {share:.0}% |", rate / 1e9)?;
    }
    Ok(())
}

fn main() -> ExitCode {
    run(&mut io::stdout())
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_op_is_launched_and_stores_nothing_large_but_its_result() -> Result<()> {
        let device = Device::dry_run().open()?;
        let operands = Operands::new(SIDE, &device)?;
        for (name, _, op) in CASES {
            device.reset_peak();
            let (live, launches) = (device.memory().live, device.activity().launches);
            let result = op(&operands)?;
            result.realize()?;
            assert!(device.activity().launches > launches, "{name}");
            let scratch = device.memory().peak_live - live - result.len() * size_of::<f32>();
            assert!(scratch < BYTES / 100, "{name}: {scratch}");
        }
        Ok(())
    }
}
