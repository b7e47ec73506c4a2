//! FLAC, MP3 and Ogg Vorbis.

use std::io::Cursor;

use symphonia::core::codecs::audio::AudioDecoderOptions;
use symphonia::core::errors::Error;
use symphonia::core::formats::TrackType;
use symphonia::core::formats::probe::Hint;
use symphonia::core::io::MediaSourceStream;
use symphonia::default::{get_codecs, get_probe};

use super::audio::too_long;
use super::wav::RATES;
use super::{Parsed, refuse};

pub const EXTENSIONS: &[&str] = &["flac", "mp3", "ogg", "oga"];
/// The length that an MP3 file claims may be only a guess from its size.
const MISSING_SHARE: u64 = 20;
const ID3V1_BYTES: usize = 128;

/// The rate, and the mean of the channels. It stops at `most` samples.
pub fn decode(bytes: &[u8], most: usize) -> Parsed<(u32, Vec<f32>)> {
    // Some programs append this tag to FLAC files too.
    let tagged = bytes.split_last_chunk::<ID3V1_BYTES>().filter(|(_, tag)| tag.starts_with(b"TAG"));
    let bytes = tagged.map_or(bytes, |(sound, _)| sound);
    let source = MediaSourceStream::new(Box::new(Cursor::new(bytes)), Default::default());
    let probed = get_probe().probe(&Hint::new(), source, Default::default(), Default::default());
    let mut file = probed.map_err(|error| match error {
        Error::Unsupported(_) => "it is not WAV, FLAC, MP3 or Ogg Vorbis".into(),
        other => refusal(other),
    })?;
    let track = file.default_track(TrackType::Audio).ok_or("it holds no sound")?.clone();
    let codec = track.codec_params.as_ref().and_then(|it| it.audio()).ok_or("it holds no sound")?;
    let options = AudioDecoderOptions::default().verify(true);
    let mut decoder = get_codecs().make_audio_decoder(codec, &options).map_err(refusal)?;

    let (mut rate, mut mono, mut frames) = (None, Vec::new(), Vec::<f32>::new());
    while let Some(packet) = file.next_packet().map_err(refusal)? {
        if packet.track_id != track.id {
            continue;
        }
        let sound = decoder.decode(&packet).map_err(refusal)?;
        let (own_rate, channels) = (sound.spec().rate(), sound.spec().channels().count().max(1));
        if *rate.get_or_insert(own_rate) != own_rate || !RATES.contains(&own_rate) {
            refuse!(
                "its rate of {own_rate} Hz is not one rate from {} to {}",
                RATES.start(),
                RATES.end()
            );
        }
        sound.copy_to_vec_interleaved(&mut frames);
        let mean = |frame: &[f32]| (frame.iter().sum::<f32>() / channels as f32).clamp(-1.0, 1.0);
        mono.extend(frames.chunks_exact(channels).map(mean));
        if mono.len() > most {
            refuse!("with this file {}", too_long());
        }
    }
    let (held, claimed) = (mono.len() as u64, track.num_frames.unwrap_or(0));
    if held < claimed - claimed / MISSING_SHARE {
        refuse!("it claims {claimed} samples, and holds {held}: it is cut short");
    }
    if decoder.finalize().verify_ok == Some(false) || mono.iter().any(|sample| sample.is_nan()) {
        refuse!("it is damaged or cut short: its sound does not match its checksum");
    }
    rate.filter(|_| held > 0).map(|rate| (rate, mono)).ok_or("it holds no sound".into())
}

fn refusal(error: Error) -> String {
    match error {
        Error::Unsupported(_) => "its codec is not FLAC, MP3 or Vorbis".into(),
        Error::ResetRequired => "it is several streams in a chain".into(),
        other => format!("it is damaged or cut short: {other}"),
    }
}
