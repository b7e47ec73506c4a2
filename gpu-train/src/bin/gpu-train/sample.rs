//! `gpu-train sample`: what a trained model makes.

use std::fs;
use std::path::PathBuf;
use std::str::FromStr;

use clap::Args;
use gpu_nn::Module;
use gpu_tensor::{Device, DeviceKind, Generator, Tensor, no_grad};
use gpu_train::formats::{write_png_grid, write_wav};
use gpu_train::{Checkpoint, Error, Result, State};

use crate::job::RECIPE;
use crate::options::{Hardware, positive, up_to};
use crate::outcome::printable;
use crate::recipes;

#[derive(Args)]
pub struct Options {
    /// The --out of a run, or its checkpoint
    #[arg(value_name = "DIR")]
    run: PathBuf,

    /// The file to write [default: standard output for text, else sample.wav or sample.png in DIR]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,

    /// Characters, audio samples or images to draw [default: 1000, a second's worth, or 64]
    #[arg(long, value_name = "N", value_parser = up_to(1 << 24))]
    count: Option<usize>,

    /// How freely text or sound is drawn: lower is more cautious [default: 0.7, or 1 for sound]
    #[arg(long, value_name = "T", value_parser = positive)]
    temperature: Option<f64>,

    /// Seeds the draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,

    #[command(flatten)]
    hardware: Hardware,
}

/// What a recipe is given to draw with.
pub struct Request {
    pub checkpoint: Checkpoint,
    pub device: Device,
    pub generator: Generator,
    pub count: Option<usize>,
    pub temperature: Option<f64>,
}

pub enum Sample {
    Text(String),
    Sound { samples: Vec<f32>, rate: u32 },
    Images { pixels: Vec<f32>, height: usize, width: usize },
}

impl Request {
    /// A value that the recipe left in the checkpoint's metadata.
    pub fn saved<T: FromStr>(&self, key: &str) -> Result<T> {
        let value = self.checkpoint.metadata(key).and_then(|text| text.parse().ok());
        value.ok_or_else(|| Error::data(self.checkpoint.path(), format!("it has no valid {key}")))
    }

    /// Loads `model` from what was saved under `name`, in evaluation mode.
    pub fn restored<M: Module>(&self, name: &str, model: M) -> Result<M> {
        self.checkpoint.restore(&State::new().module(name, &model))?;
        model.set_training(false);
        Ok(model)
    }
}

pub fn run(options: &Options) -> Result<String> {
    let checkpoint = Checkpoint::open(&options.run)?;
    let foreign = || Error::data(checkpoint.path(), "it is not from a recipe of this command");
    let recipe = checkpoint.metadata(RECIPE).and_then(|name| recipes::named(name).ok());
    let recipe = recipe.ok_or_else(foreign)?;
    let real = |path: &PathBuf| fs::canonicalize(path).ok();
    if options.out.as_ref().and_then(real).is_some_and(|out| {
        fs::canonicalize(checkpoint.path()).is_ok_and(|checkpoint| checkpoint == out)
    }) {
        return Err(Error::Usage("--out is the checkpoint itself".into()));
    }
    let device = options.hardware.open(options.hardware.builder())?;
    if device.kind() == DeviceKind::DryRun {
        return Err(Error::Usage("a dry run computes nothing, so it has nothing to draw".into()));
    }
    let (generator, Options { count, temperature, .. }) = (Generator::new(options.seed), options);
    let request =
        Request { checkpoint, device, generator, count: *count, temperature: *temperature };

    let path = |name| options.out.clone().unwrap_or(request.checkpoint.path().with_file_name(name));
    let written = match no_grad(|| (recipe.sample)(&request))? {
        Sample::Text(text) => {
            let Some(path) = &options.out else { return Ok(printable(&text)) };
            let failed = |error| Error::data(path, format!("cannot write it: {error}"));
            fs::write(path, text).map(|()| path.clone()).map_err(failed)?
        }
        Sample::Sound { samples, rate } => {
            let path = path("sample.wav");
            write_wav(&path, &samples, rate).map(|()| path)?
        }
        Sample::Images { pixels, height, width } => {
            let path = path("sample.png");
            write_png_grid(&path, &pixels, height, width).map(|()| path)?
        }
    };
    Ok(format!("wrote {}", written.display()))
}

/// Draws a class for each row of `logits`, as `[rows, 1]`.
pub fn draw(
    generator: &Generator,
    logits: &Tensor,
    temperature: f64,
) -> gpu_tensor::Result<Tensor> {
    // With the largest logit at 0, no temperature can make one infinite.
    let scaled = (logits - logits.max(..))? / temperature.max(1e-6);
    generator.multinomial(&scaled?.softmax(1)?, 1)
}
