//! Each format as people save it, damaged on purpose, and mutated at random.

mod clocks;
#[cfg(feature = "sound")]
mod compressed_sound;
mod images;
#[cfg(feature = "language")]
mod language;
#[cfg(feature = "photos")]
mod photos;
mod sound;
mod tables;

use std::fmt::Debug;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::*;

/// Saves a file, and the folders that it is in.
fn save(folder: &Path, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, bytes).unwrap();
    path
}

#[track_caller]
fn assert_refused(result: crate::Result<impl Debug>, path: &Path, cause: &str) {
    let error = result.expect_err(cause);
    let message = error.to_string();
    assert!(message.starts_with(path.to_str().unwrap()) && message.contains(cause), "{message}");
    assert_eq!(error.exit_status(), 2);
}

/// Gives `parse` mutations of `seeds`. It must not panic, and checks what it accepts.
/// `FUZZ_ROUNDS` makes the run longer.
fn fuzz(seeds: &[Vec<u8>], parse: impl Fn(&[u8]) -> Parsed<()>) {
    const TELLING: &[u8] = b"\0\x01\x7f\x80\xff\n\r\t\"',;.-e09()[]# ";
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(4000, |rounds| rounds.parse().unwrap());
    let (mut random, mut accepted) = (fastrand::Rng::with_seed(8), 0);
    for _ in 0..rounds {
        let mut bytes = seeds[random.usize(..seeds.len())].clone();
        for _ in 0..random.usize(1..5) {
            let (at, telling) =
                (random.usize(..bytes.len()), TELLING[random.usize(..TELLING.len())]);
            let span = at..bytes.len().min(at + random.usize(1..9));
            match random.u8(..7) {
                0 => bytes[at] = random.u8(..),
                1 => bytes[at] = telling,
                2 => bytes[span].fill(telling),
                3 => bytes.insert(at, telling),
                4 if at > 0 => drop(bytes.drain(span)),
                5 => drop(bytes.splice(at..at, bytes[span].to_vec())),
                _ => bytes.truncate(at + 1),
            }
        }
        match parse(&bytes) {
            Ok(()) => accepted += 1,
            Err(reason) => assert!(!reason.contains(char::is_control), "{reason:?}"),
        }
    }
    assert!(0 < accepted && accepted < rounds, "{accepted} of {rounds} were accepted");
}

#[test]
fn every_reader_refuses_a_missing_empty_or_oversized_file() {
    let folder = tempfile::tempdir().unwrap();
    let (empty, huge) = (save(folder.path(), "empty", ""), folder.path().join("huge"));
    File::create(&huge).unwrap().set_len(1 << 31).unwrap();
    let missing = folder.path().join("missing");
    for (path, cause) in [(&missing, "cannot read"), (&empty, "empty"), (&huge, "the limit")] {
        assert_refused(Text::read(path), path, cause);
        assert_refused(Trajectory::read(path), path, cause);
        assert_refused(Audio::read(path, None), path, cause);
        assert_refused(Images::read(path), path, cause);
    }
    assert_refused(Text::read(folder.path()), folder.path(), "it is a folder");
}

#[test]
fn every_reader_says_what_a_foreign_file_is() {
    let folder = tempfile::tempdir().unwrap();
    for (bytes, kind) in [
        (&b"fLaC\0\0\0\x22"[..], "FLAC sound: convert it"),
        (b"ID3\x04\0\0", "MP3"),
        (b"RIFX\0\0\0\x24WAVE", "big-endian WAV"),
        (b"RF64\xff\xff\xff\xffWAVE", "RF64"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "a web page"),
    ] {
        let path = save(folder.path(), "file.wav", bytes);
        assert_refused(Audio::read(&path, None), &path, kind);
        assert_refused(Images::read(&path), &path, kind);
        assert_refused(Trajectory::read(&path), &path, kind);
    }
}

#[test]
fn budgets_are_sizes_or_shares() {
    let bytes = |text: &str| text.parse::<Budget>().map(|budget| budget.of(1000.into()).0);
    for (text, expected) in
        [("512MiB", 512 << 20), ("2 GB", 2_000_000_000), ("1.5g", 3 << 29), (" 12.5 % ", 125)]
    {
        assert_eq!(bytes(text).unwrap(), expected);
    }
    for text in ["0%", "101%", "-5%", "nan%", "%", "lots"] {
        assert_eq!(bytes(text).unwrap_err().exit_status(), 2, "{text}");
    }
}

#[test]
fn fuzzed_text_has_plain_line_ends() {
    let utf16 = "\u{feff}Café\r\nau lait".encode_utf16().flat_map(u16::to_le_bytes).collect();
    fuzz(&["“Café”\r\nau lait\n".into(), b"caf\xe9\rau lait".to_vec(), utf16], |bytes| {
        let contents = Text::decode(bytes, None)?.contents;
        assert!(!contents.is_empty() && !contents.contains(['\r', '\0']));
        Ok(())
    });
}
