//! FLAC, MP3 and Ogg. `fixtures/make.py` writes the files.

use std::f32::consts::TAU;

use super::*;
use crate::formats::compressed_sound::decode;

const TONES: [(&str, &[u8], f32); 3] = [
    ("tone.flac", include_bytes!("fixtures/tone.flac"), 1e-4),
    ("tone.MP3", include_bytes!("fixtures/tone.mp3"), 0.02),
    ("tone.ogg", include_bytes!("fixtures/tone.ogg"), 0.02),
];

#[test]
fn each_kind_gives_the_sound_that_was_saved_and_is_refused_if_cut_short() {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes, tolerance) in TONES {
        let sound = Audio::read_any(save(folder.path(), name, bytes), None).unwrap();
        let samples = &sound.clips[0].samples;
        assert_eq!((sound.rate, samples.len()), (8000, 4000), "{name}");
        let error = |at: usize| (samples[at] - 0.4 * (TAU * 0.055 * at as f32).sin()).abs();
        assert!((0..4000).map(error).sum::<f32>() / 4000.0 < tolerance, "{name}");

        let tagged = [bytes, b"TAG", &[b' '; 125]].concat();
        assert_eq!(decode(&tagged, 4000).unwrap().1, *samples, "{name}");

        let cut = save(folder.path(), "cut", &bytes[..bytes.len() * 9 / 10]);
        assert_refused(Audio::read_any(&cut, None), &cut, "cut short");
    }
    write_wav(folder.path().join("plain.wav"), &[0.5; 10], 8000).unwrap();
    let counts =
        [Audio::read, Audio::read_any].map(|read| read(folder.path(), None).unwrap().clips.len());
    assert_eq!(counts, [1, 4]);
}

#[test]
fn fuzzed_compressed_sound_is_within_its_range() {
    fuzz(&TONES.map(|(_, bytes, _)| bytes.to_vec()), |bytes| {
        assert!(decode(bytes, 1 << 20)?.1.iter().all(|sample| sample.abs() <= 1.0));
        Ok(())
    });
}
