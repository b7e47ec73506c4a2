//! Convolutional networks.

use gpu_nn::{BatchNorm2d, Conv2d, GroupNorm, MaxPool2d, Module, Sequential, Silu};
use gpu_tensor::{Device, Interpolation, Result, Tensor};

use super::{each, input, shrink_output};
use crate::case::Key;
use crate::workloads::Definition;

pub const UNET: Definition = Definition {
    name: "unet",
    keys: &[Key::Size("batch", 16), Key::Size("size", 256)],
    build: |case, device| {
        let shape = [case.size("batch"), CHANNELS[0], case.size("size"), case.size("size")];
        shrink_output(UNet::new(device)?, device, move |unet, device| {
            unet.forward(input(&shape, device)?)
        })
    },
};

/// At each level of the U-Net.
const CHANNELS: [usize; 4] = [16, 32, 64, 128];

#[derive(Module)]
struct UNet {
    down: Vec<Level>,
    up: Vec<Level>,
}

/// The layers on either side of a change of resolution.
#[derive(Module)]
struct Level {
    before: Sequential,
    after: Sequential,
}

impl UNet {
    fn new(device: &Device) -> Result<Self> {
        let convolutions = |channels: &[usize]| {
            channels.windows(2).try_fold(Sequential::new(), |layers, pair| -> Result<_> {
                let conv = Conv2d::builder(pair[0], pair[1], 3).padding(1).build(device)?;
                Ok(layers.then(conv).then(GroupNorm::new(2, pair[1], device)?).then(Silu))
            })
        };
        let level = |before: &[usize], after: &[usize]| {
            Ok(Level { before: convolutions(before)?, after: convolutions(after)? })
        };
        let down = CHANNELS.iter().map(|&c| level(&[c; 4], &[c, 2 * c]));
        let up = CHANNELS.iter().rev().map(|&c| level(&[2 * c, c], &[2 * c, c, c, c]));
        Ok(Self { down: down.collect::<Result<_>>()?, up: up.collect::<Result<_>>()? })
    }

    fn forward(&self, mut x: Tensor) -> Result<Tensor> {
        let mut skips = Vec::new();
        for Level { before, after } in &self.down {
            let skip = before.forward(&x)?;
            x = after.forward(&MaxPool2d::new(2).forward(&skip)?)?;
            skips.push(skip);
        }
        for (Level { before, after }, skip) in self.up.iter().zip(skips.into_iter().rev()) {
            let doubled =
                before.forward(&x)?.interpolate(&skip.shape()[2..], Interpolation::Nearest)?;
            x = Tensor::cat(&[doubled, skip], 1)?;
            x = after.forward(&x)?;
        }
        Ok(x)
    }
}

/// Inverted residual blocks, channels last.
pub const DEPTHWISE: Definition = Definition {
    name: "depthwise",
    keys: &[Key::Size("layers", 8), Key::Size("batch", 64), Key::Size("size", 56)],
    build: |case, device| {
        let conv = |inputs, outputs, size: usize, groups| -> Result<_> {
            let conv = Conv2d::builder(inputs, outputs, size).padding(size / 2).groups(groups);
            let conv = conv.bias(false).build(device)?;
            Ok(Sequential::new().then(conv).then(BatchNorm2d::new(outputs, device)?))
        };
        let blocks = each(case.size("layers"), || {
            let widened = conv(64, 256, 1, 1)?.then(Silu);
            Ok(widened.then(conv(256, 256, 3, 256)?).then(Silu).then(conv(256, 64, 1, 1)?))
        })?;
        blocks.to_channels_last()?;
        let shape = [case.size("batch"), case.size("size"), case.size("size"), 64];
        shrink_output(blocks, device, move |blocks, device| {
            let x = input(&shape, device)?.permute(&[0, 3, 1, 2])?;
            blocks.iter().try_fold(x, |x, block| block.forward(&x)? + x)
        })
    },
};
