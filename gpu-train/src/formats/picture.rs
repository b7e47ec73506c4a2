//! Images side by side in a PNG file.

use std::path::Path;

use super::files;
use crate::error::{Error, Result};

/// The pixels between two images, and around them all.
const GAP: usize = 2;
const GAP_GREY: u8 = 64;

/// Writes grey images as a PNG grid that is about as wide as it is high.
///
/// `pixels` is `[count, height, width]`, from 0 for black to 1 for white. Others are clipped.
pub fn write_png_grid(
    path: impl AsRef<Path>,
    pixels: &[f32],
    height: usize,
    width: usize,
) -> Result<()> {
    let path = path.as_ref();
    let area = height.saturating_mul(width);
    if pixels.is_empty() || !pixels.len().is_multiple_of(area) {
        let len = pixels.len();
        return Err(Error::Usage(format!("{len} pixels are not images of {height} by {width}")));
    }
    let count = pixels.len() / area;
    let columns = (count - 1).isqrt() + 1;
    let across = columns * (width + GAP) + GAP;
    let down = count.div_ceil(columns) * (height + GAP) + GAP;
    let mut canvas = vec![GAP_GREY; across * down];
    for (index, image) in pixels.chunks_exact(area).enumerate() {
        let top = GAP + index / columns * (height + GAP);
        let left = GAP + index % columns * (width + GAP);
        for (at, value) in image.iter().enumerate() {
            canvas[(top + at / width) * across + left + at % width] = (value * 255.0).round() as u8;
        }
    }
    files::write(path, &encode(&canvas, across, down).map_err(|error| Error::write(path, error))?)
}

fn encode(canvas: &[u8], across: usize, down: usize) -> Result<Vec<u8>, png::EncodingError> {
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, across as u32, down as u32);
    encoder.set_color(png::ColorType::Grayscale);
    let mut writer = encoder.write_header()?;
    writer.write_image_data(canvas)?;
    writer.finish()?;
    Ok(bytes)
}
