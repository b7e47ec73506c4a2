//! `classify`: six convolutions with BatchNorm, on images that are shifted at random.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use clap::Args;
use gpu_nn::{
    AdamW, BatchNorm2d, Conv2d, Dropout, Flatten, Linear, MaxPool2d, Module, Relu, Sequential,
    cross_entropy,
};
use gpu_tensor::{DType, Device, Result, Tensor};
use gpu_train::formats::{ImageSet, Images, LabelledImages};
use gpu_train::{Error, State};

use super::{Input, Recipe, fingerprint, metrics, pick, shape_bytes, upload};
use crate::note;
use crate::options::up_to;
use crate::outcome::Outcome;
use crate::run::Run;
use crate::sample::{Request, Sample};

const EPOCHS: usize = 12;
const WEIGHT_DECAY: f64 = 0.05;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct Classify {
    /// Channels at the image's full size. They double each time that it halves
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = up_to(1 << 12))]
    channels: usize,

    /// The most pixels by which a training image is shifted, each way
    #[arg(long, value_name = "N", default_value_t = 1)]
    shift: u8,
}

pub struct Split {
    set: ImageSet,
    classes: usize,
    /// How many of the training files' images are trained on.
    training: usize,
}

impl Split {
    /// The test files, or else the images that were kept from training.
    fn test(&self) -> (&LabelledImages, Range<usize>) {
        match &self.set.test {
            Some(test) => (test, 0..test.images.count),
            None => (&self.set.train, self.training..self.set.train.images.count),
        }
    }
}

/// Pixels and labels.
type Batch = (Vec<u8>, Vec<i64>);

fn batch_of(from: &LabelledImages, indices: Vec<usize>) -> Batch {
    let labels = indices.iter().map(|&index| from.labels[index].into()).collect();
    (pick(&from.images, indices), labels)
}

impl Classify {
    fn model(&self, images: &Images, classes: usize, device: &Device) -> Result<Sequential> {
        let (mut model, mut inputs) = (Sequential::new(), 1);
        for channels in [1, 2, 4].map(|factor| factor * self.channels) {
            for _ in 0..2 {
                model.push(
                    Conv2d::builder(inputs, channels, 3).padding(1).bias(false).build(device)?,
                );
                model.push(BatchNorm2d::new(channels, device)?);
                model.push(Relu);
                inputs = channels;
            }
            model.push(MaxPool2d::new(2).ceil_mode(true));
        }
        let features = inputs * images.height.div_ceil(8) * images.width.div_ceil(8);
        let model = model.then(Flatten::new(1, -1)).then(Dropout::new(0.25)?);
        Ok(model.then(Linear::new(features, classes, device)?))
    }

    /// Moves each image by its own number of rows and columns, and fills in with black.
    fn shifted(&self, images: Tensor) -> Result<Tensor> {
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
    const ABOUT: &str = "A convolutional net with BatchNorm, on a folder of IDX files";
    const BATCH: &str = "256";
    const LEARNING_RATE: &str = "0.003";

    type Data = Split;

    fn read(&self, path: &Path, batch: usize) -> gpu_train::Result<Input<Split>> {
        let set = ImageSet::read(path)?;
        let (Images { count, height, width, .. }, classes) = (&set.train.images, set.classes());
        let training = if set.test.is_some() { *count } else { count - count.div_ceil(10) };
        if training < 2 || classes < 2 {
            return Err(Error::data(path, "it needs two classes, and two images to train on"));
        }
        // The last BatchNorm sees a quarter of each side, and one value has no variance.
        if batch == 1 && *height.max(width) <= 4 {
            return Err(Error::Usage("images of 4 x 4 or less need a --batch of 2 or more".into()));
        }
        let tested = match &set.test {
            Some(test) => format!("{} to test", test.images.count),
            None => format!("no test files, so the last {} are held out", count - training),
        };
        note(format_args!(
            "data: {count} images of {width} x {height} in {classes} classes, {tested}"
        ));
        let LabelledImages { images, labels, .. } = &set.train;
        let trained = &images.pixels[..training * height * width];
        let fingerprint = fingerprint(&[trained, &labels[..training], &shape_bytes(images)]);
        let data = Arc::new(Split { set, classes, training });
        Ok(Input { data, largest_batch: training, fingerprint })
    }

    fn train(&self, split: &Arc<Split>, run: &Run<'_>) -> gpu_train::Result<Outcome> {
        let (device, like) = (run.device, &split.set.train.images);
        let model = self.model(like, split.classes, device)?;
        let adam = AdamW::builder(run.settings.learning_rate).weight_decay(WEIGHT_DECAY);
        let mut adam = adam.build(model.parameters())?;
        let state = State::new().module("model", &model).optimizer("adam", &adam);
        let on_device = |(pixels, labels): Batch| -> Result<_> {
            Ok((
                upload(&pixels, like, device)?,
                Tensor::from_slice(&labels, &[labels.len()], device)?,
            ))
        };

        let validate = || {
            let (test, all) = split.test();
            model.set_training(false);
            let means = run.mean_over(all.len(), |batch| {
                let indices = batch.map(|index| all.start + index).collect();
                let (images, labels) = on_device(batch_of(test, indices))?;
                let logits = model.forward(&images)?;
                let right = logits.argmax(1)?.eq(&labels)?.to_dtype(DType::F32)?.mean(..)?;
                Ok([right, cross_entropy(&logits, &labels)?])
            });
            model.set_training(true);
            means.map(|[right, loss]| metrics([("test_accuracy", right), ("test_loss", loss)]))
        };
        let shared = Arc::clone(split);
        let mut loader = run.loader(split.training, move |at| batch_of(&shared.set.train, at))?;
        let steps = (EPOCHS * (split.training / run.joint_batch())).max(200);
        let history = run.trainer(state, steps, validate).run(&mut loader, |step| {
            step.update(&mut adam, |batch| {
                let (images, labels) = on_device(batch)?;
                cross_entropy(&model.forward(&self.shifted(images)?)?, &labels)
            })
        })?;
        Ok(Outcome::new(history, &model))
    }

    fn sample(&self, request: &Request) -> gpu_train::Result<Sample> {
        Err(Error::data(request.checkpoint.path(), "it is a classifier, which draws nothing"))
    }
}
