//! Residual networks (He et al., 2015).

use std::iter::once;

use gpu_tensor::{DType, Device, Result, Tensor};

use crate::{BatchNorm2d, Conv2d, Layer, Linear, MaxPool2d, Module, Sequential};

/// A residual network for images, which loads torchvision's and timm's weights unchanged.
#[derive(Clone, Debug, Module)]
pub struct ResNet {
    conv1: Conv2d,
    bn1: BatchNorm2d,
    /// The first stage, of 64 channels.
    pub layer1: Vec<BasicBlock>,
    /// The second, of 128.
    pub layer2: Vec<BasicBlock>,
    /// The third, of 256.
    pub layer3: Vec<BasicBlock>,
    /// The fourth, of 512.
    pub layer4: Vec<BasicBlock>,
    /// The head, from 512 features to the classes.
    pub fc: Linear,
}

impl ResNet {
    /// ResNet-18, with random weights.
    pub fn resnet18(classes: usize, device: &Device) -> Result<Self> {
        let stage = |inputs, outputs, stride| -> Result<_> {
            let first = BasicBlock::new(inputs, outputs, stride, device)?;
            Ok(vec![first, BasicBlock::new(outputs, outputs, 1, device)?])
        };
        Ok(Self {
            conv1: convolution(3, 64, 7, 2, device)?,
            bn1: BatchNorm2d::new(64, device)?,
            layer1: stage(64, 64, 1)?,
            layer2: stage(64, 128, 2)?,
            layer3: stage(128, 256, 2)?,
            layer4: stage(256, 512, 2)?,
            fc: Linear::new(512, classes, device)?,
        })
    }

    /// From `[batch, 3, height, width]` to the logits, `[batch, classes]`.
    pub fn forward(&self, images: &Tensor) -> Result<Tensor> {
        self.fc.forward(&self.features(images)?)
    }

    /// What the head reads: `[batch, 512]`.
    pub fn features(&self, images: &Tensor) -> Result<Tensor> {
        let stages = [&self.layer1, &self.layer2, &self.layer3, &self.layer4];
        features(&self.conv1, &self.bn1, stages, images)
    }
}

/// ResNet-50, which loads torchvision's and timm's weights unchanged.
#[derive(Clone, Debug, Module)]
pub struct ResNet50 {
    conv1: Conv2d,
    bn1: BatchNorm2d,
    layer1: Vec<Bottleneck>,
    layer2: Vec<Bottleneck>,
    layer3: Vec<Bottleneck>,
    layer4: Vec<Bottleneck>,
    /// The head, from 2,048 features to the classes.
    pub fc: Linear,
}

impl ResNet50 {
    /// With random weights.
    pub fn new(classes: usize, device: &Device) -> Result<Self> {
        let stage = |inputs, outputs, stride, blocks| -> Result<_> {
            let first = Bottleneck::new(inputs, outputs, stride, device);
            once(first)
                .chain((1..blocks).map(|_| Bottleneck::new(outputs, outputs, 1, device)))
                .collect()
        };
        Ok(Self {
            conv1: convolution(3, 64, 7, 2, device)?,
            bn1: BatchNorm2d::new(64, device)?,
            layer1: stage(64, 256, 1, 3)?,
            layer2: stage(256, 512, 2, 4)?,
            layer3: stage(512, 1024, 2, 6)?,
            layer4: stage(1024, 2048, 2, 3)?,
            fc: Linear::new(2048, classes, device)?,
        })
    }

    /// From `[batch, 3, height, width]` to the logits, `[batch, classes]`.
    pub fn forward(&self, images: &Tensor) -> Result<Tensor> {
        self.fc.forward(&self.features(images)?)
    }

    /// What the head reads: `[batch, 2048]`.
    pub fn features(&self, images: &Tensor) -> Result<Tensor> {
        let stages = [&self.layer1, &self.layer2, &self.layer3, &self.layer4];
        features(&self.conv1, &self.bn1, stages, images)
    }
}

impl_layer!(ResNet, ResNet50, BasicBlock, Bottleneck);

fn features(
    convolution: &Conv2d,
    norm: &BatchNorm2d,
    stages: [&Vec<impl Layer>; 4],
    images: &Tensor,
) -> Result<Tensor> {
    let mut x = norm.forward(&convolution.forward(images)?)?.relu()?;
    x = MaxPool2d::new(3).stride(2).padding(1).forward(&x)?;
    for block in stages.into_iter().flatten() {
        x = block.forward(&x)?;
    }
    x.mean([2, 3])
}

/// Two convolutions, and a shortcut around them.
#[derive(Clone, Debug, Module)]
pub struct BasicBlock {
    conv1: Conv2d,
    bn1: BatchNorm2d,
    conv2: Conv2d,
    bn2: BatchNorm2d,
    /// The shortcut, where the block changes the shape.
    downsample: Option<Sequential>,
}

impl BasicBlock {
    /// A block from `inputs` channels to `outputs`, which divides the height and width by `stride`.
    pub fn new(inputs: usize, outputs: usize, stride: usize, device: &Device) -> Result<Self> {
        Ok(Self {
            conv1: convolution(inputs, outputs, 3, stride, device)?,
            bn1: BatchNorm2d::new(outputs, device)?,
            conv2: convolution(outputs, outputs, 3, 1, device)?,
            bn2: BatchNorm2d::new(outputs, device)?,
            downsample: shortcut(inputs, outputs, stride, device)?,
        })
    }

    /// Applies the block.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let hidden = self.bn1.forward(&self.conv1.forward(x)?)?.relu()?;
        let residual = self.bn2.forward(&self.conv2.forward(&hidden)?)?;
        join(residual, &self.downsample, x)
    }
}

/// A convolution on a quarter of the channels, between two that narrow and widen them.
#[derive(Clone, Debug, Module)]
struct Bottleneck {
    conv1: Conv2d,
    bn1: BatchNorm2d,
    conv2: Conv2d,
    bn2: BatchNorm2d,
    conv3: Conv2d,
    bn3: BatchNorm2d,
    downsample: Option<Sequential>,
}

impl Bottleneck {
    fn new(inputs: usize, outputs: usize, stride: usize, device: &Device) -> Result<Self> {
        let narrow = outputs / 4;
        Ok(Self {
            conv1: convolution(inputs, narrow, 1, 1, device)?,
            bn1: BatchNorm2d::new(narrow, device)?,
            conv2: convolution(narrow, narrow, 3, stride, device)?,
            bn2: BatchNorm2d::new(narrow, device)?,
            conv3: convolution(narrow, outputs, 1, 1, device)?,
            bn3: BatchNorm2d::new(outputs, device)?,
            downsample: shortcut(inputs, outputs, stride, device)?,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let mut hidden = self.bn1.forward(&self.conv1.forward(x)?)?.relu()?;
        hidden = self.bn2.forward(&self.conv2.forward(&hidden)?)?.relu()?;
        join(self.bn3.forward(&self.conv3.forward(&hidden)?)?, &self.downsample, x)
    }
}

/// The layers of a block's shortcut, which needs none unless the block changes the shape.
fn shortcut(
    inputs: usize,
    outputs: usize,
    stride: usize,
    device: &Device,
) -> Result<Option<Sequential>> {
    if stride == 1 && inputs == outputs {
        return Ok(None);
    }
    let projection = convolution(inputs, outputs, 1, stride, device)?;
    Ok(Some(Sequential::new().then(projection).then(BatchNorm2d::new(outputs, device)?)))
}

#[track_caller]
fn join(residual: Tensor, shortcut: &Option<Sequential>, x: &Tensor) -> Result<Tensor> {
    (residual + shortcut.as_ref().map_or(Ok(x.clone()), |layers| layers.forward(x))?)?.relu()
}

/// It has no bias, since a BatchNorm follows, and starts with He's weights.
fn convolution(
    inputs: usize,
    outputs: usize,
    size: usize,
    stride: usize,
    device: &Device,
) -> Result<Conv2d> {
    let builder = Conv2d::builder(inputs, outputs, size).stride(stride).padding(size / 2);
    let layer = builder.bias(false).build(device)?;
    let deviation = (2.0 / (outputs * size * size) as f64).sqrt();
    layer
        .weight
        .assign((Tensor::randn(&layer.weight.shape(), DType::F32, device)? * deviation)?)?;
    Ok(layer)
}
