//! `audio`: a WaveNet (van den Oord et al., 2016) that predicts the next sample, as one of 256
//! µ-law levels. Losses are in nats a sample.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use clap::{ArgAction, Args};
use gpu_nn::functional::{ConvOptions, conv1d};
use gpu_nn::{Adam, Conv1d, Linear, Module, Padding, Parameter, cross_entropy};
use gpu_tensor::{DType, Device, Generator, Result, Tensor};
use gpu_train::{State, formats};
use serde_json::json;

use super::corpus::{Corpus, check_batch};
use super::{Input, Recipe, Trained, metrics, note_skipped};
use crate::export::Export;
use crate::note;
use crate::options::up_to;
use crate::outcome::Outcome;
use crate::run::Run;
use crate::sample::{Request, Sample, draw};
use crate::saved::Saved;

const LEVELS: usize = 256;
const MU: f32 = LEVELS as f32 - 1.0;
/// Dilations double for this many layers, and then start again.
const CYCLE: usize = 10;
const HEAD: usize = 128;
const STEPS: usize = 3000;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct Audio {
    /// Samples in a passage
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = up_to(1 << 24))]
    length: usize,

    /// Channels in each layer
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = up_to(1 << 14))]
    channels: usize,

    /// Gated layers, whose dilations double from 1 to 512 and then repeat
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = up_to(1000))]
    layers: usize,

    /// Samples a second to resample to [default: the rate of most of the data]
    #[arg(long, value_name = "HZ")]
    rate: Option<u32>,

    /// Whether FLAC, MP3 and Ogg files are read as well as WAV
    #[arg(long, value_name = "BOOL", default_value_t = true, action = ArgAction::Set)]
    compressed: bool,
}

pub struct About {
    rate: u32,
    table_loss: f64,
}

fn to_level(sample: f32) -> i32 {
    let companded = (MU * sample.abs().min(1.0)).ln_1p() / MU.ln_1p();
    ((companded.copysign(sample) + 1.0) / 2.0 * MU).round() as i32
}

fn from_level(level: i64) -> f32 {
    let companded = 2.0 * level as f32 / MU - 1.0;
    ((companded.abs() * MU.ln_1p()).exp_m1() / MU).copysign(companded)
}

/// The held-out loss to beat: that of counting which level follows which in the training data.
fn table_loss(Corpus { training, held_out, length, .. }: &Corpus<About>) -> f64 {
    // A little of every pair, so that none has no chance.
    let mut counts = vec![[0.05; LEVELS]; LEVELS];
    training.windows(2).for_each(|pair| counts[pair[0] as usize][pair[1] as usize] += 1.0);
    let totals: Vec<f64> = counts.iter().map(|row| row.iter().sum()).collect();
    let pairs = held_out.chunks(length + 1).flat_map(|passage| passage.windows(2));
    let losses = pairs.map(|pair| [pair[0] as usize, pair[1] as usize]);
    let total: f64 = losses.map(|[from, to]| (totals[from] / counts[from][to]).ln()).sum();
    total / (held_out.len() / (length + 1) * length) as f64
}

#[derive(Module)]
struct Block {
    filter: Conv1d,
    gate: Conv1d,
    residual: Conv1d,
    skip: Conv1d,
    dilation: usize,
}

/// A block's latest inputs, when the net is fed one sample at a time.
type Past = VecDeque<Tensor>;

impl Block {
    fn new(channels: usize, dilation: usize, device: &Device) -> Result<Self> {
        let dilated = || Conv1d::builder(channels, channels, 2).dilation(dilation);
        Ok(Self {
            filter: dilated().padding(Padding::Causal).build(device)?,
            gate: dilated().padding(Padding::Causal).build(device)?,
            residual: Conv1d::new(channels, channels, 1, device)?,
            skip: Conv1d::new(channels, channels, 1, device)?,
            dilation,
        })
    }

    fn gated(&self, x: &Tensor, past: Option<&mut Past>) -> Result<Tensor> {
        let Some(past) = past else {
            return self.filter.forward(x)?.tanh()? * self.gate.forward(x)?.sigmoid()?;
        };
        past.push_back(x.detach()?);
        let is_full = past.len() > self.dilation;
        let then = past.pop_front_if(|_| is_full).map_or_else(|| x.zeros_like(), Ok)?;
        let taps = Tensor::cat(&[&then, x], 2)?;
        let apply = |Conv1d { weight, bias, .. }: &Conv1d| {
            let bias = bias.as_ref().map(Parameter::tensor);
            conv1d(&taps, &weight.tensor(), bias.as_ref(), ConvOptions::new())
        };
        apply(&self.filter)?.tanh()? * apply(&self.gate)?.sigmoid()?
    }
}

#[derive(Module)]
struct WaveNet {
    input: Conv1d,
    blocks: Vec<Block>,
    hidden: Linear,
    output: Linear,
}

impl WaveNet {
    fn new(&Audio { channels, layers, .. }: &Audio, device: &Device) -> Result<Self> {
        let block = |layer: usize| Block::new(channels, 1 << (layer % CYCLE), device);
        Ok(Self {
            input: Conv1d::new(1, channels, 1, device)?,
            blocks: (0..layers).map(block).collect::<Result<_>>()?,
            hidden: Linear::new(channels, HEAD, device)?,
            output: Linear::new(HEAD, LEVELS, device)?,
        })
    }

    /// From `[batch, length]` levels to the logits of those that follow, a row for each. With a
    /// `past` for each block, the length is 1.
    fn forward(&self, levels: &Tensor, past: &mut [Past]) -> Result<Tensor> {
        let signal = ((levels.to_dtype(DType::F32)? - MU / 2.0)? / (MU / 4.0))?;
        let mut x = self.input.forward(&signal.unsqueeze(1)?)?;
        let mut skips = x.clone();
        for (index, block) in self.blocks.iter().enumerate() {
            let gated = block.gated(&x, past.get_mut(index))?;
            skips = (skips + block.skip.forward(&gated)?)?;
            if index + 1 < self.blocks.len() {
                x = (x + block.residual.forward(&gated)?)?;
            }
        }
        let features = skips.relu()?.transpose(1, 2)?.flatten(0, 1)?;
        self.output.forward(&self.hidden.forward(&features)?.relu()?)
    }

    fn loss(&self, passages: &[i32], length: usize, device: &Device) -> Result<Tensor> {
        let shape = [passages.len() / (length + 1), length + 1];
        let levels = Tensor::from_slice(passages, &shape, device)?;
        let logits = self.forward(&levels.narrow(1, 0, length)?, &mut [])?;
        cross_entropy(&logits, &levels.narrow(1, 1, length)?.flatten(0, 1)?)
    }
}

impl Recipe for Audio {
    const NAME: &str = "audio";
    const ABOUT: &str = "A WaveNet, on a WAV, FLAC, MP3 or Ogg file, or a folder of them";
    const BATCH: &str = "16";
    const LEARNING_RATE: &str = "0.003";
    const FORMER_DEFAULTS: &[&str] = &["--compressed=false"];

    type Data = Corpus<About>;

    fn read(&self, path: &Path, batch: usize) -> gpu_train::Result<Input<Self::Data>> {
        check_batch(batch, self.length)?;
        let read = if self.compressed { formats::Audio::read_any } else { formats::Audio::read };
        let formats::Audio { rate, clips, skipped, .. } = read(path, self.rate)?;
        note_skipped(path, &skipped, "hidden or of another kind");
        let files = clips.len();
        let levels: Vec<_> =
            clips.into_iter().flat_map(|clip| clip.samples).map(to_level).collect();
        let about = About { rate, table_loss: 0.0 };
        let mut corpus = Corpus::new(path, "samples", &levels, self.length, about)?;
        corpus.about.table_loss = table_loss(&corpus);
        let [all, held_out] = [levels.len(), corpus.held_out.len()].map(|n| n as f64 / rate as f64);
        note(format_args!(
            "data: {all:.1} s at {rate} Hz in {files} files, {held_out:.1} s held out"
        ));
        Ok(corpus.into_input(&levels, &rate.to_le_bytes()))
    }

    fn train(&self, corpus: &Arc<Self::Data>, run: &Run<'_>) -> gpu_train::Result<Outcome> {
        let model = WaveNet::new(self, run.device)?;
        let mut adam =
            Adam::builder(run.settings.learning_rate).betas(0.9, 0.99).build(model.parameters())?;
        let About { rate, table_loss } = corpus.about;
        let state = State::new().module("model", &model).optimizer("adam", &adam);

        let loss = |passages: &[i32]| model.loss(passages, self.length, run.device);
        let validate = || {
            let held_out_loss = corpus.held_out_loss(run, loss)?;
            Ok(metrics([("held_out_loss", held_out_loss), ("table_loss", table_loss)]))
        };
        let steps = (20 * corpus.len() / (run.joint_batch() * self.length)).clamp(200, STEPS);
        let history = run
            .trainer(state.metadata("rate", rate.to_string()), steps, validate)
            .run(&mut corpus.loader(run)?, |step| step.update(&mut adam, |batch| loss(&batch)))?;
        Ok(Outcome::new(history, &model))
    }
}

impl Trained for Audio {
    fn sample(&self, saved: &Saved, request: &Request) -> gpu_train::Result<Sample> {
        let model = saved.restored("model", WaveNet::new(self, &saved.device)?)?;
        let (rate, heat) = (saved.value("rate")?, request.temperature.unwrap_or(1.0));
        let generator = Generator::new(request.seed);
        let mut level = Tensor::from_slice(&[to_level(0.0)], &[1, 1], &saved.device)?;
        let (mut past, mut samples) = (vec![Past::new(); self.layers], Vec::new());
        for _ in 0..request.count.unwrap_or(rate as usize) {
            level = draw(&generator, &model.forward(&level, &mut past)?, heat)?;
            samples.push(from_level(level.item()?));
        }
        Ok(Sample::Sound { samples, rate })
    }

    fn export(&self, export: &Export<'_>) -> gpu_train::Result<()> {
        let input = "(level - offset) / scale, as [batch, 1, length], of 256 µ-law levels";
        let (rate, dilations) =
            (export.saved.value::<u32>("rate")?, (0..self.layers).map(|it| 1 << (it % CYCLE)));
        let config = json!({ "input": input, "offset": MU / 2.0, "scale": MU / 4.0, "rate": rate, "dilations": Vec::from_iter(dilations) });
        export.plain("model", config)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_level_survives_a_round_trip() {
        assert!((0..256).all(|level| i64::from(to_level(from_level(level))) == level));
        assert_eq!([-1.5, -1.0, 1.0, 1.5].map(to_level), [0, 0, 255, 255]);
    }

    #[test]
    fn one_sample_at_a_time_gives_the_logits_of_a_whole_passage() -> Result<()> {
        let device = Device::cpu().open()?;
        let model = WaveNet::new(
            &Audio { length: 1, channels: 4, layers: 3, rate: None, compressed: true },
            &device,
        )?;
        let levels = Tensor::randint(0..256, &[1, 12], &device)?;
        let (whole, mut past) = (model.forward(&levels, &mut [])?, vec![Past::new(); 3]);
        for time in 0..12 {
            let logits = model.forward(&levels.narrow(1, time, 1)?, &mut past)?;
            assert!((logits - whole.narrow(0, time, 1)?)?.abs()?.max(..)?.item::<f32>()? < 1e-5);
        }
        Ok(())
    }
}
