//! The options that every recipe takes.

use std::path::PathBuf;

use clap::Args;
use clap::builder::RangedU64ValueParser;
use gpu_tensor::{ByteSize, Device, DeviceBuilder, DeviceKind};
use gpu_train::Result;

use crate::note;

#[derive(Args)]
pub struct Options {
    /// What to train on
    #[arg(long, value_name = "PATH")]
    pub data: PathBuf,

    /// auto, cuda, cuda:N, cpu or dry-run [default: the first GPU if there is one, else the CPU]
    #[arg(long)]
    device: Option<DeviceBuilder>,

    /// The most device memory to use, such as 512MiB [default: all that there is]
    #[arg(long, value_name = "SIZE")]
    budget: Option<ByteSize>,

    /// How many batches to train on [default: it follows from the size of the data]
    #[arg(long, value_name = "N", value_parser = up_to(1_000_000_000))]
    pub steps: Option<usize>,

    /// Seeds the weights, the batches and the sample
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,

    /// Print the result as one line of JSON
    #[arg(long)]
    pub json: bool,
}

impl Options {
    /// Opens the device, and says which it is and why.
    pub fn open_device(&self) -> Result<Device> {
        let mut builder = self.device.clone().unwrap_or_else(Device::auto).seed(self.seed);
        if let Some(budget) = self.budget {
            builder = builder.budget(budget);
        }
        let device = builder.open()?;
        let why = match (device.why_no_gpu(), &self.device, device.kind()) {
            (Some(error), ..) => format!("because no GPU can be used: {error}"),
            (None, None, DeviceKind::Cuda(_)) => "because it is the first GPU".into(),
            (None, ..) => "as --device asks".into(),
        };
        note(format_args!("device: {device} ({}), {why}", device.description()));
        Ok(device)
    }
}

/// Parses a count from 1 to `most`.
pub fn up_to(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

/// Parses a finite number above 0.
pub fn positive(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number: &f64| number.is_finite() && *number > 0.0);
    number.ok_or("expected a number above 0")
}
