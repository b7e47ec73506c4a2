//! The options that every recipe takes.

use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{ArgMatches, Args, FromArgMatches};
use cuda_sys::Context;
use gpu_tensor::{ByteSize, Device, DeviceBuilder, DeviceKind, ParseDeviceError, Precision};
use gpu_train::formats::Budget;
use gpu_train::{Error, Rank, Result};

use crate::say;

const MAX_STEPS: u64 = 100_000_000;
pub const MAX_BATCH: usize = 1 << 20;

/// Where a run happens, and what it shows. None of this changes what is learned.
#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// What to train on
    #[arg(long, value_name = "PATH", required = true)]
    pub data: Option<PathBuf>,

    /// The folder for the checkpoint and the metrics [default: nothing is saved]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,

    /// Carry on from the checkpoint in --out, if there is one, with its flags unless given again
    #[arg(long, requires = "out")]
    pub resume: bool,

    /// Replace an earlier run in --out
    #[arg(long, requires = "out", conflicts_with = "resume")]
    pub overwrite: bool,

    /// Steps between checkpoints [default: a minute's worth]
    #[arg(long, value_name = "N", requires = "out", value_parser = up_to(MAX_STEPS))]
    pub save_every: Option<usize>,

    /// Steps between measures on held-out data [default: only at the end]
    #[arg(long, value_name = "N", value_parser = up_to(MAX_STEPS))]
    pub validate_every: Option<usize>,

    /// Also keep the checkpoint of the best measure, as best.safetensors
    #[arg(long, requires = "out", requires = "validate_every")]
    pub keep_best: bool,

    /// Keep the best, and stop after this many measures in a row that are no better
    #[arg(long, value_name = "N", requires = "validate_every", value_parser = up_to(MAX_STEPS))]
    pub patience: Option<usize>,

    /// Also write the metrics to --out as TensorBoard's event files
    #[arg(long, requires = "out")]
    pub tensorboard: bool,

    #[command(flatten)]
    pub hardware: Hardware,

    /// Write a page that shows who held the memory, and when
    #[arg(long, value_name = "FILE.html", value_parser = html_file)]
    pub report: Option<PathBuf>,

    /// Print the result as one line of JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Hardware {
    /// auto, cuda, cuda:N, cpu or dry-run [default: the first GPU if there is one, else the CPU]
    #[arg(long, value_parser = device_name)]
    device: Option<String>,

    /// The most device memory to use, such as 512MiB or 80% [default: all that there is]
    #[arg(long, value_name = "SIZE")]
    pub budget: Option<Budget>,

    /// The most host memory for what does not fit the device, such as 32GiB or 50% [default: none]
    #[arg(long, value_name = "SIZE")]
    host_budget: Option<Budget>,
}

/// How any recipe is trained. A checkpoint keeps these, with the recipe's own flags.
#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Training")]
pub struct Settings {
    /// Steps in all, those before a resume included [default: it depends on the recipe]
    #[arg(long, value_name = "N", value_parser = up_to(MAX_STEPS))]
    pub steps: Option<usize>,

    /// Examples in a batch. Among several ranks, each takes this many
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = up_to(MAX_BATCH as u64))]
    pub batch: usize,

    /// Batches whose gradients are averaged for each update
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = up_to(1 << 16))]
    pub accumulate: usize,

    /// The learning rate at its highest
    #[arg(long, value_name = "RATE", default_value_t = 1.0, value_parser = positive)]
    pub learning_rate: f64,

    /// The step at which the rate has fallen to 0 [default: the larger of --steps and its default]
    #[arg(long, value_name = "N", value_parser = up_to(MAX_STEPS))]
    pub decay_steps: Option<usize>,

    /// The largest norm of an update's gradients [default: no limit]
    #[arg(long, value_name = "NORM", value_parser = positive)]
    pub clip: Option<f64>,

    /// The arithmetic of matrix products and convolutions: f32, tf32 or bf16
    #[arg(long, default_value = "f32")]
    pub precision: Precision,

    /// Seeds the weights, the batches and every random draw
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
}

impl Hardware {
    pub fn builder(&self) -> DeviceBuilder {
        self.device.as_ref().and_then(|name| name.parse().ok()).unwrap_or_else(Device::auto)
    }

    /// Unless a card is named by its number, each rank takes its own.
    pub fn builder_for(&self, rank: Rank) -> Result<DeviceBuilder> {
        let has_choice =
            || rank.count() > 1 && cuda_sys::device_count().is_ok_and(|cards| cards > 1);
        match self.device.as_deref() {
            None | Some("auto") => rank.device(),
            Some("cuda") if has_choice() => rank.device(),
            Some(_) => Ok(self.builder()),
        }
    }

    /// Whether `bf16` is quick where a job will run. With no card to ask, a plan or a dry run is for one that has it.
    pub fn has_bf16(&self, is_plan: bool) -> bool {
        let name = self.device.as_deref().unwrap_or_default();
        let ordinal = name.strip_prefix("cuda:").and_then(|it| it.parse().ok()).unwrap_or(0);
        let assumed = is_plan || name == "dry-run";
        name != "cpu"
            && Context::architecture_of(ordinal).map_or(assumed, |card| card.has_bf16_and_tf32)
    }

    /// It is 0 if none was given. A share is of what this process can have.
    pub fn host_budget(&self) -> Result<ByteSize> {
        self.host_budget.map_or(Ok(ByteSize(0)), |budget| size_on(Device::cpu().threads(1), budget))
    }

    /// Opens the device within its budgets, and says which it is and why.
    pub fn open(&self, mut builder: DeviceBuilder) -> Result<Device> {
        if let Some(budget) = self.budget {
            builder = builder.clone().budget(size_on(builder, budget)?);
        }
        let device =
            builder.host_budget(self.host_budget()?).open().map_err(|error| match error {
                gpu_tensor::Error::Invalid { reason, .. } => Error::Usage(reason),
                other => other.into(),
            })?;
        let why = match (device.why_no_gpu(), &self.device, device.kind()) {
            (Some(error), ..) => format!("because no GPU can be used: {error}"),
            (None, None, DeviceKind::Cuda(0)) => "because it is the first GPU".into(),
            (None, None, _) => "because it is this rank's".into(),
            (None, ..) => "as --device asks".into(),
        };
        say(format_args!("device: {device} ({}), {why}", device.description()));
        Ok(device)
    }
}

/// For a share, it opens the device to see what there is.
fn size_on(device: DeviceBuilder, budget: Budget) -> Result<ByteSize> {
    if let Budget::Size(size) = budget {
        return Ok(size);
    }
    match device.open()? {
        device if device.kind() == DeviceKind::DryRun => {
            Err(Error::Usage("a dry run has no memory to take a share of".into()))
        }
        device => Ok(budget.of(ByteSize(device.memory().limit))),
    }
}

pub fn parsed<T: FromArgMatches>(matches: &ArgMatches) -> Result<T> {
    T::from_arg_matches(matches).map_err(|error| Error::Usage(error.to_string()))
}

fn device_name(text: &str) -> Result<String, ParseDeviceError> {
    text.parse().map(|_: DeviceBuilder| text.trim().to_ascii_lowercase())
}

/// So that a slip of the hand cannot put the page over the data or a checkpoint.
fn html_file(text: &str) -> Result<PathBuf, &'static str> {
    let is_html = [".html", ".htm"].iter().any(|end| text.to_lowercase().ends_with(end));
    is_html.then(|| text.into()).ok_or("expected a name that ends in .html")
}

/// Parses a count from 1 to `most`.
pub fn up_to(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

/// Parses a finite number above 0.
pub fn positive(text: &str) -> Result<f64, &'static str> {
    not_negative(text).ok().filter(|&number| number > 0.0).ok_or("expected a number above 0")
}

/// Parses a finite number from 0 up.
pub fn not_negative(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0);
    number.ok_or("expected a number, 0 or more")
}
