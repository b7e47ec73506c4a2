//! Replays an allocation trace on the arena alone, and prints what it took as one JSON object.

mod pattern;
mod trace;

use clap::Parser;
use gpu_alloc::{Arena, Block, Builder, ByteSize, Error, Purpose, Result, Tag};
use pattern::Pattern;
use std::io::{self, Write};
use std::{path::PathBuf, process::ExitCode};
use trace::Step;

/// Replays an allocation trace on the arena, and prints what it took as one JSON object.
///
/// On real memory each block is filled with a pattern, which is checked when it is freed.
/// A request that fails is counted and skipped.
#[derive(Parser)]
#[command(
    after_help = "Exit status: 0 done, 2 bad usage or input, 3 out of memory, 1 anything else."
)]
struct Arguments {
    /// Lines of `a ID BYTES` and `f ID`, or a minimalloc table of `id,lower,upper,size`; plain or xz
    file: PathBuf,

    /// A size such as 512MiB, or `peak` for exactly the trace's live peak
    #[arg(long, value_name = "SIZE|peak", value_parser = Budget::parse)]
    budget: Option<Budget>,

    /// cuda:N, cpu or dry-run
    #[arg(long, default_value = "dry-run", value_parser = Device::parse)]
    device: Device,
}

#[derive(Clone, Copy)]
enum Budget {
    Peak,
    Size(ByteSize),
}

impl Budget {
    fn parse(text: &str) -> Result<Self, gpu_alloc::ParseSizeError> {
        if text == "peak" { Ok(Self::Peak) } else { text.parse().map(Self::Size) }
    }
}

#[derive(Clone, Copy)]
enum Device {
    Cuda(usize),
    Cpu,
    DryRun,
}

impl Device {
    fn parse(text: &str) -> Result<Self, &'static str> {
        match text {
            "cpu" => Ok(Self::Cpu),
            "dry-run" => Ok(Self::DryRun),
            _ => (text.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()))
                .map(Self::Cuda)
                .ok_or("expected cuda:N, cpu or dry-run"),
        }
    }

    fn open(self, builder: Builder) -> Result<(Arena, Box<dyn Pattern>)> {
        Ok(match self {
            Self::DryRun => (builder.dry_run()?, Box::new(pattern::Unchecked)),
            Self::Cpu => (builder.name("cpu").host()?, Box::new(pattern::OnHost::default())),
            Self::Cuda(ordinal) => {
                let stream = cuda_sys::Stream::new(&cuda_sys::Context::new(ordinal)?)?;
                let pattern = Box::new(pattern::OnCard::new(&stream)?);
                (builder.cuda(&stream)?, pattern)
            }
        })
    }
}

/// Returns the first request that did not fit, and its line.
fn replay(
    steps: &[Step],
    arena: &Arena,
    pattern: &mut dyn Pattern,
) -> Result<Option<(usize, Error)>> {
    let mut blocks: Vec<Option<(Block, usize)>> = Vec::new();
    let mut first_refused = None;
    for &step in steps {
        match step {
            Step::Allocate { bytes, line } => {
                match arena.allocate(bytes, Tag::here(Purpose::Other)) {
                    Ok(mut block) => {
                        pattern.fill(&mut block, line)?;
                        blocks.push(Some((block, line)));
                    }
                    Err(error @ Error::OutOfMemory(_)) => {
                        first_refused.get_or_insert((line, error));
                        blocks.push(None);
                    }
                    Err(error) => return Err(error),
                }
            }
            Step::Free { block } => {
                if let Some((block, line)) = blocks[block].take() {
                    pattern.check(&block, line)?;
                }
            }
        }
    }
    blocks.iter().flatten().try_for_each(|(block, line)| pattern.check(block, *line))?;
    Ok(first_refused)
}

/// An exit status and its message.
struct Failure(u8, String);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let full = matches!(&error, Error::Cuda(error) if error.is_out_of_memory());
        Self(if full { 3 } else { 1 }, error.to_string())
    }
}

fn run(Arguments { file, budget, device }: Arguments) -> Result<(), Failure> {
    let steps = trace::read(&file).map_err(|message| Failure(2, message))?;
    let (arena, mut pattern) = device.open(match budget {
        None => Arena::builder(),
        Some(Budget::Size(size)) => Arena::builder().budget(size),
        Some(Budget::Peak) => Arena::builder().budget(ByteSize(trace::peak(&steps))),
    })?;
    let first_refused = replay(&steps, &arena, pattern.as_mut())?;
    let file = file.display();
    if let Some(line) = pattern.first_damaged()? {
        return Err(Failure(1, format!("{file}:{line}: this block's contents changed")));
    }

    let stats = arena.stats();
    let report = serde_json::json!({
        "peak_live_bytes": stats.peak_live,
        "peak_reserved_bytes": stats.peak_reserved,
        "allocated_bytes": stats.allocated_bytes,
        "moved_bytes": stats.moved_bytes,
        "failures": stats.failures,
    });
    writeln!(io::stdout(), "{report}")
        .map_err(|error| Failure(1, format!("cannot write the report: {error}")))?;
    first_refused.map_or(Ok(()), |(line, error)| Err(Failure(3, format!("{file}:{line}: {error}"))))
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(Failure(status, message)) => {
            eprintln!("error: {message}");
            ExitCode::from(status)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn a_training_trace_replays_intact_on_the_gpu_as_on_a_dry_run() {
        let file = include_bytes!("../../../traces/conv-sweep.trace.xz");
        let steps = trace::parse("conv-sweep", file).unwrap();
        let [gpu, dry_run] = [Device::Cuda(0), Device::DryRun].map(|device| {
            let builder = Arena::builder().budget(ByteSize(trace::peak(&steps)));
            let (arena, mut pattern) = device.open(builder).unwrap();
            assert!(replay(&steps, &arena, pattern.as_mut()).unwrap().is_none());
            assert_eq!(pattern.first_damaged().unwrap(), None);
            arena.stats()
        });
        assert_eq!(gpu, dry_run);
    }
}
