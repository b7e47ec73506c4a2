//! Sound from a file or a folder of them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gpu_tensor::ByteSize;

use super::resample::{resample, resampled_len};
use super::wav::{RATES, Wav};
use super::{Parsed, files, refuse};
use crate::error::{Error, Result};

/// Mono sound at one sample rate.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Audio {
    /// Samples a second.
    pub rate: u32,
    /// One for each file, in an order that depends only on their names.
    pub clips: Vec<Clip>,
    /// What the folder holds that was not read, since it is hidden or not named as sound.
    pub skipped: Vec<PathBuf>,
}

/// The sound of one file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Clip {
    /// The file.
    pub path: PathBuf,
    /// The rate that it was saved at.
    pub saved_rate: u32,
    /// The mean of its channels, from -1 to 1, at [`Audio::rate`]. Never empty.
    pub samples: Vec<f32>,
}

impl Audio {
    /// The largest single file.
    pub const MAX_SIZE: ByteSize = ByteSize(1 << 30);
    /// The most samples in all, before or after resampling: 4.6 hours at 16 kHz.
    pub const MAX_SAMPLES: usize = 1 << 28;

    /// Reads a WAV file, or all `.wav` files in and below a folder, and resamples them to `rate`.
    /// With no `rate`, it is the one at which most of the playing time was saved.
    pub fn read(path: impl AsRef<Path>, rate: Option<u32>) -> Result<Self> {
        Self::read_kinds(path.as_ref(), rate, &WAV)
    }

    /// [`Audio::read`] for FLAC, MP3 and Ogg Vorbis too.
    #[cfg(feature = "sound")]
    pub fn read_any(path: impl AsRef<Path>, rate: Option<u32>) -> Result<Self> {
        use super::compressed_sound::{EXTENSIONS, decode};
        let kinds = Kinds {
            names: ".wav, .flac, .mp3 or .ogg",
            is_named: |name| (WAV.is_named)(name) || files::has_extension(name, EXTENSIONS),
            decode: |bytes, most| {
                if bytes.starts_with(b"RIF") {
                    (WAV.decode)(bytes, most)
                } else {
                    decode(bytes, most)
                }
            },
        };
        Self::read_kinds(path.as_ref(), rate, &kinds)
    }

    fn read_kinds(path: &Path, rate: Option<u32>, kinds: &Kinds) -> Result<Self> {
        if let Some(rate) = rate.filter(|rate| !RATES.contains(rate)) {
            let (least, most) = RATES.into_inner();
            return Err(Error::Usage(format!("a rate of {rate} Hz is not from {least} to {most}")));
        }
        let (mut clips, mut room) = (Vec::new(), Self::MAX_SAMPLES);
        let (paths, skipped) = kinds.files(path)?;
        for path in paths {
            let (saved_rate, samples) =
                files::parse(&path, Self::MAX_SIZE, |bytes| (kinds.decode)(bytes, room))?;
            room -= samples.len();
            clips.push(Clip { path, saved_rate, samples });
        }

        let rate = rate.unwrap_or_else(|| commonest_rate(&clips));
        let len = |clip: &Clip| resampled_len(clip.samples.len(), clip.saved_rate, rate);
        if clips.iter().map(len).sum::<usize>() > Self::MAX_SAMPLES {
            return Err(Error::data(path, format!("at {rate} Hz {}", too_long())));
        }
        for clip in clips.iter_mut().filter(|clip| clip.saved_rate != rate) {
            clip.samples = resample(&clip.samples, clip.saved_rate, rate);
        }
        Ok(Self { rate, clips, skipped })
    }
}

/// Which files are read, and how.
struct Kinds {
    names: &'static str,
    is_named: fn(&str) -> bool,
    decode: Decode,
}

/// From a file and the most samples that it may have, to its rate and those.
type Decode = fn(&[u8], usize) -> Parsed<(u32, Vec<f32>)>;

const WAV: Kinds = Kinds {
    names: ".wav",
    is_named: |name| files::has_extension(name, &["wav"]),
    decode: |bytes, most| match Wav::parse(bytes)? {
        wav if wav.frames() > most => refuse!("with this file {}", too_long()),
        wav => Ok((wav.rate, wav.mono()?)),
    },
};

impl Kinds {
    /// At least one file to read, and those to skip.
    fn files(&self, path: &Path) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
        if !path.is_dir() {
            return Ok((vec![path.to_owned()], Vec::new()));
        }
        let (paths, skipped) = files::walk(path, self.is_named)?;
        if paths.is_empty() {
            let others = skipped.last().map(|last| {
                format!(
                    ", only {} of other kinds, such as {last:?}: convert other sound to WAV",
                    skipped.len()
                )
            });
            let (names, others) = (self.names, others.unwrap_or_default());
            return Err(Error::data(
                path,
                format!("there is no {names} file in or below this folder{others}"),
            ));
        }
        Ok((paths, skipped))
    }
}

pub(super) fn too_long() -> String {
    format!("the sound passes {} samples, the limit", Audio::MAX_SAMPLES)
}

fn commonest_rate(clips: &[Clip]) -> u32 {
    let mut seconds = BTreeMap::<u32, f64>::new();
    for Clip { saved_rate, samples, .. } in clips {
        *seconds.entry(*saved_rate).or_default() += samples.len() as f64 / f64::from(*saved_rate);
    }
    seconds.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(rate, _)| rate)
}
