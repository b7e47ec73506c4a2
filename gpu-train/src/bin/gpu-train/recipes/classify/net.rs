//! The classifiers, and what each expects of its input.

use std::path::{Path, PathBuf};

use gpu_nn::models::{ResNet, ResNet50};
use gpu_nn::safetensors::Reader;
use gpu_nn::{
    BatchNorm2d, Conv2d, Dropout, Flatten, Layer, Linear, MaxPool2d, Module, Relu, Sequential,
};
use gpu_tensor::{DType, Device, Result, Tensor};
use gpu_train::Error;
use gpu_train::formats::find_model;
use serde::{Deserialize, Serialize};

use crate::recipes::read_json;

pub const MAX_SIDE: u16 = 2048;

/// All that is needed to build a model again, and to feed it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Net {
    pub architecture: Architecture,
    pub classes: Vec<String>,
    pub input: Scaling,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Architecture {
    SixConvolutions { channels: usize },
    Resnet18,
    Resnet50,
}

/// Under timm's names. A model reads `(pixel / 255 - mean) / std`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Scaling {
    /// Channels, height and width.
    pub input_size: [usize; 3],
    pub mean: Vec<f32>,
    pub std: Vec<f32>,
    /// The share of a photograph's shorter side that is tested on.
    pub crop_pct: f64,
}

impl Scaling {
    pub fn plain(input_size: [usize; 3]) -> Self {
        Self {
            input_size,
            mean: vec![0.0; input_size[0]],
            std: vec![1.0; input_size[0]],
            crop_pct: 1.0,
        }
    }

    /// From `[batch, height, width, channels]` to what a model reads.
    pub fn upload(&self, pixels: &[u8], device: &Device) -> Result<Tensor> {
        let [channels, height, width] = self.input_size;
        let count = pixels.len() / (channels * height * width);
        let from_0_to_1 =
            |shape| Tensor::from_slice(pixels, shape, device)?.to_dtype(DType::F32)? / 255.0;
        if channels == 1 {
            return from_0_to_1(&[count, 1, height, width]);
        }
        let [mean, std] =
            [&self.mean, &self.std].map(|it| Tensor::from_slice(it, &[channels], device));
        ((from_0_to_1(&[count, height, width, channels])? - mean?)? / std?)?.permute(&[0, 3, 1, 2])
    }
}

impl Net {
    pub fn build(&self, device: &Device) -> Result<Box<dyn Layer>> {
        let classes = self.classes.len();
        let model: Box<dyn Layer> = match self.architecture {
            Architecture::SixConvolutions { channels } => {
                Box::new(self.six_convolutions(channels, device)?)
            }
            Architecture::Resnet18 => Box::new(ResNet::resnet18(classes, device)?),
            Architecture::Resnet50 => Box::new(ResNet50::new(classes, device)?),
        };
        if self.input.input_size[0] > 1 {
            model.to_channels_last()?;
        }
        Ok(model)
    }

    fn six_convolutions(&self, channels: usize, device: &Device) -> Result<Sequential> {
        let (mut model, [mut inputs, height, width]) = (Sequential::new(), self.input.input_size);
        for channels in [1, 2, 4].map(|factor| factor * channels) {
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
        let features = inputs * height.div_ceil(8) * width.div_ceil(8);
        let model = model.then(Flatten::new(1, -1)).then(Dropout::new(0.25)?);
        Ok(model.then(Linear::new(features, self.classes.len(), device)?))
    }
}

/// One of timm's.
pub struct Published {
    pub folder: PathBuf,
    pub architecture: Architecture,
    pub input: Scaling,
}

impl Published {
    pub fn find(name: &str) -> gpu_train::Result<Self> {
        let folder = find_model(name)?;
        let path = &folder.join("config.json");
        let mut config: serde_json::Map<_, _> = read_json(path)?;
        let architecture = match config.get("architecture").and_then(|name| name.as_str()) {
            Some("resnet18") => Architecture::Resnet18,
            Some("resnet50") => Architecture::Resnet50,
            _ => {
                let such = "timm/resnet18.a1_in1k or timm/resnet50.a1_in1k";
                return Err(Error::data(
                    path,
                    format!("it is not timm's resnet18 or resnet50, such as {such}"),
                ));
            }
        };
        let input = serde_json::from_value(config.remove("pretrained_cfg").unwrap_or_default());
        let input =
            input.map_err(|error| Error::data(path, format!("its pretrained_cfg: {error}")))?;
        check_scaling(&input, path).map(|()| Self { folder, architecture, input })
    }

    /// Sets all of `model` but its head.
    pub fn load_into(&self, model: &dyn Layer) -> gpu_train::Result<()> {
        let file = Reader::open(self.folder.join("model.safetensors"))?;
        file.load().module("", model).filter(|name| !name.starts_with("fc.")).run()?;
        Ok(())
    }
}

fn check_scaling(
    Scaling { input_size, mean, std, crop_pct }: &Scaling,
    path: &Path,
) -> gpu_train::Result<()> {
    let [channels, height, width] = *input_size;
    let is_usable = [channels, mean.len(), std.len()] == [3; 3]
        && (height == width && (1..=MAX_SIDE.into()).contains(&height))
        && std.iter().all(|&std| std > 0.0)
        && (0.25..=1.0).contains(crop_pct);
    is_usable
        .then_some(())
        .ok_or_else(|| Error::data(path, "its pretrained_cfg is not for square images in colour"))
}
