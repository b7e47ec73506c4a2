//! Turning examples into batches of pixels, on the loader's workers.

use std::sync::Arc;
use std::thread::available_parallelism;

use clap::ValueEnum;
use gpu_train::formats::Photo;
use gpu_train::{Dataset, Loader, Result, Sampler};

use super::examples::{Example, Image};
use super::net::Scaling;

const MAX_WORKERS: usize = 16;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Augment {
    None,
    Crop,
    CropAndFlip,
}

/// Pixels and labels.
pub type Batch = (Vec<u8>, Vec<i64>);

pub struct Feed {
    pub examples: Arc<[Example]>,
    pub input: Scaling,
    pub augment: Augment,
    /// A dry run decodes nothing.
    pub is_real: bool,
}

impl Feed {
    pub fn loader(self, sampler: Sampler) -> Result<Loader<Batch>> {
        let workers = match self.examples.first() {
            Some((Image::Photo(_), _)) if self.is_real => {
                available_parallelism().map_or(1, usize::from)
            }
            _ => self.is_real.into(),
        };
        let collate = |examples: Vec<(Vec<u8>, i64)>| {
            let (pixels, labels): (Vec<_>, _) = examples.into_iter().unzip();
            Ok((pixels.concat(), labels))
        };
        Ok(Loader::collating(self, sampler, collate)?.prefetch(workers.min(MAX_WORKERS)))
    }

    fn prepared(
        &self,
        index: usize,
        cut: impl Fn(Photo, u16) -> Vec<u8>,
    ) -> Result<(Vec<u8>, i64)> {
        let ((image, label), size) = (&self.examples[index], self.input.input_size);
        let pixels = match image {
            Image::Photo(path) if self.is_real => cut(Photo::read(path)?, size[1] as u16),
            Image::Photo(_) => vec![0; size.iter().product()],
            Image::Grey { .. } => image.bytes().into(),
        };
        Ok((pixels, *label as i64))
    }
}

impl Dataset for Feed {
    type Item = (Vec<u8>, i64);

    fn len(&self) -> usize {
        self.examples.len()
    }

    fn get(&self, index: usize) -> Result<Self::Item> {
        self.prepared(index, |photo, side| photo.centre(side, self.input.crop_pct))
    }

    fn get_seeded(&self, index: usize, seed: u64) -> Result<Self::Item> {
        match self.augment {
            Augment::None => self.get(index),
            how => self.prepared(index, |photo, side| {
                photo.random_part(side, how == Augment::CropAndFlip, seed)
            }),
        }
    }
}
