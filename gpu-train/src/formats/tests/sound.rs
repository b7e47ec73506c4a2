use std::f64::consts::TAU;

use super::super::resample::resample;
use super::super::wav::Wav;
use super::*;

const SAMPLES: [f32; 4] = [0.0, 0.5, -1.0, -0.25];

fn chunk(name: &[u8], body: &[u8]) -> Vec<u8> {
    [name, &(body.len() as u32).to_le_bytes(), body, &[0][..body.len() % 2]].concat()
}

/// A file at 8 kHz, with a tag of odd length before its sound.
fn wav(encoding: u16, bits: u16, channels: u16, extensible: bool, data: &[u8]) -> Vec<u8> {
    let frame = channels * bits / 8;
    let mut words = vec![encoding, channels, 8000, 0, frame.wrapping_mul(8000), 0, frame, bits];
    if extensible {
        words[0] = 0xfffe;
        words.extend([22, bits, 3, 0, encoding, 0, 0, 0x10, 0x80, 0xaa00, 0x3800, 0x719b]);
    }
    let format: Vec<_> = words.into_iter().flat_map(u16::to_le_bytes).collect();
    let chunks = [chunk(b"fmt ", &format), chunk(b"LIST", b"odd"), chunk(b"data", data)];
    chunk(b"RIFF", &[b"WAVE".to_vec(), chunks.concat()].concat())
}

fn every_encoding() -> Vec<Vec<u8>> {
    let mut files = Vec::new();
    for (encoding, bits) in [(1, 8), (1, 16), (1, 24), (1, 32), (3, 32), (3, 64)] {
        let bytes = |sample: f32| match (encoding, bits) {
            (1, 8) => vec![(sample * 128.0 + 128.0) as u8],
            (1, _) => ((sample * 2f32.powi(31)) as i32).to_le_bytes()[4 - bits / 8..].to_vec(),
            (_, 32) => sample.to_le_bytes().to_vec(),
            _ => f64::from(sample).to_le_bytes().to_vec(),
        };
        let mono = SAMPLES.map(bytes).concat();
        let stereo = [0.25, -0.25, 0.75, 0.25, -1.0, -1.0, 0.0, -0.5].map(bytes).concat();
        for extensible in [false, true] {
            files.push(wav(encoding, bits as u16, 1, extensible, &mono));
            files.push(wav(encoding, bits as u16, 2, extensible, &stereo));
        }
    }
    files
}

fn tone(hertz: f64, rate: u32, len: usize) -> Vec<f32> {
    (0..len).map(|n| 0.5 * (TAU * hertz * n as f64 / f64::from(rate)).sin() as f32).collect()
}

/// The largest difference, away from the ends.
fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    (200..a.len() - 200).map(|n| (a[n] - b[n]).abs()).fold(0.0, f32::max)
}

#[test]
fn every_encoding_gives_the_same_samples() {
    // The last is SoX's for frames of 6 bytes.
    let piped = [u32::MAX, 0x8000_0000, 0x7fff_f000, 0x7fff_effc].map(|length| {
        let mut piped = wav(1, 8, 1, false, &[128, 192, 0, 96]);
        let at = piped.len() - 8;
        piped[at..at + 4].copy_from_slice(&length.to_le_bytes());
        piped
    });
    for bytes in every_encoding().into_iter().chain(piped) {
        let wav = Wav::parse(&bytes).unwrap();
        assert_eq!((wav.rate, wav.mono().unwrap()), (8000, SAMPLES.to_vec()));
    }
}

#[test]
fn resampling_keeps_low_tones_and_removes_those_that_would_alias() {
    for (from, to) in [(44_100, 8000), (8000, 22_050), (48_000, 44_100)] {
        let resampled = resample(&tone(3000.0, from, from as usize / 10), from, to);
        assert!(distance(&resampled, &tone(3000.0, to, to as usize / 10)) < 2e-4, "{from} {to}");
    }
    assert!(distance(&resample(&tone(4100.0, 44_100, 4410), 44_100, 8000), &[0.0; 800]) < 2e-4);
}

#[test]
fn a_folder_comes_at_the_rate_of_most_of_its_sound() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    assert_refused(Audio::read(folder, None), folder, "no .wav file");
    save(folder, "notes.txt", "not sound");
    save(folder, "more/._b.wav", "not sound");
    std::os::unix::fs::symlink(folder, folder.join("more/loop")).unwrap();
    write_wav(folder.join("z.wav"), &tone(440.0, 8000, 1600), 8000).unwrap();
    write_wav(folder.join("more/B.WAV"), &tone(440.0, 44_100, 4410), 44_100).unwrap();

    let Audio { rate, clips } = Audio::read(folder, None).unwrap();
    assert_eq!((rate, clips.len(), clips[1].saved_rate), (8000, 2, 44_100));
    assert!(distance(&clips[0].samples, &tone(440.0, 8000, 1600)) < 2e-5);
    assert!(distance(&clips[1].samples, &tone(440.0, 8000, 800)) < 2e-4);
    assert_eq!(Audio::read(folder, Some(16_000)).unwrap().clips[0].samples.len(), 3200);
    assert_eq!(Audio::read(folder, Some(0)).unwrap_err().exit_status(), 2);
}

#[test]
fn a_bad_wav_is_refused_with_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    let good = wav(1, 16, 1, false, &[0; 8]);
    let mut no_rate = good.clone();
    no_rate[24..28].fill(0);
    for (bytes, cause) in [
        (b"ID3 and so on".to_vec(), "not a WAV"),
        (good[..30].to_vec(), "cut short"),
        (good[..good.len() - 3].to_vec(), "claims 8 bytes of sound, and it holds 5"),
        (no_rate, "its rate is 0 Hz"),
        (wav(1, 16, 1, false, &[]), "no sound"),
        (wav(1, 16, 0, false, &[0; 8]), "0 channels"),
        (wav(7, 8, 1, false, &[0; 8]), "compressed"),
        (wav(3, 32, 1, false, &f32::NAN.to_le_bytes()), "sample 1 is NaN"),
        (wav(3, 32, 1, false, &9000f32.to_le_bytes()), "sample 1 is 9000"),
    ] {
        let path = save(folder.path(), "bad.wav", bytes);
        assert_refused(Audio::read(folder.path(), None), &path, cause);
    }
}

#[test]
fn fuzzed_wav_is_sound_or_refused() {
    fuzz(&every_encoding(), |bytes| {
        let wav = Wav::parse(bytes)?;
        let samples = resample(&wav.mono()?, wav.rate, 11_025);
        assert!(!samples.is_empty() && samples.iter().all(|sample| sample.abs() <= 1.0));
        Ok(())
    });
}
