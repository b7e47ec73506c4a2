//! BatchNorm, LayerNorm and GroupNorm.

use gpu_nn::safetensors::{self, Reader};
use gpu_nn::{
    BatchNorm1d, BatchNorm2d, Group, GroupNorm, Layer, LayerNorm, Linear, Module, Optimizer,
    Sequential, Sgd, Tanh, cross_entropy,
};
use gpu_tensor::{Result, Update};

use crate::harness::Case;

fn check_channels_last(case: &Case<'_>, layer: &impl Layer) -> Result<()> {
    case.check(layer, |inputs| {
        let input = inputs[0].permute(&[0, 2, 3, 1])?.contiguous()?.permute(&[0, 3, 1, 2])?;
        let output = layer.forward(&input)?;
        assert_eq!(output.strides(), input.strides());
        Ok(vec![output])
    })
}

fn check_statistics(case: &Case<'_>, layer: &BatchNorm2d) -> Result<()> {
    let batches = case.get("batches")?.unbind(0)?;
    batches.iter().try_for_each(|batch| layer.forward(batch).map(drop))?;
    layer.set_training(false);
    case.expect("evaluated", &layer.forward(&batches[3])?)?;
    case.expect_state("after", layer.named_state())
}

#[derive(Clone, Module)]
struct Classifier(Sequential, Linear);

impl Classifier {
    fn new(classes: usize, case: &Case<'_>) -> Result<Self> {
        let linear = |from, to| Linear::builder(from, to).dtype(case.dtype).build(case.device);
        let norm = |channels| BatchNorm1d::builder(channels).dtype(case.dtype).build(case.device);
        let body = Sequential::new().then(linear(4, 6)?).then(norm(6)?).then(Tanh);
        Ok(Self(body.then(linear(6, 5)?).then(norm(5)?), linear(5, classes)?))
    }

    /// One for 3 classes, with the recorded state. Its body comes through the file of a model for
    /// 10 classes.
    fn from_pretrained(case: &Case<'_>) -> Result<Self> {
        let (recorded, model) = (Self::new(3, case)?, Self::new(3, case)?);
        case.load(&recorded)?;
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("pretrained.safetensors");
        safetensors::save(&Self(recorded.0, Self::new(10, case)?.1), &path).unwrap();
        let file = Reader::open(path).unwrap();
        file.load().module("", &model).filter(|name| name.starts_with("0.")).run().unwrap();
        Ok(Self(model.0, recorded.1))
    }

    /// Moves a quarter of the way to `model`, and takes its counters.
    fn follow(&self, model: &Self) -> Result<()> {
        let mut update = Update::new();
        for ((_, mean), (_, new)) in self.named_state().iter().zip(model.named_state()) {
            let value = match mean.dtype().is_float() {
                true => ((mean.tensor() * 0.75)? + new.tensor() * 0.25)?,
                false => new.tensor(),
            };
            update.assign(mean, value)?;
        }
        update.commit()
    }
}

fn fine_tune(case: &Case<'_>) -> Result<()> {
    let model = Classifier::from_pretrained(case)?;
    let frozen = model.0.layers().nth(1).unwrap();
    frozen.set_training(false);
    frozen.set_frozen(true);
    let average = model.deep_copy()?;
    average.set_training(false);
    let mut sgd = Sgd::builder(0.1).momentum(0.9).weight_decay(0.01).build(model.1.parameters())?;
    sgd.add_group(Group::new(model.0.parameters(), 0.01))?;

    let batches = case.get("batches")?.unbind(0)?;
    for (batch, labels) in batches.iter().zip(case.get("labels")?.unbind(0)?) {
        let loss = cross_entropy(&model.1.forward(&model.0.forward(batch)?)?, &labels)?;
        sgd.step(loss.backward()?)?;
        average.follow(&model)?;
    }
    case.expect_state("model", model.named_state())?;
    case.expect_state("average", average.named_state())?;
    case.expect("evaluated", &average.1.forward(&average.0.forward(&batches[0])?)?)
}

cases! { "fixtures/norm.safetensors";
    batch_norm_of_vectors => |case| {
        case.check_layer(&BatchNorm1d::builder(3).dtype(case.dtype).build(case.device)?)
    }
    batch_norm_of_signals => |case| {
        let layer = BatchNorm1d::builder(4).epsilon(0.1).momentum(0.3);
        case.check_layer(&layer.dtype(case.dtype).build(case.device)?)
    }
    batch_norm_of_images => |case| {
        case.check_layer(&BatchNorm2d::builder(4).dtype(case.dtype).build(case.device)?)
    }
    batch_norm_channels_last => |case| {
        check_channels_last(case, &BatchNorm2d::builder(4).dtype(case.dtype).build(case.device)?)
    }
    batch_norm_in_evaluation => |case| {
        let layer = BatchNorm2d::builder(4).dtype(case.dtype).build(case.device)?;
        layer.set_training(false);
        check_channels_last(case, &layer)
    }
    batch_norm_with_no_state => |case| {
        let layer = BatchNorm1d::builder(3).affine(false).track_running_stats(false);
        let layer = layer.build(case.device)?;
        layer.set_training(false);
        case.check_layer(&layer)
    }
    running_statistics => |case| {
        check_statistics(case, &BatchNorm2d::builder(3).dtype(case.dtype).build(case.device)?)
    }
    cumulative_statistics => |case| {
        let layer = BatchNorm2d::builder(3).cumulative();
        check_statistics(case, &layer.dtype(case.dtype).build(case.device)?)
    }
    layer_norm => |case| {
        case.check_layer(&LayerNorm::builder(&[5]).dtype(case.dtype).build(case.device)?)
    }
    layer_norm_of_two_axes => |case| {
        let layer = LayerNorm::builder(&[3, 4]).epsilon(0.1).bias(false);
        case.check_layer(&layer.dtype(case.dtype).build(case.device)?)
    }
    layer_norm_of_one_sample => |case| {
        case.check_layer(&LayerNorm::builder(&[6]).dtype(case.dtype).build(case.device)?)
    }
    group_norm => |case| {
        case.check_layer(&GroupNorm::builder(2, 6).dtype(case.dtype).build(case.device)?)
    }
    group_norm_channels_last => |case| {
        check_channels_last(case, &GroupNorm::builder(2, 6).dtype(case.dtype).build(case.device)?)
    }
    group_norm_of_single_channels => |case| {
        case.check_layer(&GroupNorm::builder(3, 3).dtype(case.dtype).build(case.device)?)
    }
    group_norm_with_no_weights => |case| {
        case.check_layer(&GroupNorm::builder(1, 5).affine(false).build(case.device)?)
    }
    fine_tuning => |case| { fine_tune(case) }
}
