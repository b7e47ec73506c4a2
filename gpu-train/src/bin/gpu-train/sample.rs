//! `gpu-train sample`: what a trained model makes.

use std::path::PathBuf;

use clap::Args;
use gpu_tensor::{Generator, Tensor, no_grad};
use gpu_train::Result;
use gpu_train::formats::{write_png_grid, write_wav};

use crate::options::{Hardware, not_negative, up_to};
use crate::outcome::printable;
use crate::saved::{self, Location};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    location: Location,

    /// The file to write [default: standard output for text, else sample.wav or sample.png in DIR]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,

    #[command(flatten)]
    request: Request,

    #[command(flatten)]
    hardware: Hardware,
}

/// What to draw.
#[derive(Args)]
pub struct Request {
    /// The text to carry on from, or for a model that was tuned on chats, to answer
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,

    /// Characters, tokens, audio samples or images to draw [default: 1000, 200, a second's worth, or 64]
    #[arg(long, value_name = "N", value_parser = up_to(1 << 24))]
    pub count: Option<usize>,

    /// How freely text or sound is drawn: 0 takes the likeliest [default: 0.7, or 1 for sound]
    #[arg(long, value_name = "T", value_parser = not_negative)]
    pub temperature: Option<f64>,

    /// Seeds the draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
}

pub enum Sample {
    Text(String),
    Sound { samples: Vec<f32>, rate: u32 },
    Images { pixels: Vec<f32>, height: usize, width: usize },
}

pub fn run(Options { location, out, request, hardware }: &Options) -> Result<String> {
    let (recipe, saved) = location.open(out.as_deref(), || hardware.open(hardware.builder()))?;
    if request.prompt.is_some() && !recipe.takes_prompt() {
        return Err(saved.fault("it is no model of text, so it takes no --prompt"));
    }
    let path = |name| out.clone().unwrap_or(saved.checkpoint.path().with_file_name(name));
    let written = match no_grad(|| recipe.sample(&saved, request))? {
        Sample::Text(text) => {
            let Some(path) = out else { return Ok(printable(&text)) };
            saved::write(path, text).map(|()| path.clone())?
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
