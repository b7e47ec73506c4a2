//! `classify`: six convolutions with BatchNorm, or a published ResNet with a new head.

mod examples;
mod feed;
mod net;
mod trained;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use clap::{Args, Command};
use gpu_nn::{AdamW, Module, cross_entropy, evaluate};
use gpu_tensor::{DType, Tensor};
use gpu_train::{Error, Goal, Position, Result, Sampler, State};
use serde_json::json;

use super::{Input, Recipe, metrics, whole_path};
use crate::flags::MODEL_FOLDER;
use crate::options::up_to;
use crate::outcome::Outcome;
use crate::run::Run;
use examples::{Example, Examples, HoldOut};
use feed::{Augment, Batch, Feed};
use net::{Architecture, MAX_SIDE, Net, Published, Scaling};

const WEIGHT_DECAY: f64 = 0.05;
/// That of photographs for the six convolutions.
const SIDE: usize = 64;
/// A batch is put together on the host, where running out of memory cannot be caught.
const MAX_BATCH_BYTES: usize = 1 << 28;
/// The key of the [`Net`] in a checkpoint's metadata.
const NET: &str = "net";

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct Classify {
    /// One of timm's resnet18 or resnet50 to start from: its folder, or its name in the Hugging Face cache
    #[arg(long, value_name = "FOLDER|NAME")]
    model: Option<String>,

    /// With no --model, the channels at the image's full size. They double each time that it halves
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = up_to(1 << 12))]
    channels: usize,

    /// The side of the square that photographs are resized to [default: the model's, or 64]
    #[arg(long, value_name = "N", value_parser = up_to(MAX_SIDE.into()))]
    size: Option<usize>,

    /// How photographs are varied for training
    #[arg(long, value_name = "HOW", default_value = "crop-and-flip")]
    augment: Augment,

    /// The most pixels by which an IDX image is shifted for training, each way
    #[arg(long, value_name = "N", default_value_t = 1)]
    shift: u8,

    /// Which tenth of the images is tested on, if there are no test files
    #[arg(long, value_name = "WHICH", default_value = "each-class")]
    hold_out: HoldOut,
}

pub struct Data {
    net: Net,
    published: Option<Published>,
    training: Arc<[Example]>,
    tested: Arc<[Example]>,
}

impl Classify {
    /// Moves each image by its own number of rows and columns, and fills in with black.
    fn shifted(&self, images: Tensor) -> gpu_tensor::Result<Tensor> {
        let (shift, device) = (usize::from(self.shift), images.device().clone());
        [2, 3].into_iter().try_fold(images, |images, axis| {
            let (shape, mut along) = (images.shape(), [1; 4]);
            along[axis] = shape[axis];
            let starts = Tensor::randint(0..2 * shift as i64 + 1, &[shape[0], 1, 1, 1], &device)?;
            let places = (Tensor::arange(shape[axis], &device)?.reshape(&along)? + starts)?;
            let axis = axis as isize;
            images.pad(axis, [shift; 2], 0.0)?.gather(axis, &places.expand(shape)?)
        })
    }
}

impl Recipe for Classify {
    const NAME: &str = "classify";
    const ABOUT: &str =
        "An image classifier, new or published, on a folder for each class or on IDX files";
    const BATCH: &str = "256";
    const LEARNING_RATE: &str = "0.003";
    const FORMER_DEFAULTS: &[&str] = &["--hold-out=last"];
    const MEASURE: (&str, Goal) = ("test_accuracy", Goal::Highest);

    type Data = Data;

    fn defaults(&self, has_bf16: impl FnOnce() -> bool) -> Vec<&'static str> {
        let Some(_) = self.model else { return Vec::new() };
        ["--batch=64", "--learning-rate=0.0005"]
            .into_iter()
            .chain(has_bf16().then_some("--precision=bf16"))
            .collect()
    }

    fn describe(command: Command) -> Command {
        command.after_help("With --model, the defaults are --batch 64, --learning-rate 0.0005, and bf16 if the card has it.")
    }

    fn read(&self, path: &Path, batch: usize) -> Result<Input<Data>> {
        let published = self.model.as_deref().map(Published::find).transpose()?;
        let examples = Examples::read(path, self.hold_out)?;
        let own = Architecture::SixConvolutions { channels: self.channels };
        let (architecture, mut input) = match (&published, examples.size) {
            (Some(published), None) => (published.architecture, published.input.clone()),
            (None, None) => (own, Scaling::plain([3, SIDE, SIDE])),
            (None, Some([height, width])) if self.size.is_none() => {
                (own, Scaling::plain([1, height, width]))
            }
            (_, Some(_)) => {
                return Err(Error::data(
                    path,
                    "it holds IDX files, and --model and --size are for photographs",
                ));
            }
        };
        input.input_size = self.size.map_or(input.input_size, |side| [3, side, side]);
        // The last BatchNorm sees this share of each side, and one value has no variance.
        let ([channels, height, width], least) =
            (input.input_size, if published.is_some() { 32 } else { 4 });
        if batch == 1 && height.max(width) <= least {
            return Err(Error::Usage(format!(
                "images of {least} x {least} or less need a --batch of 2 or more"
            )));
        }
        let most =
            if channels > 1 { MAX_BATCH_BYTES / (channels * height * width) } else { usize::MAX };
        if batch > most {
            return Err(Error::Usage(format!(
                "images of this size need a --batch of {most} or less"
            )));
        }
        let (fingerprint, largest_batch) =
            (examples.fingerprint(), examples.training.len().min(most));
        let Examples { classes, training, tested, .. } = examples;
        let net = Net { architecture, classes, input };
        let data = Data { net, published, training: training.into(), tested: tested.into() }.into();
        Ok(Input { data, largest_batch, fingerprint })
    }

    fn train(&self, data: &Arc<Data>, run: &Run<'_>) -> Result<Outcome> {
        let (Data { net, published, training, tested }, device) = (&**data, run.device);
        let model = net.build(device)?;
        if let Some(published) = published.as_ref().filter(|_| run.is_real()) {
            published.load_into(&*model)?;
        }
        let adam = AdamW::builder(run.settings.learning_rate).weight_decay(WEIGHT_DECAY);
        let mut adam = adam.build(model.parameters())?;
        let state = State::new()
            .module("model", &model)
            .optimizer("adam", &adam)
            .metadata(NET, json!(net).to_string());
        let state = published
            .iter()
            .fold(state, |it, model| it.metadata(MODEL_FOLDER, whole_path(&model.folder)));

        let feed = |examples: &Arc<_>, augment| Feed {
            examples: Arc::clone(examples),
            input: net.input.clone(),
            augment,
            is_real: run.is_real(),
        };
        let on_device = |(pixels, labels): Batch| -> gpu_tensor::Result<_> {
            Ok((
                net.input.upload(&pixels, device)?,
                Tensor::from_slice(&labels, &[labels.len()], device)?,
            ))
        };
        let validate = || {
            let (mut loader, mut start) = (
                feed(tested, Augment::None).loader(Sampler::batches_of(run.batch))?,
                Position::default(),
            );
            let scores = |batch: Range<usize>| {
                // A rehearsal passes over most.
                if loader.position().examples != batch.start {
                    start.examples = batch.start;
                    loader.seek(start);
                }
                let (images, labels) = on_device(loader.next_batch()?)?;
                let logits = model.forward(&images)?;
                let right = logits.argmax(1)?.eq(&labels)?.to_dtype(DType::F32)?.mean(..)?;
                Ok([right, cross_entropy(&logits, &labels)?])
            };
            let [right, loss] = evaluate(&model, || run.mean_over(tested.len(), scores))?;
            Ok(metrics([("test_accuracy", right), ("test_loss", loss)]))
        };
        let mut loader = feed(training, self.augment).loader(run.sampler())?;
        let epochs = if published.is_some() { 5 } else { 12 };
        let steps = (epochs * (training.len() / run.joint_batch())).max(200);
        let history = run.trainer(state, steps, validate).run(&mut loader, |step| {
            step.update(&mut adam, |batch| {
                let (images, labels) = on_device(batch)?;
                let images = if images.size(1)? == 1 { self.shifted(images)? } else { images };
                cross_entropy(&model.forward(&images)?, &labels)
            })
        })?;
        Ok(Outcome::new(history, &model))
    }
}
