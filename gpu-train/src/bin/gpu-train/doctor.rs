//! `gpu-train doctor`: what this machine has, whether it works, and what to install.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use clap::Args;
use cuda_sys::nccl::Nccl;
use cuda_sys::nvrtc::Compiler;
use cuda_sys::{Context, Stream, cublaslt, cudnn};
use gpu_nn::functional::{ConvOptions, conv2d};
use gpu_tensor::{ByteSize, DType, Device, DeviceBuilder, Parameter, Tensor};

/// Room for a GPU's workspace, and for the self-test.
const BUDGET: ByteSize = ByteSize(128 << 20);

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
    wheels: Vec<&'static str>,
    is_verbose: bool,
}

pub fn run(is_verbose: bool) -> ExitCode {
    let mut findings = Findings { is_verbose, ..Findings::default() };
    row("gpu-train", env!("CARGO_PKG_VERSION"));
    let cards = findings.cards();
    if let Some(card) = cards.first() {
        findings.libraries(card, cards.len());
    }
    say("\nSelf-test");
    findings.test("cpu", Device::cpu());
    for card in &cards {
        findings.test(&format!("cuda:{}", card.ordinal()), Device::cuda(card.ordinal()));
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
        row(&name, format_args!("{}, sm_{}, {free} free of {total}", card.name(), arch(&card)));
        Some(card)
    }

    /// Each is loaded as training on `card` would load it.
    fn libraries(&mut self, card: &Context, cards: usize) {
        let takes_13 = card.driver_version().0 >= 13 && arch(card) >= 75;
        let [nvrtc_wheel, cublas_wheel, cudnn_wheel, nccl_wheel] = if takes_13 {
            ["nvidia-cuda-nvrtc", "nvidia-cublas", "nvidia-cudnn-cu13", "nvidia-nccl-cu13"]
        } else {
            [
                "nvidia-cuda-nvrtc-cu12",
                "nvidia-cublas-cu12",
                "nvidia-cudnn-cu12",
                "nvidia-nccl-cu12",
            ]
        };
        let found = |(major, minor, patch), path: &Path| {
            format!("{major}.{minor}.{patch}  {}", path.display())
        };
        say("\nLibraries");
        let nvrtc = Compiler::load_for(arch(card)).map(|nvrtc| {
            format!("{}.{}  {}", nvrtc.version().0, nvrtc.version().1, nvrtc.path().display())
        });
        self.library("NVRTC", nvrtc, "a GPU needs it", Some(nvrtc_wheel));
        let cublas = cublaslt::Handle::new(card).map(|it| found(it.version(), it.path()));
        self.library("cuBLASLt", cublas, "a GPU needs it", Some(cublas_wheel));
        let cudnn = Stream::new(card).and_then(|stream| cudnn::Handle::new(&stream));
        let cudnn = cudnn.map(|it| found(it.version(), it.path()));
        self.library("cuDNN", cudnn, "convolutions are slower without it", Some(cudnn_wheel));
        let nccl = Nccl::load().map(|it| found(it.version(), it.path()));
        self.library("NCCL", nccl, "only for several GPUs", (cards > 1).then_some(nccl_wheel));
    }

    fn library(
        &mut self,
        name: &str,
        found: cuda_sys::Result<String>,
        need: &str,
        wheel: Option<&'static str>,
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

    fn test(&mut self, name: &str, device: DeviceBuilder) {
        let start = Instant::now();
        match self_test(device) {
            Ok(()) => row(name, format_args!("passed in {:.2} s", start.elapsed().as_secs_f32())),
            Err(error) if self.is_verbose => self.fault(name, error),
            Err(error) => {
                let error = error.to_string();
                let first_line = error.lines().next().unwrap_or_default();
                self.fault(name, first_line.trim_end_matches("; tried:"));
            }
        }
    }
}

fn arch(card: &Context) -> u32 {
    let (major, minor) = card.compute_capability();
    10 * major + minor
}

/// Goes through each library, forward and backward, and then past the budget.
fn self_test(device: DeviceBuilder) -> Result<(), Box<dyn std::error::Error>> {
    let device = device.budget(BUDGET).open()?;
    let check = |what: &str, tensor: Option<&Tensor>, right: &[f32]| {
        let values = tensor.map_or(Ok(Vec::new()), Tensor::to_vec::<f32>)?;
        let close = values.iter().zip(right).filter(|&(value, right)| (value - right).abs() < 1e-3);
        if close.count() == right.len() {
            return Ok::<_, Box<dyn std::error::Error>>(());
        }
        Err(format!("{what} is {values:?}, and should be {right:?}").into())
    };
    let before = device.memory().live;
    {
        let counting = |shape: &[usize]| {
            let values: Vec<_> = (1..=shape.iter().product()).map(|n: usize| n as f32).collect();
            Tensor::from_slice(&values, shape, &device)
        };
        let kernel = Parameter::new(counting(&[1, 1, 2, 2])?)?;
        let image = counting(&[1, 1, 3, 3])?;
        let features = conv2d(&image, &kernel.tensor(), None, ConvOptions::default())?;
        check("a convolution", Some(&features), &[37.0, 47.0, 67.0, 77.0])?;
        let product = features.reshape(&[2, 2])?.matmul(&counting(&[2, 2])?)?;
        check("a matrix product", Some(&product), &[178.0, 262.0, 298.0, 442.0])?;
        let gradients = product.sum(..)?.backward()?;
        check("a gradient", gradients.get(&kernel), &[64.0, 84.0, 124.0, 144.0])?;
    }
    let too_large = Tensor::zeros(&[BUDGET.0], DType::F32, &device).and_then(Parameter::new);
    if !too_large.is_err_and(|error| error.is_out_of_memory()) {
        return Err("a tensor larger than the budget was not refused".into());
    }
    match device.memory().live {
        after if after == before => Ok(()),
        after => Err(format!("{after} bytes are live afterwards, and {before} were before").into()),
    }
}
