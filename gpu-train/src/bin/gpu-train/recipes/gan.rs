//! `gan`: a Wasserstein GAN with a gradient penalty (Gulrajani et al., 2017). A step is a few
//! updates of the critic and one of the generator, and its loss is the critic's last.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use clap::Args;
use gpu_nn::{
    Adam, BatchNorm2d, Conv2d, ConvTranspose2d, LeakyRelu, Linear, Module, Relu, Sequential,
    evaluate,
};
use gpu_tensor::{Backward, DType, Device, Generator, Result, Tensor, no_grad};
use gpu_train::formats::Images;
use gpu_train::{Error, Goal, State};
use serde_json::json;

use super::{Input, Recipe, Trained, fingerprint, metrics, note_skipped_images, shape_bytes};
use crate::export::Export;
use crate::note;
use crate::options::up_to;
use crate::outcome::Outcome;
use crate::run::Run;
use crate::sample::{Request, Sample};
use crate::saved::Saved;

const NOISE: usize = 64;
const HIDDEN: usize = 256;
const PENALTY: f64 = 10.0;
const STEPS: usize = 4000;
/// How many images the distance is measured on.
const MEASURED: usize = 1024;
const MAX_GRID: usize = 4096;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct Gan {
    /// Channels at half the image's size. They double each time that it halves
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = up_to(1 << 12))]
    channels: usize,

    /// Updates of the critic for each of the generator
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = up_to(100))]
    critic_updates: usize,
}

#[derive(Module)]
struct Painter {
    mix: Linear,
    project: Linear,
    enlarge: Sequential,
    #[module(skip)]
    size: [usize; 2],
}

impl Painter {
    fn new(channels: usize, size: [usize; 2], device: &Device) -> Result<Self> {
        let [wide, narrow] = [4 * channels, 2 * channels];
        let double = |from, to| ConvTranspose2d::builder(from, to, 4).stride(2).padding(1);
        let cells = size[0].div_ceil(4) * size[1].div_ceil(4);
        let mix = Linear::new(NOISE, HIDDEN, device)?;
        let project = Linear::new(HIDDEN, wide * cells, device)?;
        let enlarge = Sequential::new()
            .then(BatchNorm2d::new(wide, device)?)
            .then(Relu)
            .then(double(wide, narrow).bias(false).build(device)?)
            .then(BatchNorm2d::new(narrow, device)?)
            .then(Relu)
            .then(double(narrow, 1).build(device)?);
        Ok(Self { mix, project, enlarge, size })
    }

    /// `[count, 1, height, width]`, from 0 to 1.
    fn paint(&self, count: usize, generator: &Generator) -> Result<Tensor> {
        let noise = generator.randn(&[count, NOISE], DType::F32, &self.project.weight.device())?;
        let (x, [rows, columns]) = (
            self.project.forward(&self.mix.forward(&noise)?.relu()?)?,
            self.size.map(|n| n.div_ceil(4)),
        );
        let x = x.reshape(&[count, x.size(1)? / (rows * columns), rows, columns])?;
        self.enlarge.forward(&x)?.narrow(2, 0, self.size[0])?.narrow(3, 0, self.size[1])?.sigmoid()
    }
}

#[derive(Module)]
struct Critic {
    shrink: Sequential,
    score: Linear,
}

impl Critic {
    fn new(channels: usize, [height, width]: [usize; 2], device: &Device) -> Result<Self> {
        let mut shrink = Sequential::new();
        for pair in [1, channels, 2 * channels, 4 * channels].windows(2) {
            shrink.push(Conv2d::builder(pair[0], pair[1], 5).stride(2).padding(2).build(device)?);
            shrink.push(LeakyRelu::new(0.2));
        }
        let features = 4 * channels * height.div_ceil(8) * width.div_ceil(8);
        Ok(Self { shrink, score: Linear::new(features, 1, device)? })
    }

    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        self.score.forward(&self.shrink.forward(&(images - 0.5)?)?.flatten(1, -1)?)
    }

    /// How much higher it scores the real images: its estimate of the Wasserstein distance.
    fn distance(&self, real: &Tensor, fake: &Tensor) -> Result<Tensor> {
        let scores = self.forward(&Tensor::cat(&[real, fake], 0)?)?.chunk(2, 0)?;
        (&scores[0] - &scores[1])?.mean(..)
    }

    fn loss(&self, real: &Tensor, fake: &Tensor) -> Result<Tensor> {
        let shares = Tensor::rand(&[real.size(0)?, 1, 1, 1], DType::F32, real.device())?;
        let mixed = fake.lerp(real, shares)?.with_grad()?;
        let scores = self.forward(&mixed)?.sum(..)?;
        let slopes = Backward::of(&scores).wanting([&mixed]).record(true).run()?;
        let slope = slopes.get(&mixed).expect("the scores depend on the images");
        let penalty = (slope.flatten(1, -1)?.norm(2.0, 1)? - 1.0)?.square()?.mean(..)?;
        (PENALTY * penalty)? - self.distance(real, fake)?
    }
}

#[derive(Module)]
struct Pair {
    generator: Painter,
    critic: Critic,
}

/// Spreads the measured images over all `count`, whether their classes are sorted or take turns.
fn measured(index: usize, count: usize) -> usize {
    let measured = count.min(MEASURED);
    index * count / measured + index % (count / measured)
}

/// The pixels of some of `images`, one after another.
fn pick(images: &Images, indices: impl IntoIterator<Item = usize>) -> Vec<u8> {
    let area = images.height * images.width;
    let picked: Vec<_> =
        indices.into_iter().map(|at| &images.pixels[at * area..][..area]).collect();
    picked.concat()
}

/// What [`pick`] gave, as `[batch, 1, height, width]` from 0 to 1.
fn upload(pixels: &[u8], like: &Images, device: &Device) -> gpu_tensor::Result<Tensor> {
    let shape = [pixels.len() / (like.height * like.width), 1, like.height, like.width];
    Tensor::from_slice(pixels, &shape, device)?.to_dtype(DType::F32)? / 255.0
}

impl Recipe for Gan {
    const NAME: &str = "gan";
    const ABOUT: &str = "A Wasserstein GAN with a gradient penalty, on IDX images";
    const BATCH: &str = "64";
    const LEARNING_RATE: &str = "0.001";
    const MEASURE: (&str, Goal) = ("critic_distance", Goal::Lowest);

    type Data = Images;

    fn read(&self, path: &Path, _: usize) -> gpu_train::Result<Input<Images>> {
        let images = Images::read(path)?;
        note_skipped_images(path)?;
        let Images { count, height, width, .. } = images;
        note(format_args!("data: {count} images of {width} x {height}"));
        let fingerprint = fingerprint(&[&images.pixels, &shape_bytes(&images)]);
        Ok(Input { data: Arc::new(images), largest_batch: count, fingerprint })
    }

    fn train(&self, images: &Arc<Images>, run: &Run<'_>) -> gpu_train::Result<Outcome> {
        let (device, size) = (run.device, [images.height, images.width]);
        let pair = Pair {
            generator: Painter::new(self.channels, size, device)?,
            critic: Critic::new(self.channels, size, device)?,
        };
        let Pair { generator, critic } = &pair;
        let adam =
            |weights| Adam::builder(run.settings.learning_rate).betas(0.5, 0.9).build(weights);
        let (mut generator_adam, mut critic_adam) =
            (adam(generator.parameters())?, adam(critic.parameters())?);
        let state = State::new()
            .module("generator", generator)
            .module("critic", critic)
            .optimizer("generator_adam", &generator_adam)
            .optimizer("critic_adam", &critic_adam)
            .metadata("height", size[0].to_string())
            .metadata("width", size[1].to_string());

        let paint = |count| generator.paint(count, device.generator());
        let validate = || {
            let distance = |batch: Range<usize>| {
                let real = pick(images, batch.clone().map(|at| measured(at, images.count)));
                Ok([critic.distance(&upload(&real, images, device)?, &paint(batch.len())?)?])
            };
            let [mean] =
                evaluate(generator, || run.mean_over(images.count.min(MEASURED), distance))?;
            Ok(metrics([("critic_distance", mean)]))
        };
        let shared = Arc::clone(images);
        let mut loader = run.loader(images.count, move |indices| pick(&shared, indices))?;
        let history = run.trainer(state, STEPS, validate).run(&mut loader, |step| {
            let critic_loss = |pixels: Vec<u8>| {
                critic.loss(&upload(&pixels, images, device)?, &no_grad(|| paint(run.batch))?)
            };
            for _ in 1..self.critic_updates {
                step.update(&mut critic_adam, critic_loss)?;
            }
            let loss = step.update(&mut critic_adam, critic_loss)?;
            let fooled = |_| -critic.forward(&paint(run.batch)?)?.mean(..)?;
            let generator_loss = step.update(&mut generator_adam, fooled)?;
            step.record("generator_loss", &generator_loss)?;
            Ok(loss)
        })?;
        Ok(Outcome::new(history, &pair))
    }
}

impl Trained for Gan {
    fn sample(&self, saved: &Saved, request: &Request) -> gpu_train::Result<Sample> {
        let count = request.count.unwrap_or(64);
        if count > MAX_GRID {
            return Err(Error::Usage(format!("--count must be at most {MAX_GRID} for images")));
        }
        let [height, width] = [saved.value("height")?, saved.value("width")?];
        let painter = Painter::new(self.channels, [height, width], &saved.device)?;
        let images =
            saved.restored("generator", painter)?.paint(count, &Generator::new(request.seed))?;
        Ok(Sample::Images { pixels: images.to_vec()?, height, width })
    }

    fn export(&self, export: &Export<'_>) -> gpu_train::Result<()> {
        let [height, width] = ["height", "width"].map(|side| export.saved.value::<usize>(side));
        let (input, output) = (format!("{NOISE} standard normal numbers"), "pixels from 0 to 1");
        export.plain(
            "generator",
            json!({ "input": input, "output": output, "height": height?, "width": width? }),
        )
    }
}

#[test]
fn the_distance_is_measured_on_every_class() {
    for class_of in [|at: usize| at / 1024, |at: usize| at % 10] {
        let mut seen = [0; 10];
        (0..MEASURED).for_each(|index| seen[class_of(measured(index, 10_240))] += 1);
        assert!(seen.iter().all(|count| (101..=104).contains(count)), "{seen:?}");
    }
    assert!((0..100).all(|index| measured(index, 100) == index));
}
