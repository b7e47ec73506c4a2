//! The WAV format.
//!
//! The reader is ours because `hound`'s loses its place after a chunk of odd length, which tags
//! often are, and takes neither 64-bit floats nor the open-ended files that pipes leave.

use std::io::Cursor;
use std::ops::RangeInclusive;
use std::path::Path;

use super::{Parsed, files, refuse};
use crate::error::{Error, Result};

/// The sample rates that are taken, in hertz.
pub const RATES: RangeInclusive<u32> = 1_000..=768_000;

/// Whether this is what ffmpeg, SoX or arecord give as the length when they cannot go back to fill
/// it in. SoX rounds its own down to whole frames.
fn is_open_ended(length: usize) -> bool {
    matches!(length, 0x7ffe_0000..=0x8000_0000 | 0xffff_ffff)
}

/// A WAV file whose header has been checked.
pub struct Wav<'a> {
    pub rate: u32,
    channels: usize,
    sample_size: usize,
    sample: fn(&[u8]) -> f32,
    data: &'a [u8],
}

impl<'a> Wav<'a> {
    pub fn parse(bytes: &'a [u8]) -> Parsed<Self> {
        let mut rest = match bytes {
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'A', b'V', b'E', rest @ ..] => rest,
            [b'R', b'I', b'F', b'X', ..] | [b'R', b'F', b'6', b'4', ..] => {
                refuse!("it is a big-endian or RF64 file: convert it to plain WAV")
            }
            _ => refuse!("it is not a WAV file: it does not start with a RIFF WAVE header"),
        };
        let mut format = None;
        while let Some((&[ref name @ .., a, b, c, d], body)) = rest.split_first_chunk::<8>() {
            let length = u32::from_le_bytes([a, b, c, d]) as usize;
            match (name, body.get(..length)) {
                (b"data", Some(data)) => return Self::new(format, data),
                (b"data", None) if is_open_ended(length) => return Self::new(format, body),
                (b"data", None) => refuse!(
                    "its header claims {length} bytes of sound, and it holds {}: it is cut short",
                    body.len()
                ),
                (b"fmt ", chunk) => format = chunk,
                _ => {}
            }
            rest = body.get(length.next_multiple_of(2)..).unwrap_or_default();
        }
        refuse!("it ends before its sound begins: it is cut short or damaged")
    }

    fn new(format: Option<&[u8]>, data: &'a [u8]) -> Parsed<Self> {
        let Some(format) = format.filter(|format| format.len() >= 16) else {
            refuse!("it is damaged: no whole format chunk comes before its sound");
        };
        let word = |at: usize| usize::from(u16::from_le_bytes([format[at], format[at + 1]]));
        let (channels, rate, frame_size) = (word(2), (word(4) | word(6) << 16) as u32, word(12));
        // An extensible header has the encoding at the start of a GUID.
        let encoding = if word(0) == 0xfffe && format.len() >= 26 { word(24) } else { word(0) };
        let (bits, sample_size) = (word(14), frame_size.checked_div(channels).unwrap_or(0));
        let sample: fn(&[u8]) -> f32 = match (encoding, sample_size) {
            (1, 1) => |bytes| (f32::from(bytes[0]) - 128.0) / 128.0,
            (1, 2..=4) => |bytes| i32::from_le_bytes(high_bytes(bytes)) as f32 / 2f32.powi(31),
            (3, 4) => |bytes| f32::from_le_bytes(high_bytes(bytes)),
            (3, 8) => |bytes| f64::from_le_bytes(high_bytes(bytes)) as f32,
            (1 | 3, _) => {
                refuse!("it is damaged: {channels} channels in frames of {frame_size} bytes")
            }
            _ => refuse!("it is compressed (encoding {encoding:#x}): convert it to PCM or float"),
        };
        if frame_size != channels * sample_size || !(1..=8 * sample_size).contains(&bits) {
            refuse!("it is damaged: {channels} channels of {bits} bits in {frame_size} bytes");
        }
        if !RATES.contains(&rate) {
            refuse!("its rate is {rate} Hz: {} to {} Hz are taken", RATES.start(), RATES.end());
        }
        if data.len() < frame_size {
            refuse!("it holds no sound");
        }
        Ok(Self { rate, channels, sample_size, sample, data })
    }

    /// How many samples each channel has.
    pub fn frames(&self) -> usize {
        self.data.len() / (self.channels * self.sample_size)
    }

    /// The mean of the channels, held to the range from -1 to 1.
    pub fn mono(&self) -> Parsed<Vec<f32>> {
        let mut mono = Vec::with_capacity(self.frames());
        for frame in self.data.chunks_exact(self.channels * self.sample_size) {
            let sum: f32 = frame.chunks_exact(self.sample_size).map(self.sample).sum();
            let mean = sum / self.channels as f32;
            // A loud mix overshoots a little. Clipping more than that would leave a square wave.
            if mean.is_nan() || mean.abs() > 16.0 {
                refuse!("sample {} is {mean}, and sound lies from -1 to 1", mono.len() + 1);
            }
            mono.push(mean.clamp(-1.0, 1.0));
        }
        Ok(mono)
    }
}

/// Widens a little-endian number with zeros below it, so that every width has one full scale.
fn high_bytes<const N: usize>(bytes: &[u8]) -> [u8; N] {
    let mut wide = [0; N];
    wide[N - bytes.len()..].copy_from_slice(bytes);
    wide
}

/// Writes samples from -1 to 1 as a mono 16-bit WAV file. Louder ones are clipped.
pub fn write_wav(path: impl AsRef<Path>, samples: &[f32], rate: u32) -> Result<()> {
    let path = path.as_ref();
    let encode = || -> Result<_, Box<dyn std::error::Error>> {
        if !RATES.contains(&rate) {
            return Err(format!("{rate} Hz is not a sample rate").into());
        }
        let sample_format = hound::SampleFormat::Int;
        let spec =
            hound::WavSpec { channels: 1, sample_rate: rate, bits_per_sample: 16, sample_format };
        let mut bytes = Cursor::new(Vec::new());
        let mut writer = hound::WavWriter::new(&mut bytes, spec)?;
        samples
            .iter()
            .try_for_each(|sample| writer.write_sample((sample * 32768.0).round() as i16))?;
        writer.finalize()?;
        Ok(bytes.into_inner())
    };
    files::write(path, &encode().map_err(|error| Error::write(path, error))?)
}
