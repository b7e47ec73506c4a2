//! Decoding one JPEG or PNG file, and cutting a model's input from it.

use std::fs::File;
use std::io::{BufReader, Cursor};
use std::os::unix::fs::FileExt;
use std::path::Path;

use gpu_tensor::ByteSize;
use image::imageops::{self, FilterType};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, Rgb, RgbImage, Rgba};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Parsed, files, refuse};
use crate::error::{Error, Result};

const MAX_SIZE: ByteSize = ByteSize(512 << 20);
/// PIL's bicubic filter.
const FILTER: FilterType = FilterType::CatmullRom;
const JPEG_END: [u8; 2] = [0xff, 0xd9];
/// The checksum of the empty chunk that ends a PNG file ends so.
const PNG_END: [u8; 2] = [0x60, 0x82];

/// An image as a viewer shows it: upright, in red, green and blue, and on white where it is transparent.
#[derive(Clone, Debug)]
pub struct Photo(RgbImage);

impl Photo {
    /// A larger image is refused before it is decoded. The largest cameras take 200 million.
    pub const MAX_PIXELS: usize = 1 << 28;

    /// Reads a JPEG or PNG file, whatever its name.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        files::parse(path.as_ref(), MAX_SIZE, Self::decode)
    }

    /// Finds a file that is no image, too large or cut short, mostly from its two ends alone.
    pub(super) fn check(path: &Path) -> Result<()> {
        let ends_look_right = || {
            let (file, mut end) = (File::open(path).ok()?, [0; 2]);
            file.read_exact_at(&mut end, file.metadata().ok()?.len().checked_sub(2)?).ok()?;
            let size = imagesize::reader_size(BufReader::new(file)).ok()?;
            let pixels = size.width.saturating_mul(size.height);
            Some([JPEG_END, PNG_END].contains(&end) && (1..=Self::MAX_PIXELS).contains(&pixels))
        };
        match path.is_file() {
            false if path.exists() => Err(Error::data(path, "it is not a plain file")),
            true if ends_look_right() == Some(true) => Ok(()),
            _ => files::parse(path, MAX_SIZE, |bytes| open(bytes).map(drop)),
        }
    }

    pub(super) fn decode(bytes: &[u8]) -> Parsed<Self> {
        let mut decoder = open(bytes)?;
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        let mut image = DynamicImage::from_decoder(decoder).map_err(damaged)?;
        image.apply_orientation(orientation);
        if !image.has_alpha() {
            return Ok(Self(image.into_rgb8()));
        }
        let image = image.into_rgba8();
        Ok(Self(RgbImage::from_fn(image.width(), image.height(), |x, y| {
            let Rgba([red, green, blue, alpha]) = image[(x, y)];
            let on_white =
                |value: u8| 255 - ((u16::from(255 - value) * u16::from(alpha) + 127) / 255) as u8;
            Rgb([red, green, blue].map(on_white))
        })))
    }

    /// Its height and its width.
    pub fn size(&self) -> [usize; 2] {
        [self.0.height() as usize, self.0.width() as usize]
    }

    /// A square from the middle that takes `share` of the shorter side, as `[side, side, 3]`. This is
    /// how timm prepares an image to test on, with its `crop_pct`.
    pub fn centre(&self, side: u16, share: f64) -> Vec<u8> {
        let (side, shorter) = (u32::from(side), self.0.width().min(self.0.height()));
        // Of a panorama or a strip, no more is resized than could matter.
        let [width, height] = [self.0.width(), self.0.height()].map(|own| own.min(4 * shorter));
        let middle = self
            .part([(self.0.width() - width) / 2, (self.0.height() - height) / 2], [width, height]);
        let scaled = (f64::from(side) / share.clamp(0.25, 1.0)).floor().max(side.into());
        let [width, height] =
            [width, height].map(|own| (scaled * f64::from(own) / f64::from(shorter)) as u32);
        let [left, top] =
            [width, height].map(|own| (f64::from(own - side) / 2.0).round_ties_even() as u32);
        Self(imageops::resize(&middle, width, height, FILTER))
            .part([left, top], [side; 2])
            .into_raw()
    }

    /// A random part, resized to `[side, side, 3]`. It has at least half the area of the largest square,
    /// and is stretched by up to a third. With `may_flip`, it is mirrored half of the time.
    pub fn random_part(&self, side: u16, may_flip: bool, seed: u64) -> Vec<u8> {
        let [area, stretch, left, top, flip] = [0, 1, 2, 3, 4]
            .map(|draw| (xxh3_64_with_seed(&[draw], seed) >> 11) as f64 / (1u64 << 53) as f64);
        let (whole, stretch) =
            ([self.0.width(), self.0.height()], (4f64 / 3.0).powf(stretch - 0.5));
        let square = f64::from(whole[0].min(whole[1])) * (0.5 + area / 2.0).sqrt();
        let size = [(0, stretch), (1, stretch.recip())]
            .map(|(axis, factor)| ((square * factor).round() as u32).clamp(1, whole[axis]));
        let corner = [(0, left), (1, top)]
            .map(|(axis, share)| (share * f64::from(whole[axis] - size[axis] + 1)) as u32);
        let mut resized =
            imageops::resize(&self.part(corner, size), side.into(), side.into(), FILTER);
        if may_flip && flip < 0.5 {
            imageops::flip_horizontal_in_place(&mut resized);
        }
        resized.into_raw()
    }

    fn part(&self, [left, top]: [u32; 2], [width, height]: [u32; 2]) -> RgbImage {
        imageops::crop_imm(&self.0, left, top, width, height).to_image()
    }
}

/// Reads the header, and refuses all that it can without decoding.
fn open(bytes: &[u8]) -> Parsed<impl ImageDecoder> {
    let (format, is_whole) = match image::guess_format(bytes) {
        Ok(format @ ImageFormat::Jpeg) => (format, is_whole_jpeg(bytes)),
        Ok(format @ ImageFormat::Png) => {
            (format, bytes.windows(4).rev().any(|name| name == b"IEND"))
        }
        Ok(other) => refuse!("it is {other:?}: convert it to JPEG or PNG"),
        Err(_) => refuse!("it is neither JPEG nor PNG"),
    };
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    reader.limits(Limits::default());
    let decoder = reader.into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    if !(1..=Photo::MAX_PIXELS).contains(&(width as usize * height as usize)) {
        refuse!("it is {width} x {height}, and a photograph has 1 to {} pixels", Photo::MAX_PIXELS);
    }
    if is_whole { Ok(decoder) } else { refuse!("it is cut short") }
}

/// The decoder would fill in what is missing with grey. The segments before the first scan are passed
/// over, since a thumbnail in one has an end of its own.
fn is_whole_jpeg(mut rest: &[u8]) -> bool {
    loop {
        rest = match rest {
            [0xff, 0xda, scans @ ..] => return scans.windows(2).any(|pair| pair == JPEG_END),
            [0xff, 0xc0..=0xd7 | 0xdb..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([*high, *low]))..).unwrap_or_default()
            }
            [_, later @ ..] => later,
            [] => return false,
        };
    }
}

fn damaged(error: image::ImageError) -> String {
    format!("it is damaged: {}", error.to_string().trim().replace(char::is_control, " "))
}
