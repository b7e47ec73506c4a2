//! `gpu-train doctor`: what this machine has, whether it works, and what to install.

mod training;
mod trials;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use clap::Args;
use cuda_sys::nccl::Nccl;
use cuda_sys::nvrtc::Compiler;
use cuda_sys::{Context, Stream, cublaslt, cudnn};
use gpu_tensor::{ByteSize, Device, DeviceBuilder, Precision};

use trials::Outcome;

#[derive(Args)]
pub struct Options {
    /// List every place where a missing library was sought
    #[arg(long)]
    verbose: bool,
}

/// What was found so far.
#[derive(Default)]
struct Findings {
    /// Whether something that is there cannot be used. Having no GPU is no fault.
    has_fault: bool,
    advice: Vec<String>,
    /// The wheels of the libraries that are missing.
    wheels: Vec<String>,
    is_verbose: bool,
}

pub fn run(is_verbose: bool) -> ExitCode {
    let mut findings = Findings { is_verbose, ..Findings::default() };
    row("gpu-train", env!("CARGO_PKG_VERSION"));
    let cards = findings.cards();
    if let Some(card) = cards.first() {
        findings.libraries(card, cards.len());
    }
    let trials: Vec<_> = cards.iter().map(|card| findings.trials(card, cards.len())).collect();
    say("\nSelf-test");
    findings.test("cpu", Device::cpu(), Ok(()));
    for (card, trials) in cards.iter().zip(trials) {
        findings.test(&format!("cuda:{}", card.ordinal()), Device::cuda(card.ordinal()), trials);
    }

    if !findings.wheels.is_empty() {
        let wheels = findings.wheels.join(" ");
        findings.advice.push(format!(
            "Install what is missing in an active Python environment, or set CUDA_HOME to a \
             toolkit:\n  pip install {wheels}"
        ));
    }
    if findings.advice.is_empty() && !findings.has_fault {
        findings.advice.push("All is in order.".into());
    }
    findings.advice.iter().for_each(|advice| say(format_args!("\n{advice}")));
    if findings.has_fault { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

/// Writes at once, so that a library that hangs or crashes leaves the lines before it.
fn say(line: impl Display) {
    let _ = writeln!(io::stdout(), "{line}");
}

fn row(name: &str, text: impl Display) {
    say(format_args!("{name:10} {}", text.to_string().replace('\n', "\n           ")));
}

fn abilities(card: &Context) -> String {
    let cards = card.architecture();
    let acting = card.acts_as().map(|arch| format!("acting as sm_{arch}, ")).unwrap_or_default();
    let products = match cards.has_bf16_and_tf32 {
        true => "tensor cores for bf16 and TF32",
        false => "bf16 and TF32 are multiplied in f32",
    };
    let kib = cards.shared_bytes >> 10;
    format!("{acting}{}: {products}; {kib} KiB of shared memory a block", cards.name)
}

impl Findings {
    fn fault(&mut self, name: &str, error: impl Display) {
        self.has_fault = true;
        row(name, format_args!("FAILED: {error}"));
    }

    fn cards(&mut self) -> Vec<Context> {
        const DRIVER: &str = "NVIDIA's driver, version 525 or later";
        match cuda_sys::driver_version().and_then(|v| Ok((v, cuda_sys::driver_path()?))) {
            Ok(((major, minor), path)) => {
                row("driver", format_args!("for CUDA {major}.{minor}  {}", path.display()));
            }
            Err(error @ cuda_sys::Error::MissingLibrary { .. }) => {
                row("driver", error);
                self.advice.push(format!(
                    "Training will use the CPU. For a GPU, install {DRIVER}.\n\
                     In a container, pass the GPU in, as with `docker run --gpus all`."
                ));
                return Vec::new();
            }
            Err(error) => {
                self.fault("driver", error);
                self.advice.push(format!("Install {DRIVER}."));
                return Vec::new();
            }
        }
        let count = cuda_sys::device_count();
        match &count {
            Ok(0) => {
                row("cards", "none");
                let advice =
                    "Training will use the CPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.";
                self.advice.push(advice.into());
            }
            Ok(_) => {}
            Err(error) => {
                self.fault("cards", error);
                self.advice.push("Check nvidia-smi. A new driver needs a reboot.".into());
            }
        }
        (0..count.unwrap_or(0)).filter_map(|ordinal| self.card(ordinal)).collect()
    }

    fn card(&mut self, ordinal: usize) -> Option<Context> {
        let name = format!("cuda:{ordinal}");
        let opened = Context::new(ordinal).and_then(|card| Ok((card.memory_info()?, card)));
        let (memory, card) = opened.map_err(|error| self.fault(&name, error)).ok()?;
        let [free, total] = [memory.free, memory.total].map(ByteSize);
        row(&name, format_args!("{}, sm_{}, {free} free of {total}", card.name(), card.arch()));
        row("", abilities(&card));
        Some(card)
    }

    /// Each is loaded as training on `card` would load it.
    fn libraries(&mut self, card: &Context, cards: usize) {
        let packages = card.packages();
        let found = |(major, minor, patch), path: &Path| {
            format!("{major}.{minor}.{patch}  {}", path.display())
        };
        say("\nLibraries");
        let nvrtc = Compiler::load_for_card(card).map(|(nvrtc, _)| {
            format!("{}.{}  {}", nvrtc.version().0, nvrtc.version().1, nvrtc.path().display())
        });
        self.library("NVRTC", nvrtc, "a GPU needs it", Some(packages.nvrtc));
        let cublas = cublaslt::Handle::new(card).map(|it| found(it.version(), it.path()));
        self.library("cuBLASLt", cublas, "a GPU needs it", Some(packages.cublaslt));
        let cudnn = Stream::new(card).and_then(|stream| cudnn::Handle::new(&stream));
        let cudnn = cudnn.map(|it| found(it.version(), it.path()));
        self.library("cuDNN", cudnn, "convolutions are slower without it", Some(packages.cudnn));
        let nccl = Nccl::load().map(|it| found(it.version(), it.path()));
        self.library("NCCL", nccl, "only for several GPUs", (cards > 1).then_some(packages.nccl));
    }

    fn library(
        &mut self,
        name: &str,
        found: cuda_sys::Result<String>,
        need: &str,
        wheel: Option<String>,
    ) {
        match found {
            Ok(found) => row(name, found),
            Err(cuda_sys::Error::MissingLibrary { tried, .. }) => {
                let places: String = tried.iter().map(|place| format!("\n{place}")).collect();
                let places = if self.is_verbose { &places } else { " (--verbose says why)" };
                row(name, format_args!("no usable copy: {need}{places}"));
                self.wheels.extend(wheel);
            }
            Err(error) => self.fault(name, error),
        }
    }

    /// Runs each library on the card, and then trains. Gives the first failure that spoils it.
    fn trials(&mut self, card: &Context, cards: usize) -> Outcome<()> {
        say(format_args!("\nTrials on cuda:{}", card.ordinal()));
        let (device, packages) = (|| Device::cuda(card.ordinal()), card.packages());
        // Every later trial needs these two.
        self.library_trial("NVRTC", trials::nvrtc(card), packages.nvrtc)?;
        self.library_trial("cuBLASLt", trials::cublaslt(device()), packages.cublaslt)?;
        let mut verdict = self.library_trial("cuDNN", trials::cudnn(device()), packages.cudnn);
        if Nccl::load().is_ok() {
            let nccl = self.library_trial("NCCL", trials::nccl(device()), packages.nccl);
            verdict = verdict.and(if cards > 1 { nccl } else { Ok(()) });
        }
        // Only a host budget needs it.
        let _ = self.trial("link", trials::link(device()));
        let reference = training::reference()?;
        // Without tensor cores for it, TF32 is `f32` again.
        let tf32 = card.architecture().has_bf16_and_tf32.then_some(Precision::Tf32);
        for precision in [Some(Precision::F32), tf32, Some(Precision::Bf16)].into_iter().flatten() {
            let outcome = training::trial(device(), precision, &reference);
            verdict = verdict.and(self.trial(&precision.to_string(), outcome));
        }
        verdict
    }

    fn library_trial(&mut self, name: &str, outcome: Outcome, package: String) -> Outcome<()> {
        let advice = format!(
            "If the {name} above is at fault, try another copy:\n  pip install --upgrade {package}"
        );
        if outcome.is_err() && !self.wheels.contains(&package) && !self.advice.contains(&advice) {
            self.advice.push(advice);
        }
        self.trial(name, outcome)
    }

    fn trial(&self, name: &str, outcome: Outcome) -> Outcome<()> {
        let text = match &outcome {
            Ok(shown) => format!("ok: {shown}"),
            Err(error) => format!("failed: {}", self.shortened(error)),
        };
        row(&format!("  {name}"), text);
        outcome.map(drop).map_err(|error| format!("{name}: {error}").into())
    }

    /// A device passes if its `trials` did, and the self-test now does.
    fn test(&mut self, name: &str, device: DeviceBuilder, trials: Outcome<()>) {
        let start = Instant::now();
        match trials::self_test(device).and(trials) {
            Ok(()) => row(name, format_args!("passed in {:.2} s", start.elapsed().as_secs_f32())),
            Err(error) => self.fault(name, self.shortened(error)),
        }
    }

    fn shortened(&self, error: impl Display) -> String {
        let error = error.to_string();
        let first_line = error.lines().next().unwrap_or_default().trim_end_matches("; tried:");
        if self.is_verbose { error } else { first_line.into() }
    }
}
